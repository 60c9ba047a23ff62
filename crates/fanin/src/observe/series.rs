//! The name and labels of every figure.

use crate::ErrorKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Counter,
    Gauge,
    Seconds,
    Sizes,
}

/// A metric. A kernel can [record](crate::Call::record) ones of its own, which get the labels of its plan and its node.
///
/// ```
/// use fanin::metrics::Series;
///
/// static ROWS: Series = Series::counter("shop_rows_total", "Rows that were read.");
/// let program = fanin::Program::blocking(|call| {
///     call.record(&ROWS, 1);
///     Ok(call.take_input(0)?)
/// });
/// ```
#[derive(Debug)]
pub struct Series {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: Kind,
}

impl Series {
    /// One whose values are added up. `name` and `help` are written as they are, so they must suit Prometheus.
    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Counter }
    }

    /// One that keeps its latest value.
    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Gauge }
    }

    /// A histogram of [times](crate::Call::record_time).
    pub const fn seconds(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Seconds }
    }

    /// A histogram of counts, up to about a thousand.
    pub const fn sizes(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Sizes }
    }
}

macro_rules! series {
    ($($constant:ident: $kind:ident $name:literal, $help:literal;)*) => {$(
        pub(crate) static $constant: Series =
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
    FAILED_BATCHES: Counter "node_failed_batches_total", "Calls that several runs shared, and that failed.";
    TOLERATED_FAILURES: Counter "node_tolerated_failures_total", "Failures of a node that is optional or in a race.";
    HEDGES: Counter "node_hedges_total", "Second attempts that were started because the first was slow.";
    CACHE_HITS: Counter "node_cache_hits_total", "Calls that got a cached result, or shared a call in flight.";
    CACHE_MISSES: Counter "node_cache_misses_total", "Calls that passed a cache and went to the kernel.";
    EMITTED: Counter "node_emitted_items_total", "Items that a node has sent to callers.";
    MAPPED: Counter "node_mapped_items_total", "Items that a map was given.";
    ADMITTED_BYTES: Gauge "admitted_bytes", "What admitted runs are taken to hold.";
    TENANT_RUNNING: Gauge "tenant_runs_running", "A tenant's admitted runs whose work has not ended.";
    TENANT_QUEUED: Gauge "tenant_runs_queued", "A tenant's runs that wait for admission.";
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

pub(crate) fn outcome(error: Option<ErrorKind>) -> String {
    error.map_or("ok".into(), |kind| kind.to_string())
}
