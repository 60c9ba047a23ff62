use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::bookings::Booking;
use super::{Attached, Desk, Foresight, Size};
use crate::admission::Pass;
use crate::engine::Span;
use crate::{IfBusy, Priority};

/// One call's claim on a device, from the moment that the device is chosen.
pub(crate) struct Slot {
    desk: Arc<Desk>,
    pass: Option<Pass>,
    /// Counts this call against one copy of its kernel.
    in_copy: Weak<()>,
    booking: Option<u64>,
    /// When its wait should end.
    due: Option<Instant>,
    /// Read when the slot is dropped, which is when the work has really ended.
    stopwatch: Option<(Size, Instant)>,
    has_succeeded: bool,
    /// Keeps the next call of a node that goes in order out until this one has really ended.
    pub(crate) turn: Option<Arc<OwnedMutexGuard<()>>>,
    pub(crate) span: Span,
}

impl Slot {
    pub(crate) fn join(desk: &Arc<Desk>) -> Self {
        let load = &desk.device.load;
        load.outstanding.fetch_add(1, Relaxed);
        load.last_used.store(load.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        let (desk, in_copy) = (desk.clone(), Weak::new());
        Self {
            desk,
            pass: None,
            in_copy,
            booking: None,
            due: None,
            stopwatch: None,
            has_succeeded: false,
            turn: None,
            span: Span::default(),
        }
    }

    pub(crate) fn desk(&self) -> &Desk {
        &self.desk
    }

    pub(crate) fn is_at(&self, desk: &Arc<Desk>) -> bool {
        Arc::ptr_eq(&self.desk, desk)
    }

    /// Lets later calls know that this one is ahead of them.
    pub(crate) fn book(
        &mut self,
        size: usize,
        priority: Priority,
        may_share: bool,
        due: Option<Instant>,
    ) {
        self.due = due;
        let (lane, cost) = (self.desk.lane_id(), self.desk.typical(size, may_share));
        let booking = Booking::Waiting { lane, priority, cost };
        self.desk.device.bookings.lock().put(&mut self.booking, booking);
    }

    /// Waits until the device has room, and returns whether there was none at first. `None` if the
    /// device is lost.
    pub(crate) async fn admit(&mut self, priority: Priority) -> Option<bool> {
        let Desk { device, lane, .. } = &*self.desk;
        let mut has_waited = false;
        if let Some(queue) = device.queue.as_ref().filter(|_| self.pass.is_none()) {
            self.pass = queue.try_enter(lane);
            if self.pass.is_none() {
                let ticket = queue.join(lane, priority, IfBusy::Wait, None);
                let ticket = ticket.expect("a device's queue is never closed, and has no bound");
                self.pass = Some(Pass::Ticket(ticket.clone()));
                device.unless_lost(ticket.decided()).await.ok()?;
                has_waited = true;
            }
        }
        if let Some(due) = self.due.take() {
            self.desk.record_wait(due, Instant::now());
        }
        self.desk.is_healthy().then_some(has_waited)
    }

    pub(crate) fn start_timing(&mut self, size: Size) {
        let now = Instant::now();
        self.desk.note_start(now);
        self.stopwatch = Some((size, now));
        if self.desk.foresight == Foresight::Refuses {
            let until = now + self.desk.typical(size.call, false);
            self.desk.device.bookings.lock().put(&mut self.booking, Booking::Running { until });
        }
    }

    /// Counts the call, and shares the slot through `cell`, which is reused if it is free.
    pub(crate) fn begin(mut self, copy: &Arc<()>, cell: &mut Option<SlotCell>) -> [SlotShare; 2] {
        self.desk.device.load.calls.fetch_add(1, Relaxed);
        self.in_copy = Arc::downgrade(copy);
        cell.take_if(|cell| Arc::strong_count(cell) > 1);
        let cell = cell.get_or_insert_default();
        *cell.lock() = Shared { slot: Some(self), has_two_holders: true };
        [SlotShare(cell.clone()), SlotShare(cell.clone())]
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Desk { device, lane, .. } = &*self.desk;
        drop(std::mem::take(&mut self.span));
        if let Some((size, started)) = self.stopwatch {
            self.desk.record(size, started, self.has_succeeded);
        }
        // A wait that was given up shows something only if it was overdue.
        if let Some(due) = self.due.filter(|&due| due < Instant::now()) {
            self.desk.record_wait(due, Instant::now());
        }
        if let Some(booking) = self.booking {
            device.bookings.lock().cancel(booking);
        }
        self.in_copy = Weak::new();
        device.load.outstanding.fetch_sub(1, Relaxed);
        // Last, so that the next call finds this copy free and this cost known.
        if let Some((queue, pass)) = device.queue.as_ref().zip(self.pass.take()) {
            queue.leave(lane, pass);
        }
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

impl SlotShare {
    pub(crate) fn note_success(&self) {
        self.0.lock().slot.iter_mut().for_each(|slot| slot.has_succeeded = true);
    }

    /// The device, if others have to wait for this slot.
    pub(crate) fn limited_device(&self) -> Option<Arc<Attached>> {
        let shared = self.0.lock();
        Some(&shared.slot.as_ref()?.desk.device).filter(|device| device.queue.is_some()).cloned()
    }
}

impl Drop for SlotShare {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        let is_last = !std::mem::take(&mut shared.has_two_holders);
        let slot = shared.slot.take_if(|_| is_last);
        drop(shared);
        drop(slot);
    }
}
