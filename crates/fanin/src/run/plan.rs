//! A plan as its runs see it: what its versions share, one version, and that version's kernels.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::ExecutorShared;
use super::execution_state::ExecutionState;
use super::state_pool::StatePool;
use super::turn::TurnQueues;
use crate::base::{NodeId, TrackerPerRuntime, drop_and_log_panic, error};
use crate::compile::{CompiledPlan, Compiler, NodeKernel};
use crate::device::InnerPlan;
use crate::kernel::{Replaced, UsedVersion};
use crate::limit::{Bounds, Footprints, Quota};
use crate::observe::PlanObserver;
use crate::{Error, Graph, Limits, Result, Signature};

/// What all versions of a plan share.
pub(crate) struct PlanShared {
    pub(crate) executor: Arc<ExecutorShared>,
    /// Its share of admission.
    pub(super) quota: Arc<Quota>,
    /// Its share of each device's queue.
    device_quotas: Vec<Arc<Quota>>,
    pub(super) turns: TurnQueues,
    /// Its own, and then those of the plans that it is a part of.
    trackers: Vec<Arc<Trackers>>,
    /// How many of its versions have their kernels.
    loaded_versions: AtomicUsize,
}

/// What an unloading waits for.
struct Trackers {
    kernels: TaskTracker,
    /// Tasks that hold no kernels.
    tasks: TrackerPerRuntime,
}

pub(crate) struct PlanVersion {
    // First, so that the kernels are dropped before the devices.
    pub(super) states: StatePool<Box<ExecutionState>>,
    pub(crate) compiled: CompiledPlan,
    pub(crate) observer: Arc<PlanObserver>,
    /// Counts its kernels.
    pub(crate) tracker: TaskTracker,
    pub(crate) is_replaced: Replaced,
    /// Its quota's, away from the cache line that every run writes.
    pub(super) smallest_tracked: u64,
    /// Deals runs over replicas, under static assignment.
    pub(super) next_replica_set: AtomicUsize,
    pub(crate) shared: Arc<PlanShared>,
}

pub(super) struct Kernels {
    pub(super) nodes: Vec<NodeKernel>,
    pub(super) plan: Arc<PlanShared>,
    /// Last, so that they outlive the kernels (invariant 5).
    _tracked: Arc<[TaskTrackerToken]>,
}

/// Keeps one version of a plan loaded, whether it is replaced or unloaded meanwhile.
#[derive(Clone)]
pub(crate) struct VersionGuard {
    pub(crate) plan: Arc<PlanVersion>,
    pub(super) kernels: Arc<Kernels>,
}

impl VersionGuard {
    pub(crate) fn signature(&self, node: NodeId) -> Option<&Signature> {
        self.kernels.nodes[node].signature.as_deref()
    }
}

/// Why a plan takes no more runs.
#[derive(Clone, Copy)]
pub(crate) enum Closed {
    Unloaded,
    ShuttingDown,
}

impl Closed {
    pub(crate) fn error(self, graph: &Graph) -> Error {
        match self {
            Self::Unloaded => error!(Unloaded, "graph {:?} has been unloaded", graph.name()),
            Self::ShuttingDown => error!(ShuttingDown, "the executor is shutting down"),
        }
    }
}

fn closed_tracker() -> TaskTracker {
    let tracker = TaskTracker::new();
    tracker.close();
    tracker
}

impl PlanShared {
    pub(crate) fn new(
        executor: &Arc<ExecutorShared>,
        limits: Limits,
        outer: Option<&Self>,
    ) -> Result<Arc<Self>> {
        let quota = limits.for_plan(executor.limits, executor.admission.bounds)?.into();
        let own = Arc::new(Trackers { kernels: closed_tracker(), tasks: Default::default() });
        Ok(Arc::new(Self {
            executor: executor.clone(),
            quota,
            device_quotas: executor
                .devices
                .iter()
                .map(|_| Quota::new(Bounds::NONE, None).into())
                .collect(),
            turns: TurnQueues::default(),
            trackers: [own]
                .into_iter()
                .chain(outer.iter().flat_map(|it| it.trackers.clone()))
                .collect(),
            loaded_versions: 0.into(),
        }))
    }

