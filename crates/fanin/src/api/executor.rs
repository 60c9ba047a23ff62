use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fanin_pool::Pool;
use futures::future::join_all;
use tokio::time::Instant;

use super::{DeviceStatus, ExecutorBuilder, Gauges, Plan, Stuck};
use crate::observe::{PlanMetrics, Registry};
use crate::run::{ExecutorShared, PlanShared};
use crate::trace::{Period, Trace};
use crate::{CancellationToken, Graph, Limits, MemoryBudget, Result};

/// Owns the devices, loads graphs on them and shuts everything down. Cheap to clone.
///
/// It needs no runtime to be built and belongs to none, so it can be a `static`. Dropping it never
/// blocks: its threads and tasks end once its plans and runs are gone too.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<ExecutorShared>);

impl Executor {
    /// Starts from the default options, with devices for closures only.
    pub fn builder() -> ExecutorBuilder {
        ExecutorBuilder::new()
    }

    /// Loads each node of `graph` on its device, and checks the wiring against the kernels.
    ///
    /// A graph with no outputs loads, but logs a warning.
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
        Plan::load(PlanShared::new(&self.0, limits, None)?, graph).await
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
        self.0.close();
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
        self.0.close();
        if tokio::time::timeout(limit, self.drain()).await.is_err() {
            let stopping = self.0.devices.iter().filter(|device| !device.is_stopped());
            let stuck = if self.0.resources.tasks.tracker.is_empty() {
                Stuck::stopping(limit, stopping)
            } else {
                Stuck::new(limit, &self.0.runs())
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
            let stopping =
                self.0.resources.tasks.spawn_blocking(move || pool.blocking_shutdown_timeout(left));
            if !stopping.await.unwrap_or(false) {
                return Err(Stuck::new(limit, &[]));
            }
        }
        Ok(())
    }

    /// Cancels every run and sequence of every plan, queued ones too. Later runs are not affected.
    pub fn cancel_runs(&self) {
        self.0.cancel_runs();
    }

    /// A snapshot of what is in flight and what is pooled. It walks every run, so call it now and
    /// then, not for each request.
    pub fn gauges(&self) -> Gauges {
        Gauges::read(&self.0)
    }

    /// The memory that its programs and calls share. The application may draw on it too.
    pub fn memory(&self) -> &MemoryBudget {
        &self.0.resources.memory
    }

    /// The health, load and memory of each device that was added, in that order.
    pub fn devices(&self) -> Vec<DeviceStatus> {
        let added = self.0.devices.iter().filter(|device| !device.is_built_in);
        added.map(|device| DeviceStatus::read(device)).collect()
    }

    pub(crate) fn plan_metrics(&self) -> Vec<PlanMetrics> {
        let mut plans = self.0.meters.as_ref().map(Registry::read).unwrap_or_default();
        for run in self.0.runs() {
            let name = run.plan.observer.meter_name().map(|name| &**name);
            if let Some(plan) = plans.iter_mut().find(|plan| Some(&*plan.name) == name) {
                plan.running += usize::from(!run.is_queued());
                plan.queued += usize::from(run.is_queued() && !run.has_failed());
            }
        }
        plans
    }

    /// Records in `trace` every run that starts until the result is dropped.
    pub fn trace(&self, trace: &Trace) -> Period {
        self.0.periods.open(trace)
    }

    async fn drain(&self) {
        self.0.resources.tasks.tracker.wait().await;
        join_all(self.0.devices.iter().map(|device| device.stop())).await;
    }

    fn started_pools(&self) -> impl Iterator<Item = &Pool> {
        self.0.devices.iter().filter_map(|device| device.pool.started())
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
