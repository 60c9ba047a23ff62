mod builder;
mod report;

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanin_pool::{Pool, Proven};
use fanin_tensor::BufferPool;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub use builder::ExecutorBuilder;
pub(crate) use builder::{ASYNC_DEVICE, Placement};
pub use report::{DeviceStatus, Gauges, Stuck, StuckRun};

use crate::admission::Turnstile;
use crate::device::Attached;
use crate::engine::{Closed, Family, Lease, Loaded, Loader};
use crate::metrics::{self, Metrics};
use crate::trace::{Period, Periods, Trace};
use crate::{CancellationToken, Error, ErrorKind, Graph, Limits, MemoryBudget, Plan, Result};

/// Owns the devices, loads graphs on them and shuts everything down. Cheap to clone.
///
/// It needs no runtime to be built and belongs to none, so it can be a `static`. Dropping it never
/// blocks: its threads and tasks end once its plans and runs are gone too.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) admission: Turnstile,
    pub(crate) limits: Limits,
    pub(crate) refuses_early: bool,
    pub(crate) devices: Vec<Arc<Attached>>,
    pub(crate) memory: MemoryBudget,
    pub(crate) buffers: BufferPool,
    pub(crate) runtime: Option<Handle>,
    pub(crate) max_idle_states: usize,
    pub(crate) fuse_chains: bool,
    pub(crate) placement: Placement,
    pub(crate) next_run_id: AtomicU64,
    pub(crate) output_copies: AtomicU64,
    pub(crate) periods: Arc<Periods>,
    pub(crate) meters: Option<metrics::Registry>,
    /// Counts loads in progress, and plans until their tasks are joined and their kernels dropped.
    pub(crate) tracker: TaskTracker,
    plans: Proven<Mutex<Plans>>,
}

impl Shared {
    /// The threads of blocking closures.
    pub(crate) fn compute_pool(&self) -> std::io::Result<&Pool> {
        self.devices[builder::BLOCKING_DEVICE].pool()
    }

    /// Unique among the executors that exist.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Loads one version of a plan.
    pub(crate) async fn load(
        self: &Arc<Self>,
        graph: &Graph,
        family: &Arc<Family>,
        previous: Option<&Loaded>,
    ) -> Result<Arc<Loaded>> {
        // Counted before the check, so that a shutdown either refuses this load or waits for it.
        let _loading = self.tracker.token();
        if self.plans.lock().shutting_down {
            return Err(Closed::ShuttingDown.error(graph));
        }
        let loaded = Arc::new(Loader { executor: self, graph, family }.load(previous).await?);
        let mut plans = self.plans.lock();
        if plans.shutting_down {
            return Err(Closed::ShuttingDown.error(graph));
        }
        plans.loaded.retain(|plan| plan.strong_count() > 0);
        plans.loaded.push(Arc::downgrade(&loaded));
        Ok(loaded)
    }

    fn plans(&self) -> Vec<Arc<Loaded>> {
        self.plans.lock().loaded.iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Default)]
struct Plans {
    loaded: Vec<Weak<Loaded>>,
    shutting_down: bool,
}

impl Executor {
    /// Starts from the default options, with devices for closures only.
    pub fn builder() -> ExecutorBuilder {
        ExecutorBuilder::new()
    }

    /// Loads each node of `graph` on its device, and checks the wiring against the kernels.
    ///
    /// # Errors
    /// If a device is unknown, refuses a program or has no room for it, the wiring does not fit a
    /// kernel's signature, a layer refuses its node, or the executor is shutting down. Nothing stays loaded.
    ///
    /// # Cancel safety
    /// Dropping the future drops the kernels that were loaded so far.
    pub async fn load(&self, graph: &Graph) -> Result<Plan> {
        self.load_with(graph, Limits::new()).await
    }

    /// As [`Executor::load`], with limits for this plan's runs.
    ///
    /// # Errors
    /// As [`Executor::load`], or if the limits let nothing run.
    ///
    /// # Cancel safety
    /// As [`Executor::load`].
    pub async fn load_with(&self, graph: &Graph, limits: Limits) -> Result<Plan> {
        Plan::load(&self.0, graph, limits, &[]).await
    }

    /// Refuses new runs and loads, lets accepted runs finish, and waits for all work on devices,
    /// that of cancelled runs included. Then it joins every task, and stops the devices and the
    /// compute threads.
    ///
    /// Queued runs and open [sequences](crate::Sequence) are accepted ones, and so are the
    /// [nested runs](crate::Call::run) that they start.
    ///
    /// Any number of callers may await this, but not a node of this executor. Tasks are joined on
    /// their own runtimes, so each runtime that has run a plan must be running or dropped.
    ///
    /// # Cancel safety
    /// From its first poll the executor stays closed. Call it again to go on waiting.
    pub async fn shutdown(&self) {
        self.close();
        self.drain().await;
        for pool in self.started_pools() {
            pool.shutdown().await;
        }
    }