    /// Loads the version that follows `previous`.
    pub(crate) async fn load(
        self: &Arc<Self>,
        graph: &Graph,
        previous: Option<&PlanVersion>,
    ) -> Result<Arc<PlanVersion>> {
        let (executor, tracker) = (&self.executor, closed_tracker());
        // Counted before the check, so that a shutdown either refuses this load or waits for it.
        let trackers = self
            .trackers
            .iter()
            .map(|it| &it.kernels)
            .chain([&tracker, &executor.resources.tasks.tracker]);
        let tracked: Arc<[_]> = trackers.map(TaskTracker::token).collect();
        if executor.is_shutting_down() {
            return Err(Closed::ShuttingDown.error(graph));
        }
        let (devices, quotas, options) = (&executor.devices, &self.device_quotas, executor.options);
        let compiler =
            Compiler { devices, quotas, options, plan: self.clone(), tracked: tracked.clone() };
        let (compiled, nodes) = compiler.compile(graph, previous.map(|it| &it.compiled)).await?;

        let names = compiled.nodes.iter().map(|node| node.name.clone()).collect();
        let (meters, earlier) = (executor.meters.as_ref(), previous.map(|it| &*it.observer));
        self.count_version(true);
        let kernels = Kernels { nodes, plan: self.clone(), _tracked: tracked };
        let version = Arc::new(PlanVersion {
            states: StatePool::new(kernels.into(), executor.max_idle_states),
            observer: PlanObserver::new(graph.names().graph.clone(), names, meters, earlier).into(),
            compiled,
            tracker,
            is_replaced: Replaced::default(),
            smallest_tracked: self.footprints().smallest_tracked(),
            next_replica_set: 0.into(),
            shared: self.clone(),
        });
        if executor.add_version(&version) {
            Ok(version)
        } else {
            Err(Closed::ShuttingDown.error(graph))
        }
    }

    #[inline]
    pub(super) fn footprints(&self) -> &Footprints {
        self.quota.footprints.as_ref().expect("a plan's share of admission has them")
    }

    /// Spawns a task that shutdown and unloading wait for.
    pub(crate) fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        let tracked: Vec<_> = self.trackers.iter().map(|it| it.tasks.token(runtime)).collect();
        self.executor.resources.tasks.spawn(runtime, async move {
            task.await;
            drop(tracked);
        });
    }

    /// Resolves once the kernels of its closed versions are dropped, and their tasks are joined.
    pub(crate) async fn unloaded(&self) {
        self.trackers[0].kernels.wait().await;
        self.trackers[0].tasks.wait().await;
    }

    /// Admission keeps room for a plan while it has kernels. An inner plan's runs are admitted with the outer's.
    fn count_version(&self, is_loaded: bool) {
        let change = match is_loaded {
            true => (self.loaded_versions.fetch_add(1, Relaxed) == 0).then_some(1),
            false => (self.loaded_versions.fetch_sub(1, Relaxed) == 1).then_some(-1),
        };
        if let Some(change) = change.filter(|_| self.trackers.len() == 1) {
            self.executor.admission.count_plans(change);
        }
    }
}

impl PlanVersion {
    pub(super) fn as_used(self: &Arc<Self>) -> UsedVersion {
        UsedVersion { is_replaced: self.is_replaced.clone(), plan: Arc::downgrade(self) as _ }
    }

    #[inline]
    pub(crate) fn executor(&self) -> &ExecutorShared {
        &self.shared.executor
    }

    pub(super) fn kernels(&self) -> Result<Arc<Kernels>> {
        self.states.kernels().map_err(|closed| closed.error(&self.compiled.graph))
    }

    pub(super) fn guard(self: &Arc<Self>) -> Result<VersionGuard> {
        Ok(VersionGuard { kernels: self.kernels()?, plan: self.clone() })
    }

    pub(crate) fn check_loaded(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.check_loaded()?;
        let is_closed = self.executor().admission.is_closed();
        if is_closed { Err(Closed::ShuttingDown.error(&self.compiled.graph)) } else { Ok(()) }
    }

    pub(crate) fn close(&self, reason: Closed) {
        self.states.close(reason);
    }

    pub(crate) fn idle_states(&self) -> usize {
        self.states.idle_count()
    }

    pub(crate) fn warm(self: &Arc<Self>, states: usize) -> Result<()> {
        self.check_open()?;
        let (runtime, schedule) = (self.executor().runtime()?, &self.compiled.schedules.default);
        for _ in 0..self.states.make_room(&runtime.id(), states) {
            let state = ExecutionState::new(self, &runtime, self.kernels()?);
            schedule
                .needed()
                .filter(|&node| !schedule.steps[node].fused)
                .for_each(|node| state.warm(node));
            self.states.add_idle(state);
        }
        Ok(())
    }
}

impl InnerPlan for PlanVersion {
    fn fault(&self) -> Option<Error> {
        self.compiled.fault()
    }

    fn reaches(&self, plan: usize) -> bool {
        self.compiled
            .bindings
            .iter()
            .flatten()
            .flat_map(|it| it.inner_plans())
            .any(|it| it.reaches(plan))
    }
}

/// This runs on whichever thread lets go last, so a kernel's panic must stop here.
impl Drop for Kernels {
    fn drop(&mut self) {
        self.nodes.drain(..).for_each(drop_and_log_panic);
        self.plan.count_version(false);
    }
}
