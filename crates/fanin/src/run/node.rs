//! A node's task: it awaits its parents, calls its kernel, and feeds its children.
//!
//! A task's memory is cold in the cache when it wakes, and whatever an `async fn` keeps across an `await` lives there.
//! So the steps are plain functions, and a node awaits only what is not ready.

use std::future::poll_fn;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use fanin_pool::CarriedSpan;
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::dispatch::{
    DispatchBox, KernelFuture, dispatch, dispatch_in_race, note_wait, start_dispatch,
};
use super::execution_state::EvictOnDrop;
use super::route::{self, Ready, Router};
use super::run_state::{RunGuard, RunSpan};
use super::{RunState, checks, race};
use crate::base::{Checker, InputList, NodeId, Replied, catch_panic, drop_and_log_panic};
use crate::compile::{NodeKernel, Target, Verdict};
use crate::device::{UntimedWait, host};
use crate::kernel::{InsideKernel, NodeActivity, RunHandle};
use crate::observe::{NodeOutcome, Probe};
use crate::{Call, Data, Error, ErrorKind, Reply, Result};

/// Serves one node, and any that are fused to it, run after run until its state is retired.
pub(super) async fn serve(
    own_node: NodeId,
    mut wake: oneshot::Receiver<RunGuard>,
    evict: EvictOnDrop,
) {
    let mut dispatch_box = None;
    while let Ok(run) = (&mut wake).await {
        let (next_sender, next_wake) = oneshot::channel();
        wake = next_wake;
        let (mut node, mut sender) = (own_node, Some(next_sender));
        let last_child = loop {
            let mut this = NodeRun::new(&run, node);
            let mut inputs = run.state().nodes[node].mailbox.collect(sender.take());
            if this.kernel.has_guard && !inputs.is_on_host() {
                Box::pin(this.download_conditions(&mut inputs)).await;
            }
            let mut pending = None;
            let mut reply = poll_fn(|cx| {
                Poll::Ready(this.call(&mut inputs, &mut dispatch_box, &mut pending, cx))
            })
            .await;
            if pending.is_some() {
                reply = this.wait(&mut pending).await.map(Some);
                // A future that has ended holds nothing more.
                if let Some(KernelFuture::Dispatched(ended)) = pending {
                    dispatch_box = Some(ended);
                }
            }
            match this.finish(reply) {
                Some(Ready::Fused(child)) => node = child,
                Some(Ready::Parked(child)) => break Some(child),
                None => break None,
            }
            tokio::task::coop::consume_budget().await;
        };
        match last_child {
            Some(child) => route::wake(child, run),
            None => run.release(),
        }
    }
    evict.disarm();
}

/// One node in one run.
struct NodeRun<'a> {
    run: &'a Arc<RunState>,
    node: NodeId,
    kernel: &'a NodeKernel,
    /// When it became ready, if the run has a deadline or a probe.
    start: Option<Instant>,
    span: Option<Box<CarriedSpan>>,
    /// For a kernel with a signature, the named dimensions of its inputs, which the reply must agree with.
    checker: Option<Box<Checker<'a>>>,
    path: Path,
    /// Why it makes no call: its conditions could not be downloaded, or an optional node before it has failed.
    hindrance: Option<Error>,
}

/// Which way the node's call has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    NoCall,
    /// Straight into an async closure.
    Inline,
    Layered,
    /// Through `dispatch`.
    Dispatched,
}

impl<'a> NodeRun<'a> {
    #[inline]
    fn new(run: &'a Arc<RunState>, node: NodeId) -> Self {
        let node_span = || {
            let name = || &*run.node_info(node).name;
            tracing::debug_span!("node", name = name(), otel.name = name())
        };
        let span = match &run.span {
            RunSpan::Callers(_) => None,
            RunSpan::Own(span) => span.in_scope(|| CarriedSpan::capture(node_span).map(Box::new)),
        };
        let start =
            (run.params.deadline.is_some() || run.params.probe.is_some()).then(Instant::now);
        Self {
            run,
            node,
            kernel: &run.state().kernels.nodes[node],
            start,
            span,
            checker: None,
            path: Path::NoCall,
            hindrance: None,
        }
    }

    async fn download_conditions(&mut self, inputs: &mut InputList) {
        let Some(guard) = &self.run.plan.compiled.wiring[self.node].guard else { return };
        let downloaded = self.wait(&mut Some(Box::pin(guard.download_conditions(inputs)))).await;
        self.hindrance = downloaded.err();
    }

