use super::Bounds;
use crate::Result;
use crate::base::error;

/// How many runs may be in flight, and how many more may wait for that.
///
/// Give them to [`ExecutorBuilder::limits`](crate::ExecutorBuilder::limits) for all plans together,
/// or to [`Executor::load_with`](crate::Executor::load_with) for one. A run must fit both. While several
/// plans are loaded, up to half of the executor's places are kept for plans that have next to none, so that
/// those whose runs hang leave room for the others.
///
/// | Unless set | Running | Queued |
/// |---|---|---|
/// | An executor | 4,096 | 16,384 |
/// | A plan | The executor's if that is set, and otherwise 1,024 | The executor's |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    running: Option<usize>,
    queued: Option<usize>,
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

    pub(crate) fn for_executor(self) -> Result<Bounds> {
        self.or(Bounds { running: 4096, queued: 16_384 })
    }

    pub(crate) fn for_plan(self, executor: Self) -> Result<Bounds> {
        self.or(Bounds { running: executor.running.unwrap_or(1024), queued: usize::MAX })
    }

    fn or(self, default: Bounds) -> Result<Bounds> {
        if self.running == Some(0) {
            return Err(error!(InvalidOptions, "the limit on running runs must be at least 1"));
        }
        Ok(Bounds {
            running: self.running.unwrap_or(default.running),
            queued: self.queued.unwrap_or(default.queued),
        })
    }
}
