use super::{Bounds, Footprints, Quota};
use crate::Result;
use crate::base::error;

/// How many runs may be in flight, how many bytes they may hold, and how many more may wait for that.
///
/// Give them to [`ExecutorBuilder::limits`](crate::ExecutorBuilder::limits) for all plans together,
/// or to [`Executor::load_with`](crate::Executor::load_with) for one. A run must fit both. While several
/// plans are loaded, up to half of the executor's places are kept for plans that have next to none, so that
/// those whose runs hang leave room for the others.
///
/// | Unless set | Running | Queued | Bytes |
/// |---|---|---|---|
/// | An executor | 4,096 | 16,384 | A quarter of its [memory budget](crate::ExecutorBuilder::memory) |
/// | A plan | The executor's if that is set, and otherwise 1,024 | The executor's | The executor's |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    running: Option<usize>,
    queued: Option<usize>,
    bytes: Option<u64>,
}

impl Limits {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// At most this many runs at once, at least 1. A run counts until its work has really ended.
    pub fn running(mut self, runs: usize) -> Self {
        self.running = Some(runs);
        self
    }

    /// At most this many runs wait to start. They hold nothing but their inputs.
    pub fn queued(mut self, runs: usize) -> Self {
        self.queued = Some(runs);
        self
    }

    /// No run starts while those that are running hold this many bytes, unless its plan holds none.
    ///
    /// A run counts with its inputs, and with the most that the values inside earlier runs of its plan have held at
    /// one time. Until a plan has had a run with inputs of about that size, the values are taken to hold 4 MiB. For
    /// Rust values, see [`GraphBuilder::weigh`](crate::GraphBuilder::weigh).
    ///
    /// An executor's limit also bounds the inputs in its queue, where large ones take several places.
    pub fn bytes(mut self, bytes: u64) -> Self {
        self.bytes = Some(bytes);
        self
    }

    pub(crate) fn for_executor(self, memory_budget: u64) -> Result<Bounds> {
        self.or(Bounds { running: 4096, queued: 16_384, bytes: (memory_budget / 4).max(1) })
    }

    /// A plan's share of an executor that was given `asked_for`, and so has `executor`.
    pub(crate) fn for_plan(self, asked_for: Self, executor: Bounds) -> Result<Quota> {
        let bounds =
            self.or(Bounds { running: asked_for.running.unwrap_or(1024), ..Bounds::NONE })?;
        let footprints = Footprints::new(bounds, executor, self.running.or(asked_for.running));
        Ok(Quota::new(bounds, Some(footprints)))
    }

    fn or(self, default: Bounds) -> Result<Bounds> {
        if self.running == Some(0) {
            return Err(error!(InvalidOptions, "the limit on running runs must be at least 1"));
        }
        if self.bytes == Some(0) {
            return Err(error!(
                InvalidOptions,
                "the limit on the bytes of runs must be at least 1"
            ));
        }
        Ok(Bounds {
            running: self.running.unwrap_or(default.running),
            queued: self.queued.unwrap_or(default.queued),
            bytes: self.bytes.unwrap_or(default.bytes),
        })
    }
}
