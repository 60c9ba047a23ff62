//! Counts and times by plan, node and device, from [`Executor::metrics`](crate::Executor::metrics).
//!
//! With the feature `metrics`, an executor that [measures](crate::ExecutorBuilder::measure) also reports to
//! the recorder of the `metrics` crate that is installed when a graph is loaded.

mod figures;
mod prometheus;

pub use prometheus::prometheus;

pub use crate::observe::{Histogram, NodeMetrics, PlanMetrics, Reading, Series};
use crate::queue::Queue;
use crate::{DeviceStatus, Executor, Gauges};

/// A snapshot of an executor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metrics {
    /// By name. Empty unless the executor [measures](crate::ExecutorBuilder::measure).
    pub plans: Vec<PlanMetrics>,
    /// Each tenant that the executor has [limits](crate::ExecutorBuilder::tenant) for, by name, and then all others
    /// together. Empty if it has none.
    pub tenants: Vec<TenantMetrics>,
    /// The devices that were added.
    pub devices: Vec<DeviceStatus>,
    /// Those given to [`Metrics::with_queues`].
    pub queues: Vec<QueueMetrics>,
    /// What is in flight and what is pooled.
    pub gauges: Gauges,
    label: Option<String>,
}

/// One data queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueMetrics {
    /// Its name.
    pub name: String,
    /// The batches in it.
    pub len: usize,
    /// How many it holds.
    pub capacity: usize,
}

/// The runs of one tenant, or of all that have no limits of their own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TenantMetrics {
    /// `None` for the others, whose names may be too many for a series each.
    pub name: Option<String>,
    /// Admitted runs whose work has not ended.
    pub running: usize,
    /// Runs that wait for admission.
    pub queued: usize,
}

impl Executor {
    /// A snapshot of [`Executor::gauges`] and [`Executor::devices`], and of every plan if the executor
    /// [measures](crate::ExecutorBuilder::measure).
    pub fn metrics(&self) -> Metrics {
        let (plans, devices, gauges) = (self.plan_metrics(), self.devices(), self.gauges());
        Metrics {
            plans,
            tenants: self.tenant_metrics(),
            devices,
            queues: Vec::new(),
            gauges,
            label: None,
        }
    }

    fn tenant_metrics(&self) -> Vec<TenantMetrics> {
        let names: Vec<_> = self.0.tenants.named.keys().collect();
        if names.is_empty() {
            return Vec::new();
        }
        let named = names
            .iter()
            .map(|name| TenantMetrics { name: Some(name.to_string()), ..Default::default() });
        let mut tenants: Vec<_> = named.chain([TenantMetrics::default()]).collect();
        for run in self.0.runs().iter().filter(|run| run.has_permit()) {
            let own = run.params.tenant.as_ref().and_then(|it| names.binary_search(&&it.name).ok());
            let tenant = &mut tenants[own.unwrap_or(names.len())];
            tenant.running += usize::from(!run.is_queued());
            tenant.queued += usize::from(run.is_queued() && !run.has_failed());
        }
        tenants
    }
}

impl Metrics {
    /// Adds the depth of data queues, which belong to no executor.
    #[must_use]
    pub fn with_queues<'a>(mut self, queues: impl IntoIterator<Item = &'a Queue>) -> Self {
        let read = |queue: &Queue| QueueMetrics {
            name: queue.name().into(),
            len: queue.len(),
            capacity: queue.capacity(),
        };
        self.queues.extend(queues.into_iter().map(read));
        self
    }

    /// Gives its series the label `executor`, to tell them from another executor's.
    #[must_use]
    pub fn labelled(mut self, executor: impl Into<String>) -> Self {
        self.label = Some(executor.into());
        self
    }

    /// Gives the recorder of the `metrics` crate what is not reported as it happens: runs in flight,
    /// devices, queues and buffers. Call it before each scrape.
    #[cfg(feature = "metrics")]
    pub fn publish(&self) {
        self.sampled(|series, labels, value| {
            crate::observe::Facade::new(series, &self.labels(labels)).set(value)
        });
    }

    fn labels<'a>(&'a self, own: figures::Labels<'a>) -> Vec<(&'static str, &'a str)> {
        let executor = self.label.as_deref().map(|label| ("executor", label));
        executor.into_iter().chain(own.iter().copied()).collect()
    }
}
