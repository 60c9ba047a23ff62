//! The counters behind a budget, and the queue of those who wait for it.
//!
//! 1. `lasting` is a part of `used`: it rises after `used` does, and falls before. So nobody is
//!    refused for bytes that are not there.
//! 2. One waiter at a time is at the front of the queue, and `epoch` is odd while one is. A claim
//!    that was opened in that epoch may not grow, so the waiter has only older claims to outlast.
//! 3. The front waiter writes `epoch` and then reads the counters. Everyone else writes the counters
//!    and then reads `epoch`. All of that is `SeqCst`, so one side sees the other and no wake-up is lost.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

pub(super) struct Ledger {
    pub(super) limit: u64,
    used: AtomicU64,
    /// Bytes that do not come back when a call ends, so that it is no use to wait for them.
    lasting: AtomicU64,
    /// The part of `lasting` that loaded programs hold. It only words errors.
    pub(super) programs: AtomicU64,
    epoch: Epoch,
    /// Held by the waiter at the front. Tokio's mutex is fair, and needs no runtime.
    front: Mutex<()>,
    changed: Notify,
}

#[derive(Default)]
struct Epoch(AtomicU64);

/// Ends the epoch of a waiter, whether it was served or gave up.
struct AtFront<'a>(&'a Epoch);

impl Epoch {
    fn begin_waiting(&self) -> AtFront<'_> {
        self.0.fetch_add(1, SeqCst);
        AtFront(self)
    }
}

impl Drop for AtFront<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}

impl Ledger {
    pub(super) fn new(limit: u64) -> Self {
        let (used, lasting, programs, epoch, front, changed) = Default::default();
        Self { limit, used, lasting, programs, epoch, front, changed }
    }

    pub(super) fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    pub(super) fn lasting(&self) -> u64 {
        self.lasting.load(SeqCst)
    }

    /// The most that one call can get, however long it waits.
    pub(super) fn for_calls(&self) -> u64 {
        self.limit.saturating_sub(self.lasting())
    }

    /// What loaded programs leave for calls and buffers.
    pub(super) fn for_requests(&self) -> u64 {
        self.limit.saturating_sub(self.programs.load(SeqCst))
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch.0.load(SeqCst)
    }

    /// Takes `bytes` for a claim that was `opened` in that epoch, unless a waiter is ahead of it.
    pub(super) fn try_take(&self, bytes: u64, opened: u64) -> bool {
        let is_behind_a_waiter = opened % 2 == 1 && opened == self.epoch();
        bytes == 0 || (!is_behind_a_waiter && self.add(bytes, self.limit))
    }

    /// Waits for its turn and then for `bytes`. `false` once they can never be free.
    pub(super) async fn take(&self, bytes: u64) -> bool {
        let _turn = self.front.lock().await;
        let _waiting = self.epoch.begin_waiting();
        while bytes <= self.for_calls() {
            if self.add(bytes, self.limit) {
                return true;
            }
            self.changed.notified().await;
        }
        false
    }

    /// Takes `bytes` that outlast calls. What running calls have may push the sum `overdraft` past the limit.
    pub(super) fn try_take_lasting(&self, bytes: u64, overdraft: u64) -> bool {
        let ceiling = self.limit.saturating_add(overdraft);
        let fits = bytes == 0 || (bytes <= self.for_calls() && self.add(bytes, ceiling));
        if fits {
            self.make_lasting(bytes);
        }
        fits
    }

    /// For `bytes` that are in use already.
    pub(super) fn make_lasting(&self, bytes: u64) {
        self.lasting.fetch_add(bytes, SeqCst);
        // What the waiter wants may have become impossible.
        self.wake_front();
    }

    pub(super) fn give_back(&self, bytes: u64) {
        self.used.fetch_sub(bytes, SeqCst);
        self.wake_front();
    }

    pub(super) fn give_back_lasting(&self, bytes: u64) {
        self.lasting.fetch_sub(bytes, SeqCst);
        self.give_back(bytes);
    }

    fn add(&self, bytes: u64, ceiling: u64) -> bool {
        let fits = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= ceiling);
        self.used.fetch_update(SeqCst, SeqCst, fits).is_ok()
    }

    fn wake_front(&self) {
        if self.epoch() % 2 == 1 {
            self.changed.notify_one();
        }
    }
}
