//! A call that may have to wait before it reaches its kernel.
//!
//! Its future is large, so it is in a box that the node's task keeps from run to run.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use tokio::time::Instant;
use tokio_util::sync::ReusableBoxFuture;

use super::RunState;
use super::turn::Place;
use crate::base::NodeId;
use crate::compile::Target;
use crate::{Call, Error, Reply, Result};

pub(super) type DispatchBox = ReusableBoxFuture<'static, anyhow::Result<Reply>>;

/// A call that has not replied at once.
pub(super) enum KernelFuture<'a> {
    Direct(BoxFuture<'a, anyhow::Result<Reply>>),
    Dispatched(DispatchBox),
}

impl Future for KernelFuture<'_> {
    type Output = Result<Reply>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = match self.get_mut() {
            Self::Direct(future) => future.poll_unpin(cx),
            Self::Dispatched(future) => future.poll(cx),
        };
        polled.map_err(Error::from)
    }
}

/// Takes a call through its turn, if its node goes in order, and then through its layers or to a replica.
pub(super) async fn dispatch(
    run: Arc<RunState>,
    call: Call,
    place: Option<Place>,
    start: Option<Instant>,
) -> anyhow::Result<Reply> {
    let (node, state) = (call.node_id(), run.state());
    let target = &state.kernels.nodes[node].target;
    if !matches!(target, Target::Inline { .. }) {
        note_wait(&run, node, start);
    }
    let _turn = match run.turns.as_ref().zip(place) {
        Some((turns, place)) => Some(turns.wait(node, place).await),
        None => None,
    };
    match target {
        Target::Inline { replicas, .. } | Target::Replicas(replicas) => {
            replicas.call(call, &state.nodes[node].slot).await
        }
        Target::Layered(outermost) => outermost.call(call.into_layered()).await,
        Target::Merge | Target::Race => unreachable!("a merge makes no call"),
    }
}

/// As [`dispatch`], for a node in a race. Its call is cancelled once the race is over.
pub(super) async fn dispatch_in_race(
    run: Arc<RunState>,
    mut call: Call,
    place: Option<Place>,
    start: Option<Instant>,
) -> anyhow::Result<Reply> {
    let (node, token) = (call.node_id(), call.own_token());
    match select(pin!(run.unwanted(node)), pin!(dispatch(run.clone(), call, place, start))).await {
        Either::Left(_) => {
            token.cancel();
            Err(Error::cancelled().into())
        }
        Either::Right((reply, _)) => reply,
    }
}

/// Puts `future` in the task's box and polls it once. The box goes to `pending` if the future is.
#[inline(never)]
pub(super) fn start_dispatch(
    future: impl Future<Output = anyhow::Result<Reply>> + Send + 'static,
    spare: &mut Option<DispatchBox>,
    pending: &mut Option<KernelFuture<'_>>,
    cx: &mut Context<'_>,
) -> Result<Option<Reply>> {
    let mut boxed = match spare.take() {
        Some(mut boxed) => {
            boxed.set(future);
            boxed
        }
        None => ReusableBoxFuture::new(future),
    };
    let Poll::Ready(reply) = boxed.poll(cx) else {
        *pending = Some(KernelFuture::Dispatched(boxed));
        return Ok(None);
    };
    *spare = Some(boxed);
    Ok(Some(reply?))
}

pub(super) fn note_wait(run: &RunState, node: NodeId, since: Option<Instant>) {
    if let Some((probe, since)) = run.params.probe.as_ref().zip(since) {
        probe.node_waits(node, since);
    }
}
