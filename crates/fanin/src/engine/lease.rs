//! One run: its terms, its first error, and its end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use fanin_pool::CarriedSpan;
use futures::future::select;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::state::State;
use super::{Activity, Loaded, Schedule, wait};
use crate::graph::ValueId;
use crate::outputs::OutputList;
use crate::{CancellationToken, Data, Error, ErrorKind, Outputs, Result, RunId, TensorMut};

type Answer = oneshot::Sender<Result<Outputs>>;

/// A run's hold on an execution state. Dropping it ends the run (invariant 1).
pub(crate) struct Lease {
    pub(crate) id: RunId,
    pub(crate) plan: Arc<Loaded>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) context: Vec<Data>,
    pub(super) schedule: Arc<Schedule>,
    /// The run's span, or the caller's if fanin's are filtered out.
    pub(super) span: Option<CarriedSpan>,
    pub(super) has_node_spans: bool,
    /// `None` only while the lease is dropped.
    state: Option<Box<State>>,
    /// The run's place in its pool's list.
    seat: usize,
    /// Read for every node, because reading the token takes a lock.
    failed: AtomicBool,
    /// Whether something but `fail` can cancel the token: the caller's token, or a kernel.
    token_is_shared: AtomicBool,
    pub(super) leaves_on_device: bool,
    /// Which replica of each node the run uses, under static assignment.
    lane: OnceLock<usize>,
    pub(super) results: Mutex<Results>,
}

pub(super) struct Results {
    /// Taken by the first error.
    answer: Option<Answer>,
    pub(super) outputs: OutputList,
    /// The caller's buffers that no kernel has taken.
    pub(super) buffers: Vec<(ValueId, TensorMut)>,
    /// Dropping it ends the task of `watch_stragglers`.
    watcher: Option<oneshot::Sender<()>>,
}

/// Why a run ends though no node has failed.
#[derive(Clone, Copy)]
pub(crate) enum Interruption {
    Cancelled,
    Expired,
    RuntimeStopped,
}

pub(super) struct Terms {
    pub(super) id: RunId,
    pub(super) schedule: Arc<Schedule>,
    pub(super) answer: Answer,
    pub(super) buffers: Vec<(ValueId, TensorMut)>,
    pub(super) context: Vec<Data>,
    pub(super) deadline: Option<Instant>,
    /// A child of the caller's token, to use in place of the state's own.
    pub(super) token: Option<CancellationToken>,
    pub(super) span: Option<CarriedSpan>,
    pub(super) has_node_spans: bool,
    pub(super) leaves_on_device: bool,
}

