//! One run: its terms, its first error, and its end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fanin_pool::{CarriedSpan, Proven};
use futures::future::{select, select_all};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::forecast::Forecast;
use super::lobby::Lobby;
use super::nesting::Lineage;
use super::probe::Probe;
use super::state::State;
use super::{Activity, Loaded, Schedule, wait};
use crate::admission::Pass;
use crate::graph::{NodeId, ValueId};
use crate::outputs::OutputList;
use crate::{
    CancellationToken, Data, Error, ErrorKind, Outputs, Priority, Result, RunId, TensorMut,
};

type Answer = oneshot::Sender<Result<Outputs>>;

/// A run's hold on an execution state. Dropping it ends the run (invariant 1).
pub(crate) struct Lease {
    pub(crate) id: RunId,
    pub(crate) plan: Proven<Arc<Loaded>>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) priority: Priority,
    pub(crate) context: Vec<Data>,
    pub(super) schedule: Arc<Schedule>,
    /// The run's span, or the caller's if fanin's are filtered out.
    pub(super) span: Option<CarriedSpan>,
    pub(super) has_node_spans: bool,
    pub(super) probe: Option<Arc<Probe>>,
    /// A lease has one of these two until it is dropped.
    state: Option<Box<State>>,
    pub(super) lobby: Option<Box<Lobby>>,
    /// `None` for a run that shares its parent's admission.
    pub(super) pass: Option<Pass>,
    pub(super) lineage: Option<Box<Lineage>>,
    forecast: Option<Box<Forecast>>,
    is_sequence: bool,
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
    pub(super) answer: Option<Answer>,
    pub(super) has_abandoned_work: bool,
    pub(super) outputs: OutputList,
    /// The caller's buffers that no kernel has taken.
    pub(super) buffers: Vec<(ValueId, TensorMut)>,
    /// Dropping it ends the task of `watch`.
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
    pub(super) priority: Priority,
    /// A child of the caller's token, to use in place of the state's own.
    pub(super) token: Option<CancellationToken>,
    pub(super) span: Option<CarriedSpan>,
    pub(super) has_node_spans: bool,
    pub(super) probe: Option<Arc<Probe>>,
    pub(super) leaves_on_device: bool,
    pub(super) pass: Option<Pass>,
    pub(super) lineage: Option<Box<Lineage>>,
    pub(super) forecast: Option<Box<Forecast>>,
    pub(super) is_sequence: bool,
}

impl Lease {
    #[inline]
    pub(super) fn new(
        plan: Arc<Loaded>,
        mut state: Option<Box<State>>,
        lobby: Option<Box<Lobby>>,
        seat: usize,
        terms: Terms,
    ) -> Self {
        let token_is_shared = terms.token.is_some().into();
        if let Some((state, token)) = state.as_mut().zip(terms.token) {
            state.token = token;
        }
        let results = Mutex::new(Results {
            answer: Some(terms.answer),
            has_abandoned_work: false,
            outputs: terms.schedule.outputs().iter().map(|_| None).collect(),
            buffers: terms.buffers,
            watcher: None,
        });
        Self {
            id: terms.id,
            plan: Proven::new(plan),
            deadline: terms.deadline,
            priority: terms.priority,
            context: terms.context,
            schedule: terms.schedule,
            span: terms.span,
            has_node_spans: terms.has_node_spans,
            probe: terms.probe,
            state,
            lobby,
            pass: terms.pass,
            lineage: terms.lineage,
            forecast: terms.forecast,
            is_sequence: terms.is_sequence,
            seat,
            failed: false.into(),
            token_is_shared,
            leaves_on_device: terms.leaves_on_device,
            lane: OnceLock::new(),
            results,
        }
    }

    #[inline]
    fn state_if_started(&self) -> Option<&State> {
        self.state.as_deref().or_else(|| self.lobby.as_ref()?.state.get().map(|state| &**state))
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        self.state_if_started().expect("a run with work has a state")
    }

    pub(crate) fn token(&self) -> &CancellationToken {
        self.lobby.as_ref().map_or_else(|| &self.state().token, |lobby| &lobby.token)
    }

    pub(crate) fn runtime(&self) -> &Handle {
        self.lobby.as_ref().map_or_else(|| &self.state().runtime, |lobby| &lobby.runtime)
    }

    pub(super) fn is_sequence(&self) -> bool {
        self.is_sequence
    }

    pub(crate) fn is_in_a_sequence(&self) -> bool {
        self.is_sequence || self.lineage.as_ref().is_some_and(|lineage| lineage.serves_a_sequence)
    }

    pub(super) fn has_turns(&self) -> bool {
        !self.schedule.in_order.is_empty()
    }

    pub(super) fn lane(&self) -> Option<usize> {
        let inherited = || self.lineage.as_ref()?.parent.lane();
        let deal = || inherited().unwrap_or_else(|| self.plan.next_lane.fetch_add(1, Relaxed));
        self.plan.executor.placement.is_static.then(|| *self.lane.get_or_init(deal))
    }

    pub(super) fn may_be_refused(&self) -> bool {
        self.deadline.is_some() && !self.is_in_a_sequence()
    }

    /// Of the run's inputs, if its plan is measured.
    pub(crate) fn size(&self) -> usize {
        self.forecast.as_ref().map_or(0, |forecast| forecast.size)
    }

    /// The least that the nodes after `node` will take.
    pub(crate) fn tail(&self, node: NodeId) -> Duration {
        self.forecast.as_ref().map_or(Duration::ZERO, |forecast| forecast.tail(node))
    }

