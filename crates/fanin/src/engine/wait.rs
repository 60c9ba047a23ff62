//! The rest of a node that has to wait, for a device slot or for its kernel, until its run ends.

use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use fanin_pool::CarriedSpan;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, OptionFuture, select};
use tokio::time::{Instant, sleep_until};

use super::load::{Placed, Target};
use super::mailbox::Raised;
use super::route::Next;
use super::{Lease, Span, step, transfer};
use crate::device::SlotShare;
use crate::graph::NodeId;
use crate::input_list::InputList;
use crate::signature::Checker;
use crate::{Call, CancellationToken, Data, Error, Reply, Result};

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
    let mut timed = Span::node(lease, node);
    let abandoned = FailOnDrop(lease);

    let result = {
        let mut work = pin!(call(lease, placed, node, stage, &mut slot, &mut timed));
        let guarded = poll_fn(|cx| {
            let polled = catch_unwind(AssertUnwindSafe(|| {
                CarriedSpan::within(span, || work.poll_unpin(cx))
            }));
            polled.unwrap_or_else(|payload| Poll::Ready(Err(Error::from_panic(&*payload))))
        });
        guarded.await
    };
    let next = result.unwrap_or_else(|error| {
        timed.end(Some(error.kind()));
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

async fn call<'k>(
    lease: &Arc<Lease>,
    placed: &'k Placed,
    node: NodeId,
    stage: Stage<'k>,
    slot: &mut Option<SlotShare>,
    timed: &mut Span,
) -> Result<Next> {
    let (reply, mut checker) = match stage {
        Stage::Called(mut call, checker) => {
            // Polling it again at once would turn a kernel's yield into none.
            let mut is_polled = true;
            let woken = poll_fn(move |cx| {
                if std::mem::take(&mut is_polled) { Poll::Pending } else { call.poll_unpin(cx) }
            });
            (unless_ended(lease, node, pin!(woken)).await, checker)
        }
        Stage::Ready(mut inputs) => {
            let turn = lease.state().mailbox(node).inbox.lock().turn.take();
            if lease.has_ended() {
                return Ok(None);
            }
            let wiring = &lease.plan.wiring[node];
            if let Some(guard) = &wiring.guard {
                let verdict = Box::pin(guard.admit(inputs, &wiring.inputs, &lease.plan.ports));
                let Some(verdict) = unless_ended(lease, node, verdict).await else {
                    return Ok(None);
                };
                let Some(admitted) = verdict? else {
                    timed.skip();
                    return Ok(step::skip(lease, node));
                };
                inputs = admitted;
            }
            let mut checker = Checker::default();
            step::check_inputs(lease, placed, node, &inputs, &mut checker)?;
            let mut call = Call::new(lease.clone(), node, inputs);
            let calling = async {
                let turn = OptionFuture::from(turn).await.map(Arc::new);
                if let Some(turn) = &turn {
                    lease.state().mailbox(node).inbox.lock().taken_turn = Arc::downgrade(turn);
                }
                match &placed.target {
                    Target::Replicas(replicas) => replicas.call(call, slot).await,
                    Target::Layered(outermost) => {
                        let reply = outermost.call(call.into_layered()).await?;
                        if lease.state().mailbox(node).has_layered_calls() {
                            lease.note_abandoned_work();
                        }
                        Ok(reply)
                    }
                    Target::Direct(kernel) => {
                        transfer::fetch_inputs(&mut call, |_| false).await?;
                        let _computing = Span::call(&call, None);
                        kernel.call(call).await
                    }
                    Target::Merge => {
                        let first = call.inputs_mut().iter_mut().find_map(Option::take);
                        drop(call);
                        Ok(first.unwrap_or_else(Data::absent).into())
                    }
                }
            };
            (unless_ended(lease, node, pin!(calling)).await, checker)
        }
    };
    let Some(reply) = reply else { return Ok(None) };

    let reply = reply.map_err(step::kernel_failed)?;
    step::check_reply(lease, placed, node, &reply, &mut checker)?;
    *slot = None;
    timed.end(None);
    let mut next = None;
    step::feed_children(lease, node, reply, &mut next);
    Ok(next)
}

/// Waits for `work`, or gives up on it when the run ends. Watching the deadline here makes it hold
/// even if nobody polls the `Run`.
async fn unless_ended<T>(
    lease: &Lease,
    node: NodeId,
    work: impl Future<Output = T> + Unpin,
) -> Option<T> {
    let _waiting = Raised::new(&lease.state().mailbox(node).awaits_kernel);
    match select(work, pin!(ending(lease.token(), lease.deadline))).await {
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
