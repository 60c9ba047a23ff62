//! How a launch waits for its helpers. `tests/model.rs` checks this file with loom.

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::thread::{self, Thread};

/// Counts helpers. Only the thread that made it may wait, once no more helpers can enter.
pub(crate) struct Latch {
    helpers: AtomicUsize,
    owner: Thread,
}

impl Latch {
    pub(crate) fn new() -> Self {
        Self { helpers: AtomicUsize::new(0), owner: thread::current() }
    }

    /// Must happen before `wait` starts, which the caller orders with a lock.
    pub(crate) fn enter(&self) {
        self.helpers.fetch_add(1, Relaxed);
    }

    pub(crate) fn leave(&self) {
        // Release, paired with `wait`: all that the helper did happens before the owner goes on.
        if self.helpers.fetch_sub(1, Release) == 1 {
            self.owner.unpark();
        }
    }

    /// Polls for as long as `spin` says, then parks.
    pub(crate) fn wait(&self, mut spin: impl FnMut() -> bool) {
        while self.helpers.load(Acquire) != 0 {
            if !spin() {
                thread::park();
            }
        }
    }
}