    /// Checks the inputs, calls the kernel and polls it once. Returns `None` if the node is skipped, or if the call is
    /// left in `pending`.
    #[inline]
    fn call(
        &mut self,
        inputs: &mut InputList,
        dispatch_box: &mut Option<DispatchBox>,
        pending: &mut Option<KernelFuture<'a>>,
        cx: &mut Context<'_>,
    ) -> Result<Option<Reply>> {
        let Self { run, node, kernel, start, .. } = *self;
        let reply = in_kernel_scope(run, self.span.as_deref(), || {
            let place = run.turns.as_ref().and_then(|turns| turns.take_place(node));
            let is_in_race = run.is_in_race(node);
            if run.has_ended_at(start) || is_in_race && run.is_unwanted(node) {
                return Err(Error::cancelled());
            }
            if kernel.has_guard {
                self.hindrance.take().map_or(Ok(()), Err)?;
                match checks::check_guard(run, node, take(inputs))? {
                    Verdict::Run(present) => *inputs = present,
                    Verdict::Skip(failure) => {
                        self.hindrance = failure;
                        return Ok(None);
                    }
                }
            }
            if let Some(signature) = &kernel.signature {
                checks::check_inputs(
                    run,
                    signature,
                    node,
                    inputs,
                    self.checker.insert(Box::default()),
                )?;
            }

            let mut future = match &kernel.target {
                Target::Merge => {
                    let mut arrived = take(inputs);
                    return Ok(Some(
                        Data::first_present(arrived.iter_mut().filter_map(Option::take)).into(),
                    ));
                }
                Target::Race => return race::reply(take(inputs)).map(Some),
                _ if is_in_race => {
                    self.path = Path::Dispatched;
                    let call = Call::new(run.clone(), node, take(inputs));
                    let racing = dispatch_in_race(run.clone(), call, place, start);
                    return start_dispatch(racing, dispatch_box, pending, cx);
                }
                Target::Inline { kernel, timed, .. }
                    if !timed.as_ref().is_some_and(|it| it.is_timed()) && inputs.is_on_host() =>
                {
                    self.path = Path::Inline;
                    kernel.call(Call::new(run.clone(), node, take(inputs)))
                }
                Target::Layered(outermost) if place.is_none() => {
                    self.path = Path::Layered;
                    note_wait(run, node, start);
                    outermost.call(Call::new(run.clone(), node, take(inputs)).into_layered())
                }
                _ => {
                    self.path = Path::Dispatched;
                    let call = Call::new(run.clone(), node, take(inputs));
                    return start_dispatch(
                        dispatch(run.clone(), call, place, start),
                        dispatch_box,
                        pending,
                        cx,
                    );
                }
            };
            match future.poll_unpin(cx) {
                Poll::Ready(reply) => return Ok(Some(reply?)),
                Poll::Pending => *pending = Some(KernelFuture::Direct(future)),
            }
            Ok(None)
        });
        if reply.is_err() {
            drop_and_log_panic(take(inputs));
        }
        reply
    }

    /// Waits until `work` ends or the run fails. So only a node that has to wait pays for watching the token and the
    /// deadline.
    async fn wait<T>(
        &self,
        work: &mut Option<impl Future<Output = Result<T>> + Unpin>,
    ) -> Result<T> {
        let (_waiting, mut failed) = (Waiting::begin(self), pin!(self.run.failed()));
        // A call has just been polled. Polling it again at once would turn a kernel's yield into none.
        let mut is_polled = self.path != Path::NoCall;
        let waiting = poll_fn(|cx| {
            let polled = in_kernel_scope(self.run, self.span.as_deref(), || {
                let mut future = work.take().expect("it has not ended");
                let polled =
                    if take(&mut is_polled) { Poll::Pending } else { future.poll_unpin(cx) };
                if polled.is_pending() && failed.poll_unpin(cx).is_ready() {
                    return Err(Error::cancelled());
                }
                *work = Some(future);
                Ok(polled)
            });
            Poll::Ready(ready!(polled?))
        });
        let result = waiting.await;
        // A kernel may see the deadline before the timer does. The error names the node while that still shows as busy.
        self.run.fail_if_interrupted();
        result
    }

