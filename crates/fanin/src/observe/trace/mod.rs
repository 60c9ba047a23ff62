//! Where a run's time went: waiting for admission, waiting for a device, copying and computing.
//!
//! ```
//! use fanin::trace::{Level, Trace};
//! # use fanin::{Plan, Request};
//!
//! # async fn profile(plan: Plan, request: Request) -> anyhow::Result<()> {
//! let trace = Trace::new(Level::Kernels);
//! plan.run(request.trace(&trace)).await?;
//! println!("{}", trace.summary());
//! trace.write_chrome_json(std::fs::File::create("trace.json")?)?;
//! # Ok(()) }
//! ```
//!
//! # Reading a trace
//! Each item of a map appears as a separate run. A node that loses a race appears as `Cancelled`.
//!
//! Downloads from a device count as copying. An upload counts as computing, unless the device marks
//! it with [`Call::copy_span`](crate::Call::copy_span). The CUDA device marks only the copy to
//! pinned memory, and its calls include the time that they spend queued in a CUDA stream.

mod chrome;
mod context;
mod event;
mod period;
mod summary;

use std::sync::Arc;
use std::{fmt, io};

pub use context::TraceContext;
pub use event::{Event, Level, Phase};
use parking_lot::Mutex;
pub use period::Period;
pub(crate) use period::Periods;
pub use summary::{GraphSummary, NodeSummary, Summary};

pub use super::span::Span;

/// A bounded buffer of events. Clones share it.
///
/// Give it to one run with [`Request::trace`](crate::Request::trace), or to all for a while with
/// [`Executor::trace`](crate::Executor::trace). It holds names and times, and never inputs or contexts.
#[derive(Clone)]
pub struct Trace(Arc<Inner>);

struct Inner {
    level: Level,
    capacity: usize,
    buffer: Mutex<Buffer>,
}

#[derive(Clone, Default)]
struct Buffer {
    events: Vec<Event>,
    dropped: u64,
}

impl Trace {
    /// A trace that keeps the first 100,000 events, which take about 20 MB.
    pub fn new(level: Level) -> Self {
        Self::with_capacity(level, 100_000)
    }

    /// A trace that keeps the first `events` events, and counts the rest.
    pub fn with_capacity(level: Level, events: usize) -> Self {
        Self(Arc::new(Inner { level, capacity: events, buffer: Mutex::default() }))
    }

    /// The events that have ended so far, in that order.
    pub fn events(&self) -> Vec<Event> {
        self.snapshot().events
    }

    /// How many events found it full.
    pub fn dropped(&self) -> u64 {
        self.0.buffer.lock().dropped
    }

    /// Each node's share of the time, and the critical path.
    pub fn summary(&self) -> Summary {
        let Buffer { events, dropped } = self.snapshot();
        Summary::new(&events, dropped)
    }

    /// Writes it for <https://ui.perfetto.dev> or `chrome://tracing`. This blocks, and buffers by itself.
    ///
    /// The timeline has a slice for each node, an arrow for each edge, a track for each device and
    /// thread, and async slices for runs and waits. Slices on one lane never overlap.
    ///
    /// # Errors
    /// If `writer` fails.
    pub fn write_chrome_json(&self, writer: impl io::Write) -> io::Result<()> {
        let Buffer { events, dropped } = self.snapshot();
        chrome::write(&mut io::BufWriter::new(writer), &events, dropped)
    }

    pub(crate) fn takes(&self, phase: Phase) -> bool {
        phase.level() <= self.0.level
    }

    pub(crate) fn push(&self, event: Event) {
        let mut buffer = self.0.buffer.lock();
        if buffer.events.len() < self.0.capacity {
            buffer.events.push(event);
        } else {
            buffer.dropped += 1;
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn snapshot(&self) -> Buffer {
        self.0.buffer.lock().clone()
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("level", &self.0.level).finish_non_exhaustive()
    }
}
