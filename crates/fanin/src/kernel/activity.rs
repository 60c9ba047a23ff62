//! What one node of one run is doing, for reports and for noticing work that outlasts its reply.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// None of it publishes memory, so it may lag a moment behind another thread.
#[derive(Default)]
pub(crate) struct NodeActivity {
    /// Calls that wait for a device's slot.
    queued: AtomicU32,
    /// Under layers a node has several calls at once. `has_call` spares other nodes the counting.
    pub(super) layered_calls: AtomicU32,
    pub(super) has_call: AtomicBool,
    /// The node's task waits for its kernel, which may have dropped its call already.
    is_pending: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Queued,
    Calling,
}

impl NodeActivity {
    pub(crate) fn current(&self) -> Activity {
        if self.queued.load(Relaxed) > 0 {
            Activity::Queued
        } else if self.has_call() || self.has_layered_calls() || self.is_pending.load(Relaxed) {
            Activity::Calling
        } else {
            Activity::Idle
        }
    }

    /// Whether the call of a node without layers still exists.
    #[inline]
    pub(crate) fn has_call(&self) -> bool {
        self.has_call.load(Relaxed)
    }

    /// Whether its call exists though its task does not wait for that.
    pub(crate) fn has_call_after_reply(&self) -> bool {
        self.has_call() && !self.is_pending.load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_layered_calls(&self) -> bool {
        self.layered_calls.load(Relaxed) > 0
    }

    #[inline]
    pub(crate) fn set_pending(&self, is_pending: bool) {
        self.is_pending.store(is_pending, Relaxed);
    }

    /// Counts one call as queued until the result is dropped.
    pub(crate) fn queue(&self) -> impl Drop {
        struct Queued<'a>(&'a AtomicU32);
        impl Drop for Queued<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.queued.fetch_add(1, Relaxed);
        Queued(&self.queued)
    }
}