    /// The names of the nodes that are doing `activity`.
    pub(crate) fn nodes(&self, activity: Activity) -> impl Iterator<Item = &Arc<str>> {
        let state = self.state_if_started();
        let nodes = self.plan.graph.nodes().iter().enumerate();
        nodes
            .filter(move |&(id, _)| state.is_some_and(|own| own.mailbox(id).activity() == activity))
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
            if let Some(lobby) = self.lobby.as_ref().filter(|_| self.is_sequence) {
                _ = lobby.ending.set(error.clone());
            }
            self.token().cancel();
            if let Some(Pass::Ticket(ticket)) = &self.pass {
                self.plan.executor.admission.withdraw(&self.plan.family.lane, ticket);
            }
            // Work that runs on may hold the state for long, and later runs must not wait for that.
            if let Some(state) = self.state_if_started() {
                for &node in &self.schedule.in_order {
                    let _turn = state.mailbox(node).inbox.lock().turn.take();
                }
            }
            self.lineage.iter().for_each(|lineage| lineage.parent.note_abandoned_work());
            self.answer(answer, Err(error));
        }
    }

    #[inline]
    pub(super) fn answer(&self, answer: Answer, result: Result<Outputs>) {
        // A sequence has a probe only to hand its traces down.
        if let Some(probe) = self.probe.as_ref().filter(|_| !self.is_sequence) {
            probe.leave_the_line();
            probe.answer(result.as_ref().err().map(Error::kind));
        }
        _ = answer.send(result.map_err(|error| error.in_run(self.id)));
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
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
        let _clock = self.deadline.map(|_| self.runtime().enter());
        self.has_ended()
    }

    fn notice_end(&self) -> bool {
        if self.token_is_shared.load(Relaxed) && self.token().is_cancelled() {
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
        // A parent that expires cancels its children, who have the same deadline.
        let has_expired = || self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.fail(match cause {
            Interruption::Cancelled if self.lineage.is_none() || !has_expired() => {
                let of_sequence = || self.lineage.as_ref()?.parent.lobby.as_ref()?.ending.get();
                of_sequence().cloned().unwrap_or_else(Error::cancelled)
            }
            Interruption::RuntimeStopped => Error::runtime_stopped(),
            _ if self.is_queued() => {
                let message = "the run's deadline passed while it waited for admission";
                Error::new(ErrorKind::DeadlineExceeded, message)
            }
            _ => {
                let error = Error::new(ErrorKind::DeadlineExceeded, "the run's deadline passed");
                let slow = self.nodes(Activity::Calling).chain(self.nodes(Activity::Queued)).next();
                slow.into_iter().fold(error, Error::at_node)
            }
        });
    }

    /// Takes all but the first of `tokens`, of which the run's own is a child.
    #[inline]
    pub(super) fn watch_other_tokens(self: &Arc<Self>, tokens: &mut Vec<CancellationToken>) {
        if tokens.len() > 1 {
            self.watch(tokens.split_off(1));
        }
    }

    /// Watches the deadline and the token as no node does: for a call that outlives its reply, or
    /// because `others` cancel the run too.
    #[cold]
    pub(super) fn watch(self: &Arc<Self>, others: Vec<CancellationToken>) {
        let (watcher, run_is_over) = oneshot::channel();
        match &mut self.results.lock().watcher {
            Some(_) => return,
            none => *none = Some(watcher),
        }
        let (lease, token, deadline) = (Arc::downgrade(self), self.token().clone(), self.deadline);
        let is_any_cancelled =
            |others: &[CancellationToken]| others.iter().any(CancellationToken::is_cancelled);
        if is_any_cancelled(&others) {
            token.cancel();
        }
        let task = async move {
            let endings = others.iter().chain([&token]);
            let endings = endings.map(|token| Box::pin(wait::ending(token, deadline)));
            select(run_is_over, select_all(endings)).await;
            if let Some(lease) = lease.upgrade() {
                if is_any_cancelled(&others) {
                    token.cancel();
                }
                lease.has_ended();
            }
        };
        match &self.state {
            Some(state) => state.spawn_for_run(task),
            None => drop(self.runtime().spawn(task)),
        }
    }

    pub(crate) fn share_token(&self) -> &CancellationToken {
        // Relaxed: the sharer's own later drop or wake-up orders this before any reader that counts.
        self.token_is_shared.store(true, Relaxed);
        self.token()
    }

    /// Leaves the state with nothing of this run, and returns the result if one is still owed.
    #[inline]
    fn clear(&mut self, is_owed: bool) -> Option<Result<Outputs>> {
        let results = self.results.get_mut();
        results.watcher = None;
        let (outputs, buffers) =
            (std::mem::take(&mut results.outputs), std::mem::take(&mut results.buffers));
        // A queued run that is owed an answer but has no state has lost its task.
        let collect = || self.state.as_ref().map(|_| self.collect(outputs, buffers));
        let result = is_owed.then(collect);
        let result = result.map(|result| result.unwrap_or_else(|| Err(Error::runtime_stopped())));
        drop((std::mem::take(&mut self.context), self.span.take()));

        let Some(state) = &mut self.state else { return result };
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
        if let Some(lobby) = &mut self.lobby {
            self.state = lobby.state.take();
        }

        // This drops users' values, on whichever thread ends the run, so their panics stop here.
        let cleared = catch_unwind(AssertUnwindSafe(|| self.clear(answer.is_some())));
        let state = self.state.take().filter(|_| cleared.is_ok());
        let result = cleared.unwrap_or_else(|payload| Some(Err(Error::from_panic(&*payload))));

        // All that the run held goes back before the caller hears.
        self.plan.states.take_back(state, self.seat);
        self.plan.leave(self.pass.take());
        (self.lobby, self.lineage) = (None, None);
        if let Some((answer, result)) = answer.zip(result) {
            _ = catch_unwind(AssertUnwindSafe(|| self.answer(answer, result)));
        }
    }
}
