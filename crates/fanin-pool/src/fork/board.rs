//! Lends a borrowed closure to the pool's workers, for as long as its owner runs it too.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::latch::Latch;
use crate::pool::Shared;

/// Takes shards of one launch until none is left. The argument is the helping worker's index.
type Help<'a> = dyn Fn(usize) + Sync + 'a;

/// The launches that want helpers. A launch leaves nothing here when it returns, so launches cannot
/// pile up behind busy workers.
#[derive(Default)]
pub(crate) struct Board {
    /// Oldest first. Each has at least one seat.
    postings: CachePadded<Mutex<Vec<Posting>>>,
    /// Mirrors `postings`, for spinning workers to read. The sleep protocol's fences order it.
    has_seats: CachePadded<AtomicBool>,
}

struct Posting {
    help: &'static Help<'static>,
    seats: usize,
    latch: Arc<Latch>,
}

/// A worker's place in a launch, which cannot return until this is dropped.
pub(crate) struct Seat {
    /// Not really `'static`: valid until the latch is left.
    help: Option<&'static Help<'static>>,
    latch: Arc<Latch>,
}

impl Seat {
    /// Gives the reference up, so that it is no longer an argument of anything when the seat is dropped.
    pub(crate) fn help(&mut self, worker: usize) {
        if let Some(help) = self.help.take() {
            help(worker);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.latch.leave();
    }
}

impl Board {
    #[inline]
    pub(crate) fn has_seats(&self) -> bool {
        self.has_seats.load(Relaxed)
    }

    #[inline]
    pub(crate) fn take_seat(&self) -> Option<Seat> {
        if !self.has_seats() {
            return None;
        }
        // Whoever holds the lock is changing the list, so it is better to look again later.
        let mut postings = self.postings.try_lock()?;
        let oldest = postings.first_mut()?;
        oldest.latch.enter();
        let seat = Seat { help: Some(oldest.help), latch: oldest.latch.clone() };
        oldest.seats -= 1;
        if oldest.seats == 0 {
            self.remove(&mut postings, 0);
        }
        Some(seat)
    }

    fn remove(&self, postings: &mut Vec<Posting>, index: usize) {
        postings.remove(index);
        self.has_seats.store(!postings.is_empty(), Relaxed);
    }
}

/// Runs `own_part` while up to `seats` workers run `help`, and returns when all have finished.
///
/// The caller waits only for workers that are inside `help`, and runs nothing else meanwhile. So it
/// may hold a lock, or be a worker itself.
pub(super) fn with_helpers(
    shared: &Shared,
    seats: usize,
    help: &Help<'_>,
    own_part: impl FnOnce(),
) {
    let posted = Posted { shared, latch: Arc::new(Latch::new()) };
    // SAFETY: the reference goes only into the posting, and from there, under the board's lock and
    // with the latch entered, into seats, which give it up before they leave the latch. `posted` is
    // dropped before this function returns or unwinds, and it removes the posting under the same
    // lock and then waits for the latch. So no copy outlives the borrow.
    #[expect(unsafe_code)]
    let help = unsafe { std::mem::transmute::<&Help<'_>, &'static Help<'static>>(help) };
    {
        let mut postings = shared.board.postings.lock();
        postings.push(Posting { help, seats, latch: posted.latch.clone() });
        shared.board.has_seats.store(true, Relaxed);
    }
    shared.sleep.offer(seats);
    own_part();
}

struct Posted<'a> {
    shared: &'a Shared,
    latch: Arc<Latch>,
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let board = &self.shared.board;
        let mut postings = board.postings.lock();
        if let Some(index) =
            postings.iter().rposition(|posting| Arc::ptr_eq(&posting.latch, &self.latch))
        {
            board.remove(&mut postings, index);
        }
        drop(postings);
        self.latch.wait(self.shared.spinner());
    }
}
