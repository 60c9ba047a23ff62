//! When workers sleep, and who wakes them. `tests/model.rs` checks this file with loom.
//!
//! A worker is *busy* with a job, *searching* for one, or *asleep*. One word counts the last two.
//!
//! 1. Whoever offers work publishes it, fences, and reads the counts. If too few workers are
//!    searching, it moves sleepers to searching and leaves a token for each.
//! 2. A worker that goes to sleep changes the counts, fences, and looks for work once more.
//! 3. So does the last searcher when it becomes busy. If it sees more work, it offers that.
//!
//! No work is stranded while a worker sleeps. The fences are sequentially consistent, so of an offer
//! and a worker that stops searching, one sees the other. Either the offer sees that nobody searches
//! and wakes a sleeper, or the last searcher sees the work, and by 2 stays awake or by 3 passes the
//! offer on. A busy worker searches before it sleeps.
//!
//! 4. The sleeping count changes only under the lock, and a token is left for every worker taken off
//!    it. So the waiters always number `sleeping + tokens`, and no count goes negative.
//! 5. After `close`, only busy workers can add work. So when the last worker is about to sleep and
//!    sees none, there never will be any, and it releases them all.

use std::sync::PoisonError;

use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU64, fence};
use crate::sync::{Condvar, Mutex, MutexGuard};

const ONE_SEARCHING: u64 = 1;
const ONE_SLEEPING: u64 = 1 << 32;
const FALL_ASLEEP: u64 = ONE_SLEEPING - ONE_SEARCHING;

pub(crate) struct Sleep {
    /// Always `Relaxed`: the fences and the lock do the ordering.
    counts: AtomicU64,
    bed: Mutex<Bed>,
    alarm: Condvar,
    workers: usize,
}

#[derive(Default)]
struct Bed {
    tokens: usize,
    closed: bool,
    released: bool,
}

fn searching(counts: u64) -> usize {
    (counts % ONE_SLEEPING) as usize
}

fn sleeping(counts: u64) -> usize {
    (counts / ONE_SLEEPING) as usize
}

/// How many sleepers to wake so that `wanted` workers search.
fn shortfall(counts: u64, wanted: usize) -> usize {
    wanted.saturating_sub(searching(counts)).min(sleeping(counts))
}

impl Sleep {
    /// Workers start out busy.
    pub(crate) fn new(workers: usize) -> Self {
        Self { counts: AtomicU64::new(0), bed: Mutex::default(), alarm: Condvar::new(), workers }
    }

    /// Called after publishing work for `wanted` workers (rule 1).
    #[inline]
    pub(crate) fn offer(&self, wanted: usize) {
        fence(SeqCst);
        if shortfall(self.counts.load(Relaxed), wanted) > 0 {
            self.wake(self.bed(), wanted);
        }
    }

    #[cold]
    fn wake(&self, mut bed: MutexGuard<'_, Bed>, wanted: usize) {
        let woken = shortfall(self.counts.load(Relaxed), wanted);
        self.counts.fetch_sub(woken as u64 * FALL_ASLEEP, Relaxed);
        bed.tokens += woken;
        drop(bed);
        (0..woken).for_each(|_| self.alarm.notify_one());
    }

    /// From busy to searching.
    pub(crate) fn start_searching(&self) {
        self.counts.fetch_add(ONE_SEARCHING, Relaxed);
    }

    /// From searching to busy (rule 3).
    pub(crate) fn found_work(&self, has_work: impl FnOnce() -> bool) {
        let before = self.counts.fetch_sub(ONE_SEARCHING, Relaxed);
        fence(SeqCst);
        if searching(before) == 1 && sleeping(before) > 0 && has_work() {
            self.offer(1);
        }
    }

    /// From searching to asleep and back (rule 2). `false` means that the worker must exit.
    pub(crate) fn sleep(&self, has_work: impl FnOnce() -> bool) -> bool {
        let mut bed = self.bed();
        let before = self.counts.fetch_add(FALL_ASLEEP, Relaxed);
        fence(SeqCst);
        if has_work() && !bed.released {
            self.counts.fetch_sub(FALL_ASLEEP, Relaxed);
            return true;
        }
        if bed.closed && sleeping(before) + 1 == self.workers {
            self.release_all(&mut bed);
        }
        while bed.tokens == 0 && !bed.released {
            bed = self.alarm.wait(bed).unwrap_or_else(PoisonError::into_inner);
        }
        bed.tokens = bed.tokens.saturating_sub(1);
        !bed.released
    }

    /// Called once nobody outside can add work. One worker must be awake to notice (rule 5).
    pub(crate) fn close(&self) {
        let mut bed = self.bed();
        bed.closed = true;
        self.wake(bed, 1);
    }

    /// Ends a pool whose workers did not all start, so that rule 5 could never apply.
    pub(crate) fn abandon(&self) {
        self.release_all(&mut self.bed());
    }

    pub(crate) fn sleepers(&self) -> usize {
        sleeping(self.counts.load(Relaxed))
    }

    fn release_all(&self, bed: &mut Bed) {
        bed.released = true;
        self.alarm.notify_all();
    }

    fn bed(&self) -> MutexGuard<'_, Bed> {
        self.bed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
