//! One run: what it holds, its first error, and its end.

use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fanin_pool::CarriedSpan;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::PlanVersion;
use super::execution_state::ExecutionState;
use super::footprint::Footprint;
use super::lifecycle::Lifecycle;
use super::nesting::Lineage;
use super::plan::VersionGuard;
use super::race::Races;
use super::results::Results;
use super::turn::RunTurns;
use crate::base::{NodeId, catch_panic, drop_and_log_panic, now_on};
use crate::compile::Schedule;
use crate::kernel::{
    Activity, Allocation, Barrier, NodeActivity, NodeInfo, Resources, RunHandle, RunParams,
    SharedWork, TurnGuard, UsedVersion,
};
use crate::limit::Permit;
use crate::{DType, Error, ErrorKind, Outputs, Result, TensorMut};

pub(super) type Answer = oneshot::Sender<Result<Outputs>>;

/// Dropping it ends the run (invariant 1).
pub(crate) struct RunState {
    pub(crate) params: RunParams,
    pub(crate) plan: Arc<PlanVersion>,
    /// `None` for its plan's default one, whose reference count all cores would otherwise write.
    pub(super) schedule: Option<Arc<Schedule>>,
    pub(super) lifecycle: Lifecycle<Answer, Error, Vec<VersionGuard>>,
    /// Set just before it is `Running`. It is beside the phase so that nodes can read it without a lock.
    pub(super) state: OnceLock<Box<ExecutionState>>,
    /// `None` for a nested run that shares its parent's admission.
    pub(super) permit: Option<Permit>,
    /// Its place in its pool's list.
    pub(super) key: AtomicUsize,
    /// `None` unless it has nodes that go in order.
    pub(super) turns: Option<Arc<RunTurns>>,
    /// `None` unless it has races.
    pub(super) races: Option<Box<Races>>,
    /// What its inputs held when it started.
    pub(super) input_bytes: u64,
    /// `None` unless it is nested, or a step of a sequence.
    pub(super) lineage: Option<Box<Lineage>>,
    pub(super) span: RunSpan,
    pub(super) results: Mutex<Results>,
    pub(super) on_demand: OnDemand,
}

pub(super) enum RunSpan {
    /// Fanin's spans are filtered out, so kernels run in the caller's, if it has one.
    Callers(Option<CarriedSpan>),
    /// Each node has a span inside this one.
    Own(CarriedSpan),
}

/// What few runs need.
#[derive(Default)]
pub(super) struct OnDemand {
    replica_set: OnceLock<usize>,
    times_after: OnceLock<Box<[Duration]>>,
    pub(super) footprint: OnceLock<Box<Footprint>>,
    /// Dropping it ends the task that watches for an interruption.
    pub(super) watcher: OnceLock<oneshot::Sender<()>>,
}

impl RunState {
    #[inline]
    pub(super) fn state(&self) -> &ExecutionState {
        self.state.get().expect("a run with work has a state")
    }

    #[inline]
    pub(super) fn schedule(&self) -> &Schedule {
        self.schedule.as_ref().unwrap_or(&self.plan.compiled.schedules.default)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.lifecycle.has_failed()
    }

    /// The names of the nodes that are doing `activity`.
    pub(crate) fn nodes(&self, activity: Activity) -> impl Iterator<Item = &Arc<str>> {
        let nodes = self
            .state
            .get()
            .into_iter()
            .flat_map(|state| &state.nodes)
            .zip(&self.plan.compiled.nodes);
        nodes
            .filter(move |(state, _)| state.activity.current() == activity)
            .map(|(_, info)| &info.name)
    }

    /// Ends the run with `error`, unless it has an outcome.
    #[cold]
    pub(crate) fn fail(&self, error: Error) {
        if let Some(answer) = self.lifecycle.transition_to_failed(&error) {
            self.announce_failure(answer, error);
        }
    }

    /// Work that goes on may hold the run for long, so it leaves its queues now. The token goes first, so that a
    /// caller who has heard finds it fired.
    pub(super) fn announce_failure(&self, answer: Answer, error: Error) {
        self.params.token.get().cancel();
        if let Some(Permit::Queued(ticket)) = &self.permit {
            self.plan.executor().admission.withdraw(&self.plan.shared.quota, ticket);
            if let Some(probe) = &self.params.probe {
                probe.left_queue();
            }
        }
        // After the withdrawal, since admission is what takes the turns.
        if let Some(turns) = &self.turns {
            turns.give_up(|_| true);
        }
        if let Some(lineage) = &self.lineage {
            lineage.end_waits();
        }
        self.answer(answer, Err(error), None);
    }

    /// `now` is the time, if that has just been read.
    #[inline]
    pub(super) fn answer(&self, answer: Answer, result: Result<Outputs>, now: Option<Instant>) {
        // A recorder of metrics may panic, and so may the outputs of a caller who has gone. Neither must end the thread.
        if let Some(probe) = &self.params.probe {
            _ = catch_panic(|| {
                probe.answered(result.as_ref().err().map(Error::kind), now);
                Ok(())
            });
        }
        _ = catch_panic(|| {
            Ok(answer.send(result.map_err(|error| error.in_run(self.params.id))).is_ok())
        });
    }
}

