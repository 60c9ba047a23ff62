//! Counts and times by plan, node and device, from [`Executor::metrics`](crate::Executor::metrics).
//!
//! With the feature `metrics`, an executor that [measures](crate::ExecutorBuilder::measure) also reports to
//! the recorder of the `metrics` crate that is installed when a graph is loaded.

mod facade;
mod histogram;
mod meters;
mod prometheus;
mod series;

pub use histogram::Histogram;
pub(crate) use meters::{Meters, NodeMeter, PlanMeter, Registry};
pub use prometheus::prometheus;

use crate::queue::Queue;
use crate::{DeviceStatus, ErrorKind, Gauges};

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
    pub(crate) label: Option<String>,
}

/// All plans whose first graph has one name, for as long as one of them exists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanMetrics {
    /// That name.
    pub name: String,
    /// Runs that gave their outputs.
    pub succeeded: u64,
    /// The others, refused ones included.
    pub failed: Vec<(ErrorKind, u64)>,
    /// Admitted runs whose work has not ended.
    pub running: usize,
    /// Runs that wait for admission.
    pub queued: usize,
    /// Seconds from the start of a successful run to its answer.
    pub time: Histogram,
    /// Seconds that runs waited for admission.
    pub admission: Histogram,
    /// By name.
    pub nodes: Vec<NodeMetrics>,
}

/// One node of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeMetrics {
    /// Its name.
    pub name: String,
    /// Seconds that runs waited for its device.
    pub waiting: Histogram,
    /// Seconds for each call. A batch is one.
    pub computing: Histogram,
    /// How many runs shared each call.
    pub batch_size: Histogram,
    /// Runs that failed here.
    pub failures: u64,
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
            facade::Facade::new(series, &self.labels(labels)).set(value)
        });
    }

    fn labels<'a>(&'a self, own: series::Labels<'a>) -> Vec<(&'static str, &'a str)> {
        let executor = self.label.as_deref().map(|label| ("executor", label));
        executor.into_iter().chain(own.iter().copied()).collect()
    }
}
