//! One call's claim on a device, from the moment that the device is chosen until the work has really ended.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::binding::CallSizes;
use super::bookings::{Booking, Bookings};
use super::queue::DeviceQueue;
use super::{AttachedDevice, DeviceBinding};
use crate::base::Clock;
use crate::kernel::{SharedSlot, SlotShare, TurnGuard};
use crate::limit::{Applicant, Permit, Quota, Resource};
use crate::trace::Span;
use crate::{Call, Priority, Result};

pub(crate) struct Slot {
    pub(crate) binding: Arc<DeviceBinding>,
    permit: Option<Permit>,
    /// Its place among its node's partial batches.
    partial_permit: Option<(Permit, Priority)>,
    /// Whether it has waited for that.
    has_waited: bool,
    booking: Option<Booking>,
    /// When its wait should end.
    due: Option<Instant>,
    clock: Clock,
    work: Option<Work>,
}

/// What a slot has once its call is in the kernel.
struct Work {
    /// If the call is timed.
    started: Option<(CallSizes, Instant)>,
    has_succeeded: bool,
    _span: Span,
    /// Counts the call against one copy of its kernel.
    _copy: Weak<()>,
    /// Keeps the next call of a node that goes in order out.
    _turn: Option<TurnGuard>,
}

impl Slot {
    /// Fails if `call` is refused early. `may_share` says that it may come to be one of a batch.
    pub(super) fn new(binding: &Arc<DeviceBinding>, call: &Call, may_share: bool) -> Result<Self> {
        let due = binding.check_call(call)?;
        let load = &binding.device.load;
        load.outstanding.fetch_add(1, Relaxed);
        load.last_used.store(load.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        let clock = Clock::of(&call.params().runtime);
        let (permit, partial_permit, has_waited, booking, work) = Default::default();
        let mut slot = Self {
            binding: binding.clone(),
            permit,
            partial_permit,
            has_waited,
            booking,
            due,
            clock,
            work,
        };
        if binding.refuses() && binding.device.queue.is_some() {
            let cost = binding.book(call, may_share);
            let line = binding.line(call.params(), call.priority_in_queue());
            slot.book(|bookings| Some(bookings.add_waiting(line, cost)));
        }
        Ok(slot)
    }

    /// Replaces its booking, by which later calls know that it is ahead of them.
    fn book(&mut self, next: impl FnOnce(&mut Bookings) -> Option<Booking>) {
        let Some(queue) = &self.binding.device.queue else { return };
        let mut bookings = queue.bookings.lock();
        if let Some(booking) = self.booking.take() {
            bookings.remove(booking);
        }
        self.booking = next(&mut bookings);
    }

    /// Waits until its node may have one more batch in the device that is not full. `false` as for [`Slot::admit`].
    pub(super) async fn admit_partial(&mut self, call: &Call) -> bool {
        let Some((queue, quota)) = self.binding.partial_batches(call.priority()) else {
            return true;
        };
        let applicant = applicant(quota, call);
        let mut permit = queue.try_acquire(&applicant);
        if permit.is_none() {
            (permit, self.has_waited) =
                (wait(&self.binding.device, queue, &applicant, call).await, true);
        }
        self.partial_permit = permit.map(|permit| (permit, call.priority()));
        self.partial_permit.is_some()
    }

    /// Waits until the device has room. `false` if it is lost first: it has never seen the call, which is then safe to
    /// send elsewhere. Fails if the wait has left the call too little time.
    pub(super) async fn admit(&mut self, call: &Call) -> Result<bool> {
        let DeviceBinding { device, quota, .. } = &*self.binding;
        let mut has_waited = std::mem::take(&mut self.has_waited);
        if let Some(queue) = device.queue.as_ref().filter(|_| self.permit.is_none()) {
            let applicant = applicant(quota, call);
            self.permit = queue.try_acquire(&applicant);
            if self.permit.is_none() {
                let Some(permit) = wait(device, queue, &applicant, call).await else {
                    return Ok(false);
                };
                (self.permit, has_waited) = (Some(permit), true);
            }
        }
        if let Some(due) = self.due.take() {
            self.binding.record_wait(due, self.clock.now());
        }
        match has_waited.then(|| self.binding.time_budget(call)).flatten() {
            _ if !self.binding.is_healthy() => Ok(false),
            Some(budget) if budget.cost >= budget.left => Err(self.binding.too_busy(budget.left)),
            _ => Ok(true),
        }
    }

    /// `call` goes into the kernel whose calls `copy` counts.
    pub(super) fn begin(&mut self, call: &Call, copy: &Arc<()>) {
        let started = self.binding.is_timed().then(|| {
            let now = self.clock.now();
            let (sizes, cost) = self.binding.note_start(call, now);
            if self.booking.is_some() {
                self.book(|bookings| Some(bookings.add_running(now + cost)));
            }
            (sizes, now)
        });
        let device = &self.binding.device;
        device.load.calls.fetch_add(1, Relaxed);
        self.work = Some(Work {
            started,
            has_succeeded: false,
            _span: call.probes().map(|probes| probes.call(&device.name)).unwrap_or_default(),
            _copy: Arc::downgrade(copy),
            _turn: call.run_handle().turn(call.node_id()),
        });
    }
}

fn applicant<'a>(quota: &'a Arc<Quota>, call: &'a Call) -> Applicant<'a> {
    let (share, priority) = (call.params().share(), call.priority_in_queue());
    Applicant { quota, tenant: None, share, priority, input_bytes: None }
}

/// `None` if the device is lost first.
async fn wait(
    device: &AttachedDevice,
    queue: &DeviceQueue,
    applicant: &Applicant<'_>,
    call: &Call,
) -> Option<Permit> {
    let _queued = call.activity().queue();
    let waiting = pin!(queue.acquire(applicant, &call.params().runtime));
    device.unless(device.health.withdrawn(), waiting).await.ok()
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(Work { started: Some((sizes, start)), has_succeeded, .. }) = self.work {
            let now = self.clock.now();
            self.binding.record(sizes, now - start, has_succeeded, now);
        }
        self.work = None;
        // A wait that was given up shows something only if it was overdue.
        if let Some(due) = self.due.filter(|&due| due < self.clock.now()) {
            self.binding.record_wait(due, self.clock.now());
        }
        if self.booking.is_some() {
            self.book(|_| None);
            self.binding.unbook();
        }
        let DeviceBinding { device, quota, .. } = &*self.binding;
        device.load.outstanding.fetch_sub(1, Relaxed);
        // Last, so that the next call finds this copy free and this cost known.
        if let Some((queue, permit)) = device.queue.as_ref().zip(self.permit.take()) {
            queue.release(quota, permit);
        }
        if let Some((permit, priority)) = self.partial_permit.take()
            && let Some((queue, quota)) = self.binding.partial_batches(priority)
        {
            queue.release(quota, permit);
        }
    }
}

