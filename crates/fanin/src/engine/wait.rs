//! The rest of a node that has to wait, for a device slot or for its kernel, until its run ends.

use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use fanin_pool::CarriedSpan;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

use super::load::Placed;
use super::mailbox::SlotShare;
use super::route::Next;
use super::{Lease, step};
use crate::graph::NodeId;
use crate::input_list::InputList;
use crate::signature::Checker;
use crate::{Call, CancellationToken, Error, Reply, Result};

/// How far a node has come.
pub(super) enum Stage<'k> {
    Ready(InputList),
    /// The kernel's future has just been polled by this task, and is pending.
    Called(BoxFuture<'k, anyhow::Result<Reply>>, Checker<'k>),
}

/// Runs the node to its end, inside its span. Returns the node fused to it, if that is now ready.
pub(super) async fn finish<'k>(
    lease: &Arc<Lease>,
    placed: &'k Placed,
    node: NodeId,
    stage: Stage<'k>,
) -> Next {
    let name = || &*lease.plan.graph.node(node).name;
    let capture = || CarriedSpan::capture(|| tracing::info_span!("node", name = name()));
    let run_span = lease.span.as_ref();
    let own_span = run_span.filter(|_| lease.has_node_spans).and_then(|run| run.in_scope(capture));
    let span = own_span.as_ref().or(run_span);
    // Outlives a failed call, so that no sibling starts in this slot before the run has failed.
    let mut slot = None;
    let abandoned = FailOnDrop(lease);

    let result = {
        let mut work = pin!(call(lease, placed, node, stage, &mut slot));
        let guarded = poll_fn(|cx| {
            let polled = catch_unwind(AssertUnwindSafe(|| {
                CarriedSpan::within(span, || work.poll_unpin(cx))
            }));
            polled.unwrap_or_else(|payload| Poll::Ready(Err(Error::from_panic(&*payload))))
        });
        guarded.await
    };
    let next = result.unwrap_or_else(|error| {
        step::fail(lease, node, error);
        None
    });
    if next.is_some() {
        tokio::task::coop::consume_budget().await;
    }
    std::mem::forget(abandoned);
    next
}

/// Tells the caller at once if the task is dropped in mid-run, though a device may work on.
struct FailOnDrop<'a>(&'a Lease);

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        self.0.fail(Error::runtime_stopped());
    }
}

async fn call<'a, 'k>(
    lease: &'a Arc<Lease>,
    placed: &'k Placed,
    node: NodeId,
    stage: Stage<'k>,
    slot: &mut Option<SlotShare<'a>>,
) -> Result<Next> {
    let mailbox = lease.state().mailbox(node);
    let (mut call, mut checker, mut is_polled) = match stage {
        Stage::Called(call, checker) => (call, checker, true),
        Stage::Ready(_) if lease.has_ended() => return Ok(None),
        Stage::Ready(inputs) => {
            let mut checker = Checker::default();
            step::check_inputs(lease, placed, node, &inputs, &mut checker)?;
            if let Some(queue) = &placed.queue {
                let Some(permit) = take_slot(lease, &mailbox.is_queued, queue).await else {
                    return Ok(None);
                };
                *slot = Some(mailbox.share_slot(permit));
            }
            (
                placed.kernel.call(Call::new(lease.clone(), node, inputs, slot.is_some())),
                checker,
                false,
            )
        }
    };
    // Polling it again at once would turn a kernel's yield into none.
    let woken =
        poll_fn(
            move |cx| {
                if std::mem::take(&mut is_polled) { Poll::Pending } else { call.poll_unpin(cx) }
            },
        );
    let Some(reply) = unless_ended(lease, &mailbox.awaits_kernel, woken).await else {
        return Ok(None);
    };

    let reply = reply.map_err(step::kernel_failed)?;
    step::check_reply(lease, placed, node, &reply, &mut checker)?;
    *slot = None;
    let mut next = None;
    step::feed_children(lease, node, reply, &mut next);
    Ok(next)
}

async fn take_slot(
    lease: &Lease,
    is_queued: &AtomicBool,
    queue: &Arc<Semaphore>,
) -> Option<OwnedSemaphorePermit> {
    // This cannot jump the queue: a freed permit goes straight to the first waiter.
    if let Ok(slot) = queue.clone().try_acquire_owned() {
        return Some(slot);
    }
    let slot = unless_ended(lease, is_queued, queue.clone().acquire_owned()).await;
    // Work whose run ended just as its turn came must not reach the device.
    slot.and_then(Result::ok).filter(|_| !lease.has_ended())
}

/// Waits for `work`, with `waiting` raised, or drops it when the run ends. Watching the deadline
/// here makes it hold even if nobody polls the `Run`.
async fn unless_ended<T>(
    lease: &Lease,
    waiting: &AtomicBool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let _waiting = Raised::new(waiting);
    match select(pin!(work), pin!(ending(&lease.state().token, lease.deadline))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => {
            // Records the cause while the node still shows as busy, so the error can name it.
            lease.has_ended();
            None
        }
    }
}

/// Resolves when a run with this token and deadline has ended.
pub(super) async fn ending(token: &CancellationToken, deadline: Option<Instant>) {
    let expired = async {
        match deadline {
            // Unconstrained, or a kernel that uses up the task's budget would hide the timer.
            Some(deadline) => tokio::task::coop::unconstrained(sleep_until(deadline)).await,
            None => pending().await,
        }
    };
    select(pin!(token.cancelled()), pin!(expired)).await;
}

/// Lowers a flag however the wait ends, a panic included.
struct Raised<'a>(&'a AtomicBool);

impl<'a> Raised<'a> {
    fn new(flag: &'a AtomicBool) -> Self {
        flag.store(true, Relaxed);
        Self(flag)
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}
