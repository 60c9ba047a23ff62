//! What a state keeps for each node.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::node::Wake;
use crate::input_list::InputList;

#[derive(Default)]
pub(crate) struct Mailbox {
    pub(super) inbox: Mutex<Inbox>,
    slot: Mutex<SharedSlot>,
    // These publish no memory, so they need no ordering.
    pub(super) is_queued: AtomicBool,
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
}

/// A device slot that is busy until both the kernel's future and its `Call` are gone. Either may go
/// first: a closure can drop its call and work on, and a thread can outlast a dropped future.
#[derive(Default)]
struct SharedSlot {
    permit: Option<OwnedSemaphorePermit>,
    holders: u8,
}

/// The node task's half of a shared slot.
pub(super) struct SlotShare<'a>(&'a Mailbox);

impl Drop for SlotShare<'_> {
    fn drop(&mut self) {
        self.0.release_slot();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Queued,
    Calling,
}

impl Mailbox {
    /// The other half must go to a `Call`.
    pub(super) fn share_slot(&self, permit: OwnedSemaphorePermit) -> SlotShare<'_> {
        *self.slot.lock() = SharedSlot { permit: Some(permit), holders: 2 };
        SlotShare(self)
    }

    fn release_slot(&self) {
        let mut slot = self.slot.lock();
        slot.holders -= 1;
        if slot.holders == 0 {
            slot.permit = None;
        }
    }

    #[inline]
    pub(crate) fn call_made(&self) {
        self.has_call.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn call_dropped(&self, holds_slot: bool) {
        self.has_call.store(false, Relaxed);
        if holds_slot {
            self.release_slot();
        }
    }

    /// May still say so a moment after the call is dropped on another thread.
    #[inline]
    pub(super) fn has_call(&self) -> bool {
        self.has_call.load(Relaxed)
    }

    pub(super) fn activity(&self) -> Activity {
        if self.has_call() || self.awaits_kernel.load(Relaxed) {
            Activity::Calling
        } else if self.is_queued.load(Relaxed) {
            Activity::Queued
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