    /// As [`Executor::shutdown`], once the application's `token` is cancelled. Spawn or join the
    /// future beside the rest of the application.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect before the token is cancelled. Then as [`Executor::shutdown`].
    pub fn shutdown_on(&self, token: CancellationToken) -> impl Future<Output = ()> + use<> {
        let executor = self.clone();
        async move {
            token.cancelled().await;
            executor.shutdown().await;
        }
    }

    /// As [`Executor::shutdown`], but when `limit` has passed it cancels what is left and returns.
    ///
    /// # Errors
    /// What had not ended at the limit. Work that cannot be interrupted goes on in the background,
    /// and a later `shutdown` waits for it.
    ///
    /// # Panics
    /// Outside a Tokio runtime with timers.
    ///
    /// # Cancel safety
    /// As [`Executor::shutdown`]. If the future is dropped before the limit, no run is cancelled.
    pub async fn shutdown_timeout(&self, limit: Duration) -> Result<(), Stuck> {
        let start = Instant::now();
        self.close();
        if tokio::time::timeout(limit, self.drain()).await.is_err() {
            let stopping = self.0.devices.iter().filter(|device| !device.is_stopped());
            let stuck = if self.0.tracker.is_empty() {
                Stuck::stopping(limit, stopping)
            } else {
                Stuck::new(limit, &self.runs())
            };
            self.cancel_runs();
            return Err(stuck);
        }
        // All are closed before any is waited for.
        let running: Vec<_> = self
            .started_pools()
            .filter(|pool| !pool.blocking_shutdown_timeout(Duration::ZERO))
            .collect();
        for pool in running {
            // Not under a Tokio timer, which a paused clock would jump to while the threads exit.
            let (pool, left) = (pool.clone(), limit.saturating_sub(start.elapsed()));
            if !tokio::task::spawn_blocking(move || pool.blocking_shutdown_timeout(left))
                .await
                .unwrap_or(false)
            {
                return Err(Stuck::new(limit, &[]));
            }
        }
        Ok(())
    }

    /// Cancels every run and sequence of every plan, queued ones too. Later runs are not affected.
    pub fn cancel_runs(&self) {
        let runs = self.runs();
        let error = Error::new(ErrorKind::Cancelled, "the executor cancelled the run");
        // All are stopped before any is woken, so that none takes a slot that another frees.
        let answers: Vec<_> = runs.iter().map(|run| run.stop()).collect();
        for (run, answer) in runs.iter().zip(answers) {
            run.announce(answer, error.clone());
        }
    }

    /// A snapshot of what is in flight and what is pooled. It walks every run, so call it now and
    /// then, not for each request.
    pub fn gauges(&self) -> Gauges {
        Gauges::read(&self.0, &self.0.plans(), &self.runs())
    }

    /// The memory that its programs and calls share. The application may draw on it too.
    pub fn memory(&self) -> &MemoryBudget {
        &self.0.memory
    }

    /// The health, load and memory of each device that was added, in that order.
    pub fn devices(&self) -> Vec<DeviceStatus> {
        let added = &self.0.devices[builder::BLOCKING_DEVICE + 1..];
        added.iter().map(|device| DeviceStatus::read(device)).collect()
    }

    /// A snapshot of [`Executor::gauges`] and [`Executor::devices`], and of every plan if the executor
    /// [measures](ExecutorBuilder::measure).
    pub fn metrics(&self) -> Metrics {
        let mut plans = self.0.meters.as_ref().map(metrics::Registry::read).unwrap_or_default();
        for run in self.runs() {
            let name = run.plan.meters.as_ref().map(|meters| &*meters.plan.name);
            if let Some(plan) = plans.iter_mut().find(|plan| Some(&*plan.name) == name) {
                plan.running += usize::from(!run.is_queued());
                plan.queued += usize::from(run.is_queued() && !run.has_failed());
            }
        }
        Metrics {
            plans,
            devices: self.devices(),
            queues: Vec::new(),
            gauges: self.gauges(),
            label: None,
        }
    }

    /// Records in `trace` every run that starts until the result is dropped.
    pub fn trace(&self, trace: &Trace) -> Period {
        self.0.periods.open(trace)
    }

    async fn drain(&self) {
        self.0.tracker.wait().await;
        join_all(self.0.devices.iter().map(|device| device.stop())).await;
    }

    fn close(&self) {
        self.0.plans.lock().shutting_down = true;
        // Pools stay open for nested runs, until the last admitted run has ended.
        let executor = Arc::downgrade(&self.0);
        self.0.admission.close(move || {
            let plans = executor.upgrade().into_iter().flat_map(|executor| executor.plans());
            plans.for_each(|plan| plan.states.close(Closed::ShuttingDown));
        });
        self.0.tracker.close();
    }

    fn started_pools(&self) -> impl Iterator<Item = &Pool> {
        self.0.devices.iter().filter_map(|device| device.started_pool())
    }

    fn runs(&self) -> Vec<Arc<Lease>> {
        self.0.plans().iter().flat_map(|plan| plan.states.runs()).collect()
    }
}

/// Clones are equal.
impl PartialEq for Executor {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Executor {}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("devices", &self.0.devices).finish_non_exhaustive()
    }
}
