use super::{Bounds, Footprints, Quota};
use crate::Result;
use crate::base::error;

/// Limits on how many runs execute at once, how many bytes they hold, and how many more wait in the
/// queue.
///
/// Give them to [`ExecutorBuilder::limits`](crate::ExecutorBuilder::limits) for all plans together,
/// or to [`Executor::load_with`](crate::Executor::load_with) for one plan. A run must fit both.
///
/// When several plans are loaded, part of the executor's `running` limit is reserved, so that a
/// plan whose runs hang cannot starve the others. Each plan is guaranteed an eighth of an even
/// share, and at least one run, as long as the reserve takes no more than half of the limit.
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

    /// Makes new runs wait while the running ones are estimated to hold this many bytes.
    ///
    /// The last run to start may exceed the limit, and a plan that holds no bytes can always start
    /// one run.
    ///
    /// A run's estimate is the size of its inputs, plus the most that the intermediate values of
    /// the plan's earlier runs held at one time, including those of nested runs.
    ///
    /// - A plan keeps one estimate for each range of input sizes. The estimate rises as soon as a
    ///   run holds more, and falls slowly.
    /// - Until a run with inputs of about that size has succeeded, the intermediate values are
    ///   assumed to hold 4 MiB, or as much as those of runs with smaller inputs if that is more.
    ///   The 4 MiB are lowered if they would keep the plan below a [`running`](Self::running) limit
    ///   that you have set.
    /// - Values under 4 KiB are normally not counted, and neither are runs that are negligible
    ///   beside the limit. For the sizes of Rust values, see
    ///   [`GraphBuilder::weigh`](crate::GraphBuilder::weigh).
    /// - A [sequence](crate::Sequence) counts the values that its steps hold, and nothing while it
    ///   is idle.
    ///
    /// An executor's limit also bounds the inputs in its queue. A queued run counts as one run for
    /// each `bytes / queued` bytes of its inputs, up to half of the queue. A tensor that is also
    /// held elsewhere is not counted there, since rejecting the run would not free it.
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