impl Drop for RunState {
    fn drop(&mut self) {
        // A result that comes after the deadline or the cancellation does not count.
        let now = self.now_if_deadline();
        self.fail_if_interrupted_at(now);
        let answer = self.lifecycle.transition_to_answered();
        let mut state = self.state.take();

        // This drops users' values, on whichever thread ends the run, so their panics stop here.
        let cleared = catch_panic(|| {
            let results = std::mem::take(self.results.get_mut());
            let result = answer.is_some().then(|| self.collect(results));
            if let Some(state) = state.as_ref().filter(|_| answer.is_none() || self.races.is_some())
            {
                state.clear_mailboxes();
            }
            (self.params.context, self.span) = (Vec::new(), RunSpan::Callers(None));
            Ok(result)
        });

        // All that the run held goes back before the caller hears.
        let kept = state.take_if(|_| cleared.is_ok());
        let unwanted = self.plan.states.remove_run(*self.key.get_mut(), kept);
        self.settle_footprint();
        if let Some(permit) = self.permit.take() {
            let tenant = self.params.tenant.as_deref();
            self.plan.executor().admission.release(&self.plan.shared.quota, tenant, permit);
        }
        (self.turns, self.lineage, self.params.tenant) = (None, None, None);
        if let Some((answer, result)) = answer.zip(cleared.unwrap_or_else(|panic| Some(Err(panic))))
        {
            self.answer(answer, result, now);
        }
        // Last, since unloading is over when the kernels are dropped.
        drop_and_log_panic((unwanted, state));
    }
}

impl RunHandle for RunState {
    #[inline]
    fn params(&self) -> &RunParams {
        &self.params
    }

    #[inline]
    fn resources(&self) -> &Resources {
        &self.plan.executor().resources
    }

    fn node_info(&self, node: NodeId) -> &NodeInfo {
        &self.plan.compiled.nodes[node]
    }

    #[inline]
    fn activity(&self, node: NodeId) -> &NodeActivity {
        &self.state().nodes[node].activity
    }

    fn has_ended(&self) -> bool {
        self.has_ended_at(self.now_if_deadline())
    }

    #[cold]
    fn fail_at(&self, node: NodeId, error: Error) {
        // A kernel that fails because its run was interrupted must not hide that cause.
        self.fail_if_interrupted();
        self.fail(error.at_node(&self.node_info(node).name));
    }

    fn note_failure(&self, node: NodeId, error: Error) {
        self.add_failure(node, error);
    }

    fn shared_work(&self) -> &[Arc<SharedWork>] {
        self.lineage.as_ref().map_or(&[], |lineage| &lineage.shared_work)
    }

    fn alloc(
        &self,
        node: NodeId,
        buffer: Allocation,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        self.alloc_for_node(node, buffer, dtype, shape)
    }

    fn time_after(&self, node: NodeId) -> Duration {
        let (plan, RunParams { size, runtime, .. }) = (&self.plan.compiled, &self.params);
        let estimate = || plan.times_after(self.schedule(), *size, now_on(runtime));
        if plan.is_timed {
            self.on_demand.times_after.get_or_init(estimate)[node]
        } else {
            Duration::ZERO
        }
    }

    fn turn(&self, node: NodeId) -> Option<TurnGuard> {
        self.turns.as_ref()?.taken(node)
    }

    fn source_barrier(&self, node: NodeId) -> Option<&Barrier> {
        let barrier = self.turns.as_ref()?.source_barrier.as_ref()?;
        self.schedule().in_step.contains(&node).then_some(barrier)
    }

    fn replica_set(&self) -> Option<usize> {
        let inherited = || self.lineage.as_ref()?.parent.replica_set();
        let deal =
            || inherited().unwrap_or_else(|| self.plan.next_replica_set.fetch_add(1, Relaxed));
        self.plan
            .executor()
            .has_static_assignment
            .then(|| *self.on_demand.replica_set.get_or_init(deal))
    }

    fn outdated_versions(&self) -> Vec<usize> {
        self.lineage.as_ref().map(|lineage| lineage.outdated_versions()).unwrap_or_default()
    }

    fn keep_to(&self, version: &UsedVersion) {
        if let Some(lineage) = &self.lineage
            && let Some(Ok(plan)) = version.plan.upgrade().map(Arc::downcast)
        {
            // A plan that has been unloaded has no version to keep to.
            _ = lineage.version_of(&plan);
        }
    }
}

/// A task's hold on its run. Only a panic or a stopping runtime drops it unreleased, which fails the run at
/// once, though a device may work on (invariant 2).
pub(super) struct RunGuard(Option<Arc<RunState>>);

impl RunGuard {
    #[inline]
    pub(super) fn new(run: Arc<RunState>) -> Self {
        Self(Some(run))
    }

    #[inline]
    pub(super) fn release(mut self) {
        self.0 = None;
    }
}

impl Deref for RunGuard {
    type Target = Arc<RunState>;

    #[inline]
    fn deref(&self) -> &Arc<RunState> {
        self.0.as_ref().expect("releasing consumes the guard")
    }
}

impl Drop for RunGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(run) = &self.0 {
            let panicked = || Error::new(ErrorKind::Panicked, "a task of the run panicked");
            run.fail(if std::thread::panicking() { panicked() } else { Error::runtime_stopped() });
        }
    }
}
