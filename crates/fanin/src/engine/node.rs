//! A node's task: it awaits its parents, calls its kernel, and feeds its children.

use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use fanin_pool::CarriedSpan;
use futures::future::{Either, select};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::Lease;
use super::mailbox::SlotShare;
use super::route::{self, Next};
use super::state::Sentinel;
use crate::call::InputList;
use crate::error::error;
use crate::graph::NodeId;
use crate::signature::Checker;
use crate::{Call, Data, Error, ErrorKind, Reply, Result};

/// A fused chain spends one unit of Tokio's budget on this many nodes, so it yields now and then.
const NODES_PER_BUDGET: usize = 16;

/// What a node's last parent sends.
pub(super) struct Wake {
    pub(super) lease: Arc<Lease>,
    pub(super) inputs: InputList,
    pub(super) next_wake: oneshot::Receiver<Wake>,
}

/// Serves one node, run after run, until its state is retired.
pub(super) async fn serve(node: NodeId, mut wake: oneshot::Receiver<Wake>, sentinel: Sentinel) {
    while let Ok(Wake { lease, inputs, next_wake }) = wake.await {
        wake = next_wake;
        let running = Running(&lease);
        let mut next = Some((node, inputs));
        let mut fused = 0;
        while let Some((node, inputs)) = next.take() {
            let span = node_span(&lease, node);
            // Outlives a failed step, so that no sibling starts in this slot before the run fails.
            let mut slot = None;
            let step = pin!(step(&lease, node, inputs, &mut slot, &mut next));
            if let Err(error) = guarded(step, span.as_ref()).await {
                fail(&lease, node, error);
            }
            fused += 1;
            if fused % NODES_PER_BUDGET == 0 {
                tokio::task::coop::consume_budget().await;
            }
        }
        std::mem::forget(running);
    }
    sentinel.stand_down();
}

/// Tells the caller at once if the task is dropped in mid-run, though a device may work on.
struct Running<'a>(&'a Lease);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fail(Error::runtime_stopped());
    }
}

#[inline]
fn node_span(lease: &Lease, node: NodeId) -> Option<CarriedSpan> {
    let name = || &*lease.plan.graph.node(node).name;
    lease
        .span
        .as_ref()?
        .in_scope(|| CarriedSpan::capture(|| tracing::info_span!("node", name = name())))
}

/// Polls `step` inside the node's span, and turns a panic into an error.
#[inline]
fn guarded<'a>(
    mut step: Pin<&'a mut impl Future<Output = Result<()>>>,
    span: Option<&'a CarriedSpan>,
) -> impl Future<Output = Result<()>> {
    poll_fn(move |cx| {
        let polled = catch_unwind(AssertUnwindSafe(|| match span {
            Some(span) => span.in_scope(|| step.as_mut().poll(cx)),
            None => step.as_mut().poll(cx),
        }));
        polled.unwrap_or_else(|payload| Poll::Ready(Err(Error::from_panic(&*payload))))
    })
}

#[cold]
fn fail(lease: &Lease, node: NodeId, error: Error) {
    // A kernel that fails because its run has ended must not hide the real cause.
    if !lease.has_ended() {
        lease.fail(error.at_node(&lease.plan.graph.node(node).name));
    }
}

/// Runs one node, unless its run has ended.
async fn step<'a>(
    lease: &'a Arc<Lease>,
    node: NodeId,
    inputs: InputList,
    slot: &mut Option<SlotShare<'a>>,
    next: &mut Next,
) -> Result<()> {
    if lease.has_ended() {
        return Ok(());
    }
    let wiring = &lease.plan.wiring[node];
    let placed = &lease.state().kernels[node];

    let mut checker = Checker::default();
    if let Some(signature) = &wiring.signature {
        for (port, data) in signature.inputs().iter().zip(inputs.iter().flatten()) {
            checker.check(port, data).map_err(|wrong| error!(InvalidInput, "input {wrong}"))?;
        }
    }

    let mailbox = lease.state().mailbox(node);
    if let Some(queue) = &placed.queue {
        let Some(permit) = take_slot(lease, &mailbox.is_queued, queue).await else { return Ok(()) };
        *slot = Some(mailbox.share_slot(permit));
    }

    let reply = {
        let mut call = placed.kernel.call(Call::new(lease.clone(), node, inputs, slot.is_some()));
        // Most of the cost of watching for the run's end is saved if the kernel is ready at once.
        match poll_fn(|cx| Poll::Ready(call.as_mut().poll(cx))).await {
            Poll::Ready(reply) => reply,
            Poll::Pending => match unless_ended(lease, &mailbox.awaits_kernel, call.as_mut()).await
            {
                Some(reply) => reply,
                None => return Ok(()),
            },
        }
    };
    let reply = reply.map_err(|cause| Error::from_cause(ErrorKind::KernelFailed, cause))?;
    check_reply(lease, node, &reply, checker)?;
    *slot = None;

    if lease.has_failed() {
        return Ok(());
    }
    for (value, data) in wiring.outputs.iter().zip(reply.0) {
        if let Some(value) = value.filter(|&value| !lease.schedule.is_supplied(value)) {
            route::deliver(lease, value, data, Some(next));
        }
    }
    if let Some(done) = wiring.done {
        route::deliver(lease, done, Data::new(()), Some(next));
    }
    Ok(())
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
    let slot = unless_ended(lease, is_queued, pin!(queue.clone().acquire_owned())).await;
    // Work whose run ended just as its turn came must not reach the device.
    slot.and_then(Result::ok).filter(|_| !lease.has_ended())
}

/// Waits for `work`, or gives up when the run ends. Watching the deadline here makes it hold even
/// if nobody polls the `Run`.
async fn unless_ended<F: Future + ?Sized>(
    lease: &Lease,
    waiting: &AtomicBool,
    work: Pin<&mut F>,
) -> Option<F::Output> {
    let expired = async {
        match lease.deadline {
            Some(deadline) => tokio::time::sleep_until(deadline).await,
            None => pending().await,
        }
    };
    let (cancelled, expired) = (pin!(lease.state().token.cancelled()), pin!(expired));
    waiting.store(true, Relaxed);
    let output = match select(work, select(cancelled, expired)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => {
            // Records the cause while the node still shows as busy, so the error can name it.
            lease.has_ended();
            None
        }
    };
    waiting.store(false, Relaxed);
    output
}

#[inline]
fn check_reply<'a>(
    lease: &'a Lease,
    node: NodeId,
    reply: &Reply,
    mut checker: Checker<'a>,
) -> Result<()> {
    let wiring = &lease.plan.wiring[node];
    if wiring.done.is_some() && wiring.signature.is_none() {
        return Ok(());
    }
    let (expected, got) = (wiring.outputs.len(), reply.0.len());
    if expected != got {
        return Err(error!(InvalidReply, "expected {expected} outputs from the kernel, got {got}"));
    }
    for (index, data) in reply.0.iter().enumerate() {
        let port = match (&wiring.signature, wiring.outputs[index]) {
            (Some(signature), _) => &signature.outputs()[index],
            (None, Some(value)) => &lease.plan.ports[value],
            (None, None) => continue,
        };
        checker.check(port, data).map_err(|wrong| error!(InvalidReply, "output {wrong}"))?;
    }
    Ok(())
}
