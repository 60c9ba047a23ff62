use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use rten::ThreadPool;

use super::arena::Arena;
use super::error::cancelled;
use crate::decoder::Batch;
use crate::decoder::operators::Operators;

/// Long enough that handing work to the threads again costs well under 1%.
const TIME_SLICE: Duration = Duration::from_millis(20);

/// What every operator is given: where to allocate and compute, and whether to go on.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) arena: &'a Arena,
    /// The device's threads. Every operator but those that run a subgraph is called on one of them.
    pub(super) threads: &'a Arc<ThreadPool>,
    pub(super) is_cancelled: &'a (dyn Fn() -> bool + Sync),
    /// How often the call has run a random operator with a seed, so that a loop gets new numbers in each pass.
    pub(super) seeded_draws: &'a AtomicU64,
    /// In a call, the model's decoder operators and the sequences that they work on.
    pub(super) decoder: Option<(&'a Operators, Option<&'a Batch>)>,
}

impl Context<'_> {
    /// Fails once nobody wants the result. Long loops call it now and then.
    pub(super) fn check_cancelled(&self) -> anyhow::Result<()> {
        if (self.is_cancelled)() { Err(cancelled()) } else { Ok(()) }
    }

    /// Runs `work` on the device's threads. It should return soon after its slice is over.
    ///
    /// A thread that waits for its part of one call takes up another call's work meanwhile, and cannot return to
    /// the first until that ends. Short slices keep a long call from holding up a short one in this way.
    pub(super) fn time_slice<T: Send>(&self, work: impl FnOnce(TimeSlice) -> T + Send) -> T {
        self.threads.run(|| work(TimeSlice { end: Instant::now() + TIME_SLICE }))
    }
}

#[derive(Clone, Copy)]
pub(super) struct TimeSlice {
    end: Instant,
}

impl TimeSlice {
    pub(super) fn is_over(self) -> bool {
        Instant::now() >= self.end
    }
}
