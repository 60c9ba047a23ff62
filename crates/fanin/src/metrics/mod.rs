//! Counts and times by plan, node and device, from [`Executor::metrics`](crate::Executor::metrics).
//!
//! With the feature `metrics`, an executor that [measures](crate::ExecutorBuilder::measure) also reports to
//! the recorder of the `metrics` crate that is installed when a graph is loaded.

mod figures;
mod prometheus;

pub use prometheus::prometheus;

pub use crate::observe::{Histogram, NodeMetrics, PlanMetrics};
use crate::queue::Queue;
use crate::{DeviceStatus, Executor, Gauges};

/// A snapshot of an executor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metrics {
    /// By name. Empty unless the executor [measures](crate::ExecutorBuilder::measure).
    pub plans: Vec<PlanMetrics>,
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

impl Executor {
    /// A snapshot of [`Executor::gauges`] and [`Executor::devices`], and of every plan if the executor
    /// [measures](crate::ExecutorBuilder::measure).
    pub fn metrics(&self) -> Metrics {
        let (plans, devices, gauges) = (self.plan_metrics(), self.devices(), self.gauges());
        Metrics { plans, devices, queues: Vec::new(), gauges, label: None }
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
