//! What a state keeps for each node.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, oneshot};

use super::node::Wake;
use super::turn::Turn;
use crate::device::SlotCell;
use crate::input_list::InputList;

#[derive(Default)]
pub(crate) struct Mailbox {
    pub(super) inbox: Mutex<Inbox>,
    /// Kept from run to run, to spare an allocation.
    pub(super) slot_cell: Mutex<Option<SlotCell>>,
    // These publish no memory, so they need no ordering.
    pub(super) queued: AtomicU32,
    /// Under layers a node has several calls at once. `has_call` spares other nodes the counting.
    pub(crate) layered_calls: AtomicU32,
    pub(super) awaits_kernel: AtomicBool,
    has_call: AtomicBool,
}

/// Where a node's parents leave its inputs.
#[derive(Default)]
pub(super) struct Inbox {
    /// Counts up from zero and resets when the node is ready, so success needs no clean-up.
    pub(super) arrived: usize,
    pub(super) inputs: InputList,
    /// `None` until the node's task is first needed.
    pub(super) sender: Option<oneshot::Sender<Wake>>,
    /// Boxed again, to keep every mailbox small.
    pub(super) turn: Option<Box<Turn>>,
    /// The turn once it has come, for the call's slot to share.
    pub(super) taken_turn: Weak<OwnedMutexGuard<()>>,
}

/// Lowers a flag however a wait ends, a panic included.
pub(super) struct Raised<'a>(&'a AtomicBool);

impl<'a> Raised<'a> {
    pub(super) fn new(flag: &'a AtomicBool) -> Self {
        flag.store(true, Relaxed);
        Self(flag)
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

/// As `Raised`, for a count.
pub(super) struct Counted<'a>(&'a AtomicU32);

impl<'a> Counted<'a> {
    pub(super) fn new(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Queued,
    Calling,
}

impl Mailbox {
    pub(super) fn taken_turn(&self) -> Option<Arc<OwnedMutexGuard<()>>> {
        self.inbox.lock().taken_turn.upgrade()
    }

    #[inline]
    pub(crate) fn call_made(&self) {
        self.has_call.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn call_dropped(&self) {
        self.has_call.store(false, Relaxed);
    }

    /// May still say so a moment after the call is dropped on another thread.
    #[inline]
    pub(super) fn has_call(&self) -> bool {
        self.has_call.load(Relaxed)
    }

    pub(super) fn has_layered_calls(&self) -> bool {
        self.layered_calls.load(Relaxed) > 0
    }

    pub(super) fn activity(&self) -> Activity {
        if self.queued.load(Relaxed) > 0 {
            Activity::Queued
        } else if self.has_call() || self.has_layered_calls() || self.awaits_kernel.load(Relaxed) {
            Activity::Calling
        } else {
            Activity::Idle
        }
    }

    /// Drops what a failed run left here, and keeps the task.
    pub(super) fn clear(&mut self) {
        let sender = self.inbox.get_mut().sender.take();
        *self = Self::default();
        self.inbox.get_mut().sender = sender;
    }
}