/// The slot, and how many of its two holders are left.
#[derive(Default)]
struct SlotCell(Mutex<(Option<Slot>, u8)>);

impl SharedSlot for SlotCell {
    fn release(&self) {
        let mut cell = self.0.lock();
        cell.1 -= 1;
        let slot = if cell.1 == 0 { cell.0.take() } else { None };
        drop(cell);
        drop(slot);
    }

    fn resource(&self) -> Option<Arc<Resource>> {
        self.0.lock().0.as_ref()?.binding.device.slots().cloned()
    }
}

/// The half of a [`SharedSlot`] that stays with whoever awaits the kernel. It can serve call after call.
#[derive(Default)]
pub(crate) struct SlotHolder(Mutex<Holder>);

#[derive(Default)]
struct Holder {
    cell: Option<Arc<SlotCell>>,
    is_holding: bool,
}

impl SlotHolder {
    /// Returns the call's half. The last slot must have been released.
    pub(super) fn hold(&self, slot: Slot) -> SlotShare {
        let Holder { cell, is_holding } = &mut *self.0.lock();
        cell.take_if(|cell| Arc::strong_count(cell) > 1);
        let cell = cell.get_or_insert_default();
        (*cell.0.lock(), *is_holding) = ((Some(slot), 2), true);
        SlotShare(cell.clone())
    }

    pub(super) fn note_success(&self) {
        if let Some(cell) = &self.0.lock().cell
            && let Some(Slot { work: Some(work), .. }) = &mut cell.0.lock().0
        {
            work.has_succeeded = true;
        }
    }

    pub(crate) fn release(&self) {
        let Holder { cell, is_holding } = &mut *self.0.lock();
        if let Some(cell) = cell.as_ref().filter(|_| std::mem::take(is_holding)) {
            cell.release();
        }
    }
}

impl Drop for SlotHolder {
    fn drop(&mut self) {
        self.release();
    }
}