impl Lease {
    #[inline]
    pub(super) fn new(plan: Arc<Loaded>, mut state: Box<State>, seat: usize, terms: Terms) -> Self {
        let Terms {
            id,
            schedule,
            answer,
            buffers,
            context,
            deadline,
            token,
            span,
            has_node_spans,
            leaves_on_device,
        } = terms;
        let token_is_shared = token.map(|token| state.token = token).is_some().into();
        let outputs = schedule.outputs().iter().map(|_| None).collect();
        let results = Mutex::new(Results { answer: Some(answer), outputs, buffers, watcher: None });
        let (state, failed) = (Some(state), false.into());
        Self {
            id,
            plan,
            deadline,
            context,
            schedule,
            span,
            has_node_spans,
            state,
            seat,
            failed,
            token_is_shared,
            leaves_on_device,
            lane: OnceLock::new(),
            results,
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        self.state.as_deref().expect("a lease has its state until it is dropped")
    }

    pub(super) fn lane(&self) -> Option<usize> {
        let deal = || *self.lane.get_or_init(|| self.plan.next_lane.fetch_add(1, Relaxed));
        self.plan.executor.placement.is_static.then(deal)
    }

    /// The names of the nodes that are doing `activity`.
    pub(crate) fn nodes(&self, activity: Activity) -> impl Iterator<Item = &Arc<str>> {
        let nodes = self.plan.graph.nodes().iter().enumerate();
        nodes
            .filter(move |&(id, _)| self.state().mailbox(id).activity() == activity)
            .map(|(_, node)| &node.name)
    }

    /// Ends the run with `error`, unless an earlier error has.
    #[cold]
    pub(crate) fn fail(&self, error: Error) {
        self.announce(self.stop(), error);
    }

    /// The first half of `fail`: no node starts from now on. The first caller gets the answer.
    pub(crate) fn stop(&self) -> Option<Answer> {
        let answer = self.results.lock().answer.take();
        // Release: whoever sees the flag finds the answer taken, and cannot replace the cause.
        self.failed.store(true, Release);
        answer
    }

    /// The second half of `fail`. The token goes first, so a caller who has heard finds it fired.
    pub(crate) fn announce(&self, answer: Option<Answer>, error: Error) {
        if let Some(answer) = answer {
            self.state().token.cancel();
            _ = answer.send(Err(error.in_run(self.id)));
        }
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    /// Whether the run has failed, expired or been cancelled. The first to notice fails it.
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_failed()
            || (self.deadline.is_some() || self.token_is_shared.load(Relaxed)) && self.notice_end()
    }

    /// As `has_ended`, off the run's runtime, whose clock may be paused.
    pub(crate) fn has_ended_from_any_thread(&self) -> bool {
        if self.has_failed() {
            return true;
        }
        let _clock = self.deadline.map(|_| self.state().runtime.enter());
        self.has_ended()
    }

    fn notice_end(&self) -> bool {
        if self.token_is_shared.load(Relaxed) && self.state().token.is_cancelled() {
            self.interrupt(Interruption::Cancelled);
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.interrupt(Interruption::Expired);
        } else {
            return false;
        }
        true
    }

    #[cold]
    pub(crate) fn interrupt(&self, cause: Interruption) {
        self.fail(match cause {
            Interruption::Cancelled => Error::cancelled(),
            Interruption::Expired => {
                let error = Error::new(ErrorKind::DeadlineExceeded, "the run's deadline passed");
                let slow = self.nodes(Activity::Calling).chain(self.nodes(Activity::Queued)).next();
                slow.into_iter().fold(error, Error::at_node)
            }
            Interruption::RuntimeStopped => Error::runtime_stopped(),
        });
    }

    /// Watches the deadline and the token for a call that outlives its reply, as no node does.
    #[cold]
    pub(super) fn watch_stragglers(self: &Arc<Self>) {
        let (watcher, run_is_over) = oneshot::channel();
        match &mut self.results.lock().watcher {
            Some(_) => return,
            none => *none = Some(watcher),
        }
        let (lease, token, deadline) =
            (Arc::downgrade(self), self.state().token.clone(), self.deadline);
        self.state().spawn_for_run(async move {
            select(run_is_over, pin!(wait::ending(&token, deadline))).await;
            if let Some(lease) = lease.upgrade() {
                lease.has_ended();
            }
        });
    }

    pub(crate) fn share_token(&self) -> &CancellationToken {
        // Relaxed: the sharer's own later drop or wake-up orders this before any reader that counts.
        self.token_is_shared.store(true, Relaxed);
        &self.state().token
    }

    /// Leaves the state with nothing of this run, and returns the result if one is still owed.
    #[inline]
    fn clear(&mut self, is_owed: bool) -> Option<Result<Outputs>> {
        let results = self.results.get_mut();
        results.watcher = None;
        let (outputs, buffers) =
            (std::mem::take(&mut results.outputs), std::mem::take(&mut results.buffers));
        let result = is_owed.then(|| self.collect(outputs, buffers));
        drop((std::mem::take(&mut self.context), self.span.take()));

        let state = self.state.as_mut()?;
        if !matches!(result, Some(Ok(_))) {
            state.clear_mailboxes();
        }
        if *self.failed.get_mut() || *self.token_is_shared.get_mut() {
            state.token = CancellationToken::new();
        }
        result
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A result that comes after the deadline or the cancellation does not count.
        self.has_ended_from_any_thread();
        let answer = self.results.get_mut().answer.take();

        // This drops users' values, on whichever thread ends the run, so their panics stop here.
        let cleared = catch_unwind(AssertUnwindSafe(|| self.clear(answer.is_some())));
        let state = self.state.take().filter(|_| cleared.is_ok());
        let result = cleared.unwrap_or_else(|payload| Some(Err(Error::from_panic(&*payload))));

        // The state goes back before the caller hears.
        self.plan.states.take_back(state, self.seat);
        if let Some((answer, result)) = answer.zip(result) {
            let result = result.map_err(|error| error.in_run(self.id));
            _ = catch_unwind(AssertUnwindSafe(|| drop(answer.send(result))));
        }
    }
}
