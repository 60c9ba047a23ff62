//! Fork-join: one loop on many threads.

mod board;
mod grain;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

pub(crate) use board::{Board, Seat};
use grain::Cursor;
pub use grain::Grain;
use parking_lot::Mutex;
use tracing::Span;

use crate::denormals::Mode;
use crate::job::contain;
use crate::{CarriedSpan, Job, Pool};

/// One piece of a loop. A loop's shards are never empty, and cover it exactly once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    range: Range<usize>,
    lane: usize,
}

impl Shard {
    /// The items to do.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// A number from 0 to [`Pool::threads`], inclusive, that no other shard of this loop has at the
    /// same time, to index scratch space with. It is the worker's index, or the highest number for a
    /// caller from outside the pool.
    #[inline]
    pub fn lane(&self) -> usize {
        self.lane
    }
}

/// What the body of a loop returns: `()`, or `Result<(), E>` if it can fail.
pub trait Outcome: sealed::Outcome + Send {}

impl<T: sealed::Outcome + Send> Outcome for T {}

mod sealed {
    pub trait Outcome {
        fn success() -> Self;
        fn is_failure(&self) -> bool;
    }

    impl Outcome for () {
        fn success() {}

        fn is_failure(&self) -> bool {
            false
        }
    }

    impl<E> Outcome for Result<(), E> {
        fn success() -> Self {
            Ok(())
        }

        fn is_failure(&self) -> bool {
            self.is_err()
        }
    }
}

impl Pool {
    /// Calls `body` on shards of `0..len`, on up to [`Pool::threads`] threads, and blocks until all
    /// are done. From async code use [`Pool::parallel_for_async`].
    ///
    /// The caller is one of those threads. It runs only this loop's shards, and all of them if the
    /// pool is busy or shut down, so loops may nest and may be started under a lock. For the same
    /// reason shards must not wait for each other.
    ///
    /// # Errors
    /// Every shard runs, even after a failure, and the failure nearest the start is returned. So a
    /// body that stops at its first bad item gives the same error on any number of threads.
    ///
    /// # Panics
    /// If that failure is a panic, it is resumed here.
    pub fn parallel_for<R: Outcome>(
        &self,
        len: usize,
        grain: Grain,
        body: impl Fn(Shard) -> R + Sync,
    ) -> R {
        let cursor = Cursor::new(len, grain, self.threads());
        self.fork(&cursor, |speed| Some((cursor.claim(speed)?, ())), |shard, ()| body(shard))
    }

    /// Calls `task` once with each of `0..tasks`. Otherwise as [`Pool::parallel_for`].
    ///
    /// ```
    /// # let pool = fanin_pool::Pool::builder().build()?;
    /// let words = ["1", "two", "3", "four"];
    /// let parsed = pool.launch(words.len(), |task| words[task].parse::<u8>().map(drop).or(Err(task)));
    /// assert_eq!(parsed, Err(1));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Pool::parallel_for`].
    ///
    /// # Panics
    /// As [`Pool::parallel_for`].
    pub fn launch<R: Outcome>(&self, tasks: usize, task: impl Fn(usize) -> R + Sync) -> R {
        self.parallel_for(tasks, Grain::blocks(1), |shard| task(shard.range.start))
    }

    /// As [`Pool::parallel_for`] over the rows of `data`, giving each shard its rows to write to. A
    /// row is `width` elements, or one if that is zero; the last may be shorter.
    ///
    /// # Errors
    /// As [`Pool::parallel_for`].
    ///
    /// # Panics
    /// As [`Pool::parallel_for`].
    pub fn parallel_chunks<T: Send, R: Outcome>(
        &self,
        data: &mut [T],
        width: usize,
        grain: Grain,
        body: impl Fn(Shard, &mut [T]) -> R + Sync,
    ) -> R {
        fn take_rows<'a, T>(from: &mut &'a mut [T], rows: usize, width: usize) -> &'a mut [T] {
            let len = rows.saturating_mul(width).min(from.len());
            from.split_off_mut(..len).unwrap_or_default()
        }
        let width = width.max(1);
        let cursor = Cursor::new(data.len().div_ceil(width), grain, self.threads());
        let unclaimed = Mutex::new(data);
        let claim = |speed| {
            // Locked first, so that the slice is cut in the order of the claims.
            let mut unclaimed = unclaimed.lock();
            let rows = cursor.claim(speed)?;
            Some((rows.clone(), take_rows(&mut unclaimed, rows.len(), width)))
        };
        self.fork(&cursor, claim, |shard, claimed| {
            let chunk = take_rows(claimed, shard.range.len(), width);
            body(shard, chunk)
        })
    }

    /// [`Pool::parallel_for`] as a job: the caller runs no shard, and only awaits.
    ///
    /// # Errors
    /// The job fails if a shard panics, or as [`Pool::spawn`]. A shard's own error is the job's result.
    ///
    /// # Cancel safety
    /// As [`Job`]: a loop that has started runs to its end.
    pub fn parallel_for_async<R: Outcome + 'static>(
        &self,
        len: usize,
        grain: Grain,
        body: impl Fn(Shard) -> R + Send + Sync + 'static,
    ) -> Job<R> {
        let pool = self.clone();
        self.spawn(move || pool.parallel_for(len, grain, body))
    }

    /// [`Pool::launch`] as a job, with the errors and cancel safety of [`Pool::parallel_for_async`].
    pub fn launch_async<R: Outcome + 'static>(
        &self,
        tasks: usize,
        task: impl Fn(usize) -> R + Send + Sync + 'static,
    ) -> Job<R> {
        let pool = self.clone();
        self.spawn(move || pool.launch(tasks, task))
    }

    /// `claim` gives the next range for a thread of some speed, with whatever goes with that range.
    fn fork<Claimed, R: Outcome>(
        &self,
        cursor: &Cursor,
        claim: impl Fn(u32) -> Option<(Range<usize>, Claimed)> + Sync,
        body: impl Fn(Shard, &mut Claimed) -> R + Sync,
    ) -> R {
        let shared = self.shared();
        let first_failure: Mutex<Option<(usize, thread::Result<R>)>> = Mutex::new(None);
        let take_part = |lane: usize| {
            let speed = shared.placer.speed(lane);
            while let Some((range, mut claimed)) = claim(speed) {
                for range in cursor.shards(range) {
                    let start = range.start;
                    let outcome = catch_unwind(AssertUnwindSafe(|| {
                        body(Shard { range, lane }, &mut claimed)
                    }));
                    if outcome.as_ref().is_ok_and(|outcome| !outcome.is_failure()) {
                        continue;
                    }
                    let mut first = first_failure.lock();
                    let later = match &*first {
                        Some((earlier, _)) if *earlier < start => Some((start, outcome)),
                        _ => first.replace((start, outcome)),
                    };
                    drop(first);
                    // A panic in its destructor must not cost the rest of the claim.
                    contain(|| drop(later));
                }
            }
        };

        let worker = self.current_worker();
        let own_part = || {
            let _mode = (shared.flushes_denormals && worker.is_none()).then(|| Mode::set(true));
            take_part(worker.unwrap_or(self.threads()));
        };
        if cursor.threads == 1 {
            own_part();
        } else {
            let span = CarriedSpan::capture(Span::none);
            let help = |worker| CarriedSpan::within(span.as_ref(), || take_part(worker));
            board::with_helpers(shared, cursor.threads - 1, &help, own_part);
        }
        first_failure.into_inner().map_or_else(R::success, |(_, failure)| {
            failure.unwrap_or_else(|panic| resume_unwind(panic))
        })
    }
}
