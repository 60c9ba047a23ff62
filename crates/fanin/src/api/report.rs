//! Views of what an executor has in flight.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::listing;
use crate::device::AttachedDevice;
use crate::kernel::Activity;
use crate::run::{ExecutorShared, RunState};
use crate::{BufferStats, Error, RunId};

/// A snapshot from [`Executor::gauges`](crate::Executor::gauges).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gauges {
    /// Admitted runs and sequences whose work has not ended, with nested and failed ones.
    pub runs: usize,
    /// Runs and sequences that wait for admission.
    pub queued_runs: usize,
    /// The bytes that admitted runs are [taken to hold](crate::Limits::bytes). Small runs count as none.
    pub admitted_bytes: u64,
    /// Nodes that are inside their kernel.
    pub calls: usize,
    /// Nodes that wait for a device slot.
    pub queued_calls: usize,
    /// Slots in use, over all devices that limit their calls.
    pub busy_slots: usize,
    /// Execution states that wait for a run.
    pub idle_states: usize,
    /// The size of the [memory budget](crate::MemoryBudget), in bytes.
    pub memory_limit: u64,
    /// The bytes of it that are in use.
    pub memory_used: u64,
    /// The pool behind [`Call::alloc_output`](crate::Call::alloc_output).
    pub buffers: BufferStats,
    /// How many outputs have ever been copied into a caller's buffer, because their kernel did not
    /// write there.
    pub output_copies: u64,
}

impl Gauges {
    pub(super) fn read(executor: &ExecutorShared) -> Self {
        let runs = executor.runs();
        let nodes = |activity| runs.iter().map(|run| run.nodes(activity).count()).sum();
        let queued = runs.iter().filter(|run| run.is_queued());
        Self {
            runs: runs.len().saturating_sub(queued.clone().count()),
            queued_runs: queued.filter(|run| !run.has_failed()).count(),
            admitted_bytes: executor.admission.bytes(),
            calls: nodes(Activity::Calling),
            queued_calls: nodes(Activity::Queued),
            busy_slots: executor.devices.iter().map(|device| device.busy_slots()).sum(),
            idle_states: executor.versions().iter().map(|plan| plan.idle_states()).sum(),
            memory_limit: executor.resources.memory.limit(),
            memory_used: executor.resources.memory.used(),
            buffers: executor.buffers.stats(),
            output_copies: executor.counters.output_copies.load(Relaxed),
        }
    }

    /// Whether no run, call or slot is in use.
    pub fn is_at_rest(&self) -> bool {
        self.runs + self.queued_runs + self.calls + self.queued_calls + self.busy_slots == 0
            && self.admitted_bytes == 0
    }
}

/// A snapshot of one device, from [`Executor::devices`](crate::Executor::devices).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Its name: `name:N` if it has replicas.
    pub name: String,
    /// Why it is lost, if it is.
    pub fault: Option<Error>,
    /// Calls that wait for it or are in it.
    pub outstanding: usize,
    /// How many calls have ever reached it.
    pub total_calls: u64,
    /// Bytes that its loaded programs have reserved.
    pub memory_used: u64,
    /// Bytes that it has for them, if it says.
    pub memory_limit: Option<u64>,
    /// Bytes of the executor's [memory budget](crate::MemoryBudget) that its loaded programs hold.
    pub memory_held: u64,
}

impl DeviceStatus {
    pub(super) fn read(device: &AttachedDevice) -> Self {
        Self {
            name: device.name.to_string(),
            fault: device.health.fault(),
            outstanding: device.outstanding(),
            total_calls: device.calls(),
            memory_used: device.memory_used(),
            memory_limit: device.memory_limit,
            memory_held: device.budget.held_here(),
        }
    }
}

/// What [`Executor::shutdown_timeout`](crate::Executor::shutdown_timeout) found at its limit.
#[derive(Clone, Debug)]
pub struct Stuck {
    limit: Duration,
    runs: Vec<StuckRun>,
    devices: Vec<String>,
}

impl Stuck {
    pub(super) fn new(limit: Duration, runs: &[Arc<RunState>]) -> Self {
        let describe = |run: &Arc<RunState>| StuckRun {
            id: run.params.id,
            graph: run.plan.compiled.graph.name().to_owned(),
            nodes: run.nodes(Activity::Calling).map(|name| name.to_string()).collect(),
        };
        let mut runs: Vec<_> = runs.iter().map(describe).collect();
        runs.sort_by_key(|run| (run.nodes.is_empty(), run.id));
        Self { limit, runs, devices: Vec::new() }
    }

    pub(super) fn stopping<'a>(
        limit: Duration,
        devices: impl Iterator<Item = &'a Arc<AttachedDevice>>,
    ) -> Self {
        let devices = devices.map(|device| device.name.to_string()).collect();
        Self { limit, runs: Vec::new(), devices }
    }

    /// The devices that had been told to stop, and had not.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &str> {
        self.devices.iter().map(String::as_str)
    }

    /// The runs whose work had not ended, those inside a kernel first. There are none if what is
    /// left is a load, a device, a job on the compute pool, or idle tasks that have not been joined yet.
    pub fn runs(&self) -> &[StuckRun] {
        &self.runs
    }
}

impl fmt::Display for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        write!(f, "shutdown gave up after {:?}", self.limit)?;
        if !self.devices.is_empty() {
            return write!(f, ": still stopping {}", listing(self.devices()));
        }
        if self.runs.is_empty() {
            return f
                .write_str(": no run is left, but a graph is still loading, or tasks or threads are still ending");
        }
        for (index, run) in self.runs.iter().take(SHOWN).enumerate() {
            write!(f, "{} {run}", if index == 0 { ":" } else { ";" })?;
        }
        match self.runs.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

impl std::error::Error for Stuck {}

/// One run of a [`Stuck`] report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StuckRun {
    /// The run's id.
    pub id: RunId,
    /// The name of its graph.
    pub graph: String,
    /// The nodes that were inside their kernel. None, if it was waiting, or is a sequence.
    pub nodes: Vec<String>,
}

impl fmt::Display for StuckRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {} of graph {:?} is ", self.id, self.graph)?;
        match self.nodes.as_slice() {
            [] => f.write_str("waiting"),
            nodes => write!(f, "in {}", listing(nodes.iter().map(String::as_str))),
        }
    }
}
