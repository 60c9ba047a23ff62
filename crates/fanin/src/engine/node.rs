//! A node's task: it awaits its parents, calls its kernel, and feeds its children.
//!
//! A node with nothing to wait for runs in plain functions, on the stack. In an `async fn` the same
//! steps would touch a few hundred bytes of a task that is cold in the cache. Only a node that has
//! a span or a probe, an added device, a guard, an input to download or a pending kernel goes on to `wait`.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use fanin_pool::CarriedSpan;
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio_util::sync::ReusableBoxFuture;

use super::load::{Kernels, Placed, Target};
use super::route::Next;
use super::state::Sentinel;
use super::wait::{self, Stage};
use super::{InsideNode, Lease, step};
use crate::graph::NodeId;
use crate::input_list::InputList;
use crate::{Call, Error, Result};

/// A fused chain goes through `wait` after this many nodes, which lets other tasks run now and then.
const NODES_AT_ONCE: usize = 64;

/// What a node's last parent sends.
pub(super) struct Wake {
    pub(super) lease: Arc<Lease>,
    pub(super) inputs: InputList,
    pub(super) next_wake: oneshot::Receiver<Wake>,
}

/// A node that is ready: the task's own, or one fused to it.
type Turn = (Arc<Lease>, NodeId, InputList);

/// Serves one node, run after run, until its state is retired.
pub(super) async fn serve(
    node: NodeId,
    mut wake: oneshot::Receiver<Wake>,
    kernels: Arc<Kernels>,
    sentinel: Sentinel,
) {
    // Boxed, so that a task that never waits stays small.
    let mut waiting: Option<ReusableBoxFuture<'_, Option<Turn>>> = None;
    let mut is_waiting = false;
    let (executor, kernels) = (kernels.executor, &kernels.placed[..]);
    let serving = poll_fn(move |cx| {
        let _inside = InsideNode::of(executor);
        loop {
            let turn = match &mut waiting {
                Some(rest) if is_waiting => ready!(rest.poll(cx)),
                _ => match ready!(wake.poll_unpin(cx)) {
                    Ok(Wake { lease, inputs, next_wake }) => {
                        wake = next_wake;
                        Some((lease, node, inputs))
                    }
                    Err(_retired) => return Poll::Ready(()),
                },
            };
            is_waiting = false;
            let Some((lease, node, inputs)) = turn else { continue };
            let Some((node, stage)) = run_chain(&lease, kernels, node, inputs, cx) else {
                continue;
            };

            let placed = &kernels[node];
            let rest = async move {
                let (node, inputs) = wait::finish(&lease, placed, node, stage).await?;
                Some((lease, node, inputs))
            };
            match &mut waiting {
                Some(reused) => reused.set(rest),
                None => waiting = Some(ReusableBoxFuture::new(rest)),
            }
            is_waiting = true;
        }
    });
    serving.await;
    sentinel.stand_down();
}

/// Runs `node`, then any nodes fused to it. Returns the first that has to wait.
#[inline]
fn run_chain<'k>(
    lease: &Arc<Lease>,
    kernels: &'k [Placed],
    mut node: NodeId,
    inputs: InputList,
    cx: &mut Context<'_>,
) -> Option<(NodeId, Stage<'k>)> {
    let chain = || -> Result<_> {
        let mut next: Next = Some((node, inputs));
        let mut allowance =
            if lease.has_node_spans || lease.probe.is_some() { 0 } else { NODES_AT_ONCE };
        while let Some((ready, inputs)) = next.take() {
            node = ready;
            let placed = &kernels[node];
            let is_on_host = || inputs.iter().flatten().all(|data| data.space().is_none());
            let kernel = match &placed.target {
                Target::Direct(kernel) if allowance > 0 && is_on_host() => kernel,
                _ => return Ok(Some(Stage::Ready(inputs))),
            };
            allowance -= 1;
            if lease.has_ended() {
                break;
            }
            let mut checker = Default::default();
            step::check_inputs(lease, placed, node, &inputs, &mut checker)?;
            let mut call = kernel.call(Call::new(lease.clone(), node, inputs));
            let Poll::Ready(reply) = call.poll_unpin(cx) else {
                return Ok(Some(Stage::Called(call, checker)));
            };
            drop(call);
            let reply = reply.map_err(step::kernel_failed)?;
            step::check_reply(lease, placed, node, &reply, &mut checker)?;
            step::feed_children(lease, node, reply, &mut next);
        }
        Ok(None)
    };
    let in_span = || CarriedSpan::within(lease.span.as_ref(), chain);
    match catch_unwind(AssertUnwindSafe(in_span))
        .unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
    {
        Ok(stage) => Some((node, stage?)),
        Err(error) => {
            step::fail(lease, node, error);
            None
        }
    }
}
