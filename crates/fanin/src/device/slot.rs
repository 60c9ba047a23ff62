use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::Attached;

/// One call's claim on a device, from the moment that the device is chosen.
pub(crate) struct Slot {
    device: Arc<Attached>,
    permit: Option<OwnedSemaphorePermit>,
    /// Counts this call against one copy of its kernel.
    in_copy: Weak<()>,
}

impl Slot {
    pub(crate) fn join(device: &Arc<Attached>) -> Self {
        let load = &device.load;
        load.outstanding.fetch_add(1, Relaxed);
        load.last_used.store(load.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        Self { device: device.clone(), permit: None, in_copy: Weak::new() }
    }

    /// Waits until the device has room.
    pub(crate) async fn admit(&mut self) {
        let Some(queue) = &self.device.queue else { return };
        // This cannot jump the queue: a freed permit goes straight to the first waiter.
        self.permit = match queue.clone().try_acquire_owned() {
            Ok(permit) => Some(permit),
            Err(_) => queue.clone().acquire_owned().await.ok(),
        };
    }

    /// Counts the call, and shares the slot through `cell`, which is reused if it is free.
    pub(crate) fn begin(mut self, copy: &Arc<()>, cell: &mut Option<SlotCell>) -> [SlotShare; 2] {
        self.device.load.calls.fetch_add(1, Relaxed);
        self.in_copy = Arc::downgrade(copy);
        cell.take_if(|cell| Arc::strong_count(cell) > 1);
        let cell = cell.get_or_insert_default();
        *cell.lock() = Shared { slot: Some(self), has_two_holders: true };
        [SlotShare(cell.clone()), SlotShare(cell.clone())]
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Before the permit goes, so that the next call finds this copy free.
        self.in_copy = Weak::new();
        self.device.load.outstanding.fetch_sub(1, Relaxed);
    }
}

pub(crate) type SlotCell = Arc<Mutex<Shared>>;

#[derive(Default)]
pub(crate) struct Shared {
    slot: Option<Slot>,
    has_two_holders: bool,
}

/// Half of a slot. The kernel's future has one and its `Call` the other, as either may go first: a
/// closure can drop its call and work on, and a thread can outlast a dropped future.
pub(crate) struct SlotShare(SlotCell);

impl Drop for SlotShare {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        let is_last = !std::mem::take(&mut shared.has_two_holders);
        let slot = shared.slot.take_if(|_| is_last);
        drop(shared);
        drop(slot);
    }
}
