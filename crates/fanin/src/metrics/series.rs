//! The name and labels of every figure.

use super::{Histogram, Metrics};
use crate::ErrorKind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Counter,
    Gauge,
    Seconds,
    Sizes,
}

pub(crate) struct Series {
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    pub(super) kind: Kind,
}

macro_rules! series {
    ($($constant:ident: $kind:ident $name:literal, $help:literal;)*) => {$(
        pub(super) static $constant: Series =
            Series { name: concat!("fanin_", $name), help: $help, kind: Kind::$kind };
    )*};
}

series! {
    RUNS: Counter "runs_total", "Runs by outcome.";
    RUN_TIME: Seconds "run_seconds", "From the start of a successful run to its answer.";
    ADMISSION: Seconds "admission_wait_seconds", "A run's wait for admission.";
    WAITING: Seconds "node_wait_seconds", "A node's wait for its device.";
    COMPUTING: Seconds "node_compute_seconds", "One call on a device.";
    BATCH_SIZE: Sizes "node_batch_size", "How many runs shared a call.";
    FAILURES: Counter "node_failures_total", "Runs that failed at a node.";
    RUNNING: Gauge "runs_running", "Admitted runs whose work has not ended.";
    QUEUED: Gauge "runs_queued", "Runs that wait for admission.";
    OUTSTANDING: Gauge "device_outstanding_calls", "Calls that wait for a device or are in it.";
    CALLS: Counter "device_calls_total", "Calls that have reached a device.";
    MEMORY: Gauge "device_memory_bytes", "What a device's programs have reserved.";
    MEMORY_LIMIT: Gauge "device_memory_limit_bytes", "What a device has for programs.";
    MEMORY_HELD: Gauge "device_memory_held_bytes", "Host memory that a device's programs occupy.";
    BUDGET: Gauge "memory_limit_bytes", "The executor's memory budget.";
    BUDGET_USED: Gauge "memory_used_bytes", "What programs and calls have of the memory budget.";
    HEALTHY: Gauge "device_healthy", "1, or 0 for a device that is lost.";
    DEPTH: Gauge "queue_depth", "Batches in a data queue.";
    CAPACITY: Gauge "queue_capacity", "How many batches a data queue holds.";
    HITS: Counter "buffer_hits_total", "Buffers that came from the pool.";
    MISSES: Counter "buffer_misses_total", "Buffers that had to be allocated.";
    IDLE: Gauge "buffer_idle_bytes", "Pooled bytes that wait for reuse.";
    LENT: Gauge "buffer_lent_bytes", "Pooled bytes that tensors hold.";
    COPIES: Counter "output_copies_total", "Outputs that were copied into a caller's buffer.";
}

pub(super) type Labels<'a> = &'a [(&'static str, &'a str)];

pub(super) enum Figure<'a> {
    Number(u64),
    Histogram(&'a Histogram),
}

pub(super) fn outcome(error: Option<ErrorKind>) -> String {
    error.map_or("ok".into(), |kind| kind.to_string())
}

impl Metrics {
    /// What meters record as it happens.
    pub(super) fn recorded(&self, mut visit: impl FnMut(&'static Series, Labels<'_>, Figure<'_>)) {
        for plan in &self.plans {
            let label = ("plan", &*plan.name);
            let failed = plan.failed.iter().map(|&(kind, count)| (Some(kind), count));
            for (error, count) in [(None, plan.succeeded)].into_iter().chain(failed) {
                visit(&RUNS, &[label, ("outcome", &outcome(error))], Figure::Number(count));
            }
            visit(&RUN_TIME, &[label], Figure::Histogram(&plan.time));
            visit(&ADMISSION, &[label], Figure::Histogram(&plan.admission));
            for node in &plan.nodes {
                let labels = [label, ("node", &node.name)];
                visit(&WAITING, &labels, Figure::Histogram(&node.waiting));
                visit(&COMPUTING, &labels, Figure::Histogram(&node.computing));
                visit(&BATCH_SIZE, &labels, Figure::Histogram(&node.batch_size));
                visit(&FAILURES, &labels, Figure::Number(node.failures));
            }
        }
    }

    /// What only a snapshot reads.
    pub(super) fn sampled(&self, mut visit: impl FnMut(&'static Series, Labels<'_>, u64)) {
        for plan in &self.plans {
            visit(&RUNNING, &[("plan", &plan.name)], plan.running as u64);
            visit(&QUEUED, &[("plan", &plan.name)], plan.queued as u64);
        }
        for device in &self.devices {
            let labels = [("device", &*device.name)];
            visit(&OUTSTANDING, &labels, device.outstanding as u64);
            visit(&CALLS, &labels, device.total_calls);
            visit(&MEMORY, &labels, device.memory_used);
            if let Some(limit) = device.memory_limit {
                visit(&MEMORY_LIMIT, &labels, limit);
            }
            visit(&MEMORY_HELD, &labels, device.memory_held);
            visit(&HEALTHY, &labels, device.fault.is_none().into());
        }
        for queue in &self.queues {
            visit(&DEPTH, &[("queue", &queue.name)], queue.len as u64);
            visit(&CAPACITY, &[("queue", &queue.name)], queue.capacity as u64);
        }
        visit(&BUDGET, &[], self.gauges.memory_limit);
        visit(&BUDGET_USED, &[], self.gauges.memory_used);
        let buffers = self.gauges.buffers;
        visit(&HITS, &[], buffers.hits);
        visit(&MISSES, &[], buffers.misses);
        visit(&IDLE, &[], buffers.idle_bytes as u64);
        visit(&LENT, &[], buffers.lent_bytes as u64);
        visit(&COPIES, &[], self.gauges.output_copies);
    }
}
