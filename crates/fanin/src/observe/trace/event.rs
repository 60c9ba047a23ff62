use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::{ErrorKind, RunId};

/// How much a trace takes. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Runs, and their wait for admission.
    Runs,
    /// Nodes, their waits for a device, their copies, their calls and their [marks](Phase::Mark).
    Nodes,
    /// Jobs on threads, and what kernels [mark themselves](crate::Call::span).
    Kernels,
}

/// What an event's time was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// From `Plan::run` to the answer.
    Run,
    /// A run's wait for admission.
    Admission,
    /// From a node's last input to its outputs.
    Node,
    /// A node's wait for its device, for a batch, or to be retried.
    Wait,
    /// A copy between a device and the host.
    Copy,
    /// One call on a device, until its work has really ended.
    Compute,
    /// The part of a call that is on one of the executor's threads.
    Job,
    /// What a kernel has marked.
    Custom,
    /// A moment in a node, by its name: `cache hit`, `cache miss`, `hedge` or `emit`.
    Mark,
}

impl Phase {
    pub(super) fn level(self) -> Level {
        match self {
            Self::Run | Self::Admission => Level::Runs,
            Self::Node | Self::Wait | Self::Copy | Self::Compute | Self::Mark => Level::Nodes,
            Self::Job | Self::Custom => Level::Kernels,
        }
    }
}

/// A stretch of time in a [`Trace`](super::Trace).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// What the time was spent on.
    pub phase: Phase,
    /// The name that a kernel gave it, or else the node's, or else the graph's.
    pub name: Arc<str>,
    /// The name of the run's graph.
    pub graph: Arc<str>,
    /// Its run. For a batch, the first of the members that the trace follows.
    pub run_id: RunId,
    /// The [tenant](crate::Request::tenant) of that run.
    pub tenant: Option<Arc<str>>,
    /// Its node, if it has one.
    pub node: Option<Arc<str>>,
    /// The device of a wait or a call, or the thread of a job or a kernel's own event.
    pub place: Option<Arc<str>>,
    /// When it began, on the clock of the run's runtime.
    pub start: Instant,
    /// How long it took.
    pub duration: Duration,
    /// How many runs shared it: more than one for a batch.
    pub members: usize,
    /// How a run or a node failed. A node that has lost a race is `Cancelled`.
    pub error: Option<ErrorKind>,
    /// Whether it is a node that did not run, because of a condition or an absent input.
    pub is_skipped: bool,
    /// Unlike ids, no two runs share it.
    pub(crate) serial: u64,
    /// For a node, those that it waited for.
    pub(crate) parents: Vec<Arc<str>>,
}

impl Event {
    /// When it ended.
    pub fn end(&self) -> Instant {
        self.start + self.duration
    }
}
