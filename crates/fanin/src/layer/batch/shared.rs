//! The call that a batch's members share, and its halves if it fails.
//!
//! A batch is a future that every member holds and any may poll, so it ends only when all have given up. Whoever polls
//! it, its timers and sockets belong to one runtime, which was running when the batch formed.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{AbortHandle, BoxFuture, Either, Shared, abortable, select};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::evidence::Evidence;
use super::layout::{BatchShape, Layout};
use crate::base::{is_single_threaded, sleep_if_possible};
use crate::device::STALL_LIMIT;
use crate::layer::ReservedSlot;
use crate::layer::copy::copying;
use crate::observe::Counter;
use crate::{Call, Data, Error, Kernel, Reply, Result};

/// What all batches of one node have in common.
pub(super) struct BatchKernel {
    pub(super) inner: Arc<dyn Kernel>,
    pub(super) layout: Layout,
    /// `None` unless the shapes of the kernel's outputs are hints.
    pub(super) evidence: Option<Evidence>,
    pub(super) isolates: bool,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Outputs(Arc<[Data]>),
    Failed(Error),
    /// It failed, perhaps for one member's fault. For each member this has its place in a half, or `None` if it is
    /// to go alone.
    Halved(Arc<[Option<BatchMember>]>),
    /// Each member is to go alone: nobody knows which part of the reply is whose, or the batch's runtime has stalled.
    Dissolved,
}

/// A call's place in a batch.
#[derive(Clone)]
pub(super) struct BatchMember {
    batch: Shared<BoxFuture<'static, Outcome>>,
    runtime: Handle,
    abort: AbortHandle,
    pub(super) index: usize,
    pub(super) first_row: usize,
    pub(super) is_padded: bool,
}

impl BatchMember {
    pub(super) async fn outcome(&mut self, call: &Call) -> Outcome {
        let (batch, runtime) = (&mut self.batch, &self.runtime);
        if is_single_threaded(runtime) && runtime.id() != call.params().runtime.id() {
            match select(&mut *batch, Box::pin(until_stalled(runtime, call))).await {
                Either::Left((outcome, _)) => return outcome,
                Either::Right(_) => self.abort.abort(),
            }
        }
        batch.await
    }
}

/// Resolves once `runtime` has left a task unpolled for too long.
async fn until_stalled(runtime: &Handle, call: &Call) {
    loop {
        let (ping, mut pong) = oneshot::channel();
        call.resources().tasks.spawn(runtime, async move { _ = ping.send(()) });
        sleep_if_possible(STALL_LIMIT).await;
        if pong.try_recv().is_err() {
            return;
        }
    }
}

impl BatchKernel {
    /// Makes a batch of two calls or more, which starts when a member polls it. Without a slot it goes to the head of the queue for one.
    pub(super) fn join(
        self: &Arc<Self>,
        calls: Vec<(Call, BatchShape)>,
        slot: Option<ReservedSlot>,
    ) -> Vec<BatchMember> {
        let (calls, shapes): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
        let whole = shapes[1..].iter().fold(shapes[0].clone(), |all, shape| all.plus(shape));
        let is_padded = shapes.iter().any(|shape| shape.extents != whole.extents);
        let row_counts: Vec<_> = shapes.iter().map(|shape| shape.rows).collect();

        let runtime = Handle::try_current().unwrap_or_else(|_| calls[0].params().runtime.clone());
        let (batch, abort) =
            abortable(self.clone().call(calls, shapes, whole, slot, runtime.clone()));
        let batch = batch.map(|outcome| outcome.unwrap_or(Outcome::Dissolved)).boxed().shared();

        let mut rows = 0;
        let member = |(index, own_rows)| {
            rows += own_rows;
            let (batch, runtime, abort) = (batch.clone(), runtime.clone(), abort.clone());
            BatchMember { batch, runtime, abort, index, first_row: rows - own_rows, is_padded }
        };
        row_counts.into_iter().enumerate().map(member).collect()
    }

    async fn call(
        self: Arc<Self>,
        mut calls: Vec<Call>,
        shapes: Vec<BatchShape>,
        whole: BatchShape,
        slot: Option<ReservedSlot>,
        home: Handle,
    ) -> Outcome {
        let is_padded = shapes.iter().any(|shape| shape.extents != whole.extents);
        let Self { inner, layout, evidence, .. } = &*self;
        let elements = layout.width(&calls[0], &whole).saturating_mul(whole.rows);
        let expected = evidence.as_ref().map(|it| it.expect(layout, &calls[0], &whole));
        // It keeps the members, which the halves are made from.
        let leader = calls.remove(0).merge(calls, []);
        let join = {
            let (kernel, whole, leader) = (self.clone(), whole.clone(), leader.fork());
            move || Ok(leader.with_inputs(kernel.layout.join(leader.members(), &whole)?))
        };
        let mut calling = pin!(async {
            let merged = copying(&leader.resources().tasks, elements, join).await?;
            inner
                .call(if let Some(slot) = slot {
                    merged.with_slot(slot)
                } else {
                    merged.ahead_of_queue()
                })
                .await
        });
        let calling = poll_fn(|cx| {
            let _inside = home.enter();
            calling.poll_unpin(cx)
        });
        let reply: Result<Reply> = match AssertUnwindSafe(calling).catch_unwind().await {
            Ok(reply) => reply.map_err(Error::from),
            Err(payload) => Err(Error::from_panic(&*payload)),
        };
        match (reply, evidence.as_ref().zip(expected)) {
            (Err(error), _) => self.recover(&leader, shapes, error),
            (Ok(reply), None) => layout
                .check(reply, &whole)
                .map_or_else(Outcome::Failed, |it| Outcome::Outputs(it.into())),
            (Ok(reply), Some((evidence, expected))) => {
                let is_as_hinted = evidence.weigh(&whole, &expected, &reply);
                let can_be_shared = evidence.proves_rows() && (is_as_hinted || !is_padded);
                if can_be_shared {
                    Outcome::Outputs(reply.into_iter().collect())
                } else {
                    Outcome::Dissolved
                }
            }
        }
    }

    #[cold]
    fn recover(self: &Arc<Self>, failed: &Call, shapes: Vec<BatchShape>, error: Error) -> Outcome {
        let (node, members) = (failed.node(), shapes.len());
        if !failed.is_cancelled() {
            tracing::warn!(node, members, "a batch failed: {error:#}");
            failed.count(Counter::FailedBatch, 1);
        }
        if error.is_transient() {
            return Outcome::Failed(error);
        }
        // Those that have emitted cannot be tried again.
        if !self.isolates || failed.members().iter().all(Call::has_emitted) {
            let message = format!("a batch that {members} calls shared failed: {error}");
            return Outcome::Failed(anyhow::Error::new(error).context(message).into());
        }
        let mut places = vec![None; members];
        let wanted: Vec<_> =
            (0..members).filter(|&index| !failed.members()[index].is_cancelled()).collect();
        let (first, second) = wanted.split_at(wanted.len() / 2);
        for half in [first, second].into_iter().filter(|half| half.len() > 1) {
            let calls =
                half.iter().map(|&index| (failed.members()[index].fork(), shapes[index].clone()));
            for (&index, member) in half.iter().zip(self.join(calls.collect(), None)) {
                places[index] = Some(member);
            }
        }
        Outcome::Halved(places.into())
    }
}