    /// Checks the reply and sends it on, or fails the run. Returns the last child that this makes ready.
    #[inline]
    fn finish(&mut self, reply: Result<Option<Reply>>) -> Option<Ready> {
        let Self { run, node, kernel, .. } = *self;
        let (state, mut router) = (&run.state().nodes[node], Router::from_node(run));
        let mut is_routed = false;
        let finished = catch_panic(|| {
            let reply = reply?;
            let is_tensor = |data: &Data| data.as_tensor().is_some();
            let is_plain = kernel.plain_output.is_some()
                && matches!(&reply, Some(Reply(Replied::One(data))) if is_tensor(data));
            if let Some(reply) = reply.as_ref().filter(|_| !is_plain) {
                checks::check_reply(run, kernel, node, reply, self.checker.as_deref_mut())?;
            }
            if self.path == Path::Dispatched {
                state.slot.release();
            }
            if let Some(probe) = &run.params.probe {
                self.report(
                    probe,
                    if reply.is_some() { NodeOutcome::Replied } else { NodeOutcome::Skipped },
                );
            }
            if state.activity.has_layered_calls() || state.activity.has_call() && run.has_failed() {
                run.note_abandoned_work();
            } else if state.activity.has_call() {
                run.watch(Vec::new());
            }
            is_routed = true;
            match reply {
                _ if run.has_failed() => {}
                Some(Reply(Replied::One(data))) if is_plain => {
                    router.send_output(kernel.plain_output, data)
                }
                Some(reply) => router.send_reply(node, reply),
                None => router.send_absent(node, self.hindrance.take()),
            }
            Ok(())
        });
        if let Err(error) = finished {
            self.fail(error, (!is_routed).then_some(&mut router));
        }
        run.release_inputs(node);
        router.last
    }

    /// The run goes on if the node is optional or in a race, unless some of its outputs have been routed already.
    #[cold]
    fn fail(&self, error: Error, router: Option<&mut Router<'_>>) {
        let (run, node, state) = (self.run, self.node, &self.run.state().nodes[self.node]);
        let is_optional = run.plan.compiled.graph.node(node).is_optional;
        let router = router.filter(|_| (is_optional || run.is_in_race(node)) && !run.has_ended());
        let has_lost = run.is_unwanted(node);
        if let Some(probe) = &run.params.probe {
            let outcome = match router {
                _ if has_lost => NodeOutcome::Failed(ErrorKind::Cancelled),
                Some(_) => NodeOutcome::Tolerated(error.kind()),
                None => NodeOutcome::Failed(error.kind()),
            };
            self.report(probe, outcome);
        }
        if router.is_none() {
            run.fail_at(node, error.clone());
        }
        // Only now, so that no sibling starts in this slot before the run has failed.
        state.slot.release();
        if state.activity.has_call() || state.activity.has_layered_calls() {
            run.note_abandoned_work();
        }
        let Some(router) = router.filter(|_| !has_lost) else { return };
        let error = run.add_failure(node, error);
        // Routing drops users' values.
        let routed = catch_panic(|| {
            match is_optional {
                true => router.send_absent(node, Some(error)),
                false => router.fail_branches(node, &error),
            }
            Ok(())
        });
        if let Err(panic) = routed {
            run.fail_at(node, panic);
        }
    }

    fn report(&self, probe: &Probe, outcome: NodeOutcome) {
        let Self { run, node, start: Some(start), .. } = *self else { return };
        match (self.path, outcome) {
            (Path::Inline, _) => probe.inline_call_ended(node, host::ASYNC, start),
            (Path::Layered | Path::Dispatched, NodeOutcome::Replied) => probe.node_replied(node),
            _ => {}
        }
        probe.node_ended(node, start, outcome, || {
            run.plan.compiled.parents(run.schedule(), node).collect()
        });
    }
}

/// Runs code that may be a kernel's: in the node's span or else the run's, and with its panic as an error.
#[inline]
fn in_kernel_scope<T>(
    run: &RunState,
    span: Option<&CarriedSpan>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _inside = InsideKernel::enter(run.resources());
    let span = match &run.span {
        RunSpan::Callers(callers) => callers.as_ref(),
        RunSpan::Own(own) => span.or(Some(own)),
    };
    catch_panic(|| CarriedSpan::within(span, work))
}

/// Shows a node as busy while its task waits.
struct Waiting<'a> {
    activity: &'a NodeActivity,
    _untimed: Option<UntimedWait<'a>>,
}

impl<'a> Waiting<'a> {
    fn begin(node: &NodeRun<'a>) -> Self {
        let activity = node.run.activity(node.node);
        activity.set_pending(true);
        let _untimed = match &node.kernel.target {
            Target::Inline { timed: Some(binding), .. } if node.path == Path::Inline => {
                Some(binding.untimed_wait())
            }
            _ => None,
        };
        Self { activity, _untimed }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.activity.set_pending(false);
    }
}
