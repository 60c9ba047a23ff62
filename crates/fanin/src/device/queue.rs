//! The one queue before a device that limits its calls.
//!
//! A `current_thread` runtime may stop being driven while its calls wait here. A slot that is granted to such a call
//! would be lost to everybody. So calls from other runtimes take back a grant that has lain unclaimed for a second.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select;
use parking_lot::Mutex;
use slab::Slab;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::bookings::Bookings;
use crate::IfBusy;
use crate::base::{is_single_threaded, sleep_if_possible};
use crate::limit::{Applicant, Bounds, Limiter, Permit, Quota, Resource, Ticket};

/// How long a runtime may leave a task unpolled before it counts as not being driven.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct DeviceQueue {
    limiter: Limiter,
    pub(super) slots: usize,
    pub(super) resource: Arc<Resource>,
    pub(super) bookings: Mutex<Bookings>,
    revocable: Mutex<Revocable>,
    /// Fires when the revocable tickets come to be of another runtime.
    runtimes_changed: Notify,
}

/// The tickets of waiters on `current_thread` runtimes. Whoever removes one owns its permit.
#[derive(Default)]
struct Revocable {
    tickets: Slab<RevocableTicket>,
    /// Their runtime, unless they have several.
    runtime: Option<runtime::Id>,
    last_check: Option<Instant>,
}

struct RevocableTicket {
    quota: Arc<Quota>,
    ticket: Arc<Ticket>,
    runtime: runtime::Id,
    /// Whether the last check found it granted.
    was_granted: bool,
}

/// Leaves the queue when dropped.
struct Waiter<'a> {
    queue: &'a DeviceQueue,
    quota: &'a Quota,
    ticket: Option<Arc<Ticket>>,
    /// Its place among the revocable tickets.
    key: Option<usize>,
}

impl DeviceQueue {
    pub(super) fn new(device: &str, slots: usize) -> Self {
        Self {
            limiter: Limiter::new(Bounds { running: slots, ..Bounds::NONE }),
            slots,
            resource: Resource::new(format!("a slot of device {device:?}"), slots),
            bookings: Mutex::default(),
            revocable: Mutex::default(),
            runtimes_changed: Notify::new(),
        }
    }

    pub(super) fn busy_slots(&self) -> usize {
        self.limiter.running()
    }

    pub(super) fn try_acquire(&self, applicant: &Applicant<'_>) -> Option<Permit> {
        self.limiter.try_acquire(applicant)
    }

    pub(super) async fn acquire(&self, applicant: &Applicant<'_>, runtime: &Handle) -> Permit {
        let quota = applicant.quota;
        loop {
            let ticket = self.limiter.enqueue(applicant, IfBusy::Wait, 0, None);
            let ticket = ticket.expect("a device's queue is never closed, and has no bound");
            let key = is_single_threaded(runtime)
                .then(|| self.make_revocable(quota, &ticket, runtime.id()));
            let mut waiter = Waiter { queue: self, quota, ticket: Some(ticket.clone()), key };
            select(pin!(ticket.decided()), pin!(self.revoke_stale_grants(runtime.id()))).await;
            if let Some(permit) = waiter.claim() {
                return permit;
            }
        }
    }

    pub(super) fn release(&self, quota: &Quota, permit: Permit) {
        self.limiter.release(quota, None, permit);
    }

    /// Returns the ticket's key.
    fn make_revocable(
        &self,
        quota: &Arc<Quota>,
        ticket: &Arc<Ticket>,
        runtime: runtime::Id,
    ) -> usize {
        let mut revocable = self.revocable.lock();
        let sole_runtime = (!revocable.has_others_than(runtime)).then_some(runtime);
        let has_changed = revocable.tickets.is_empty() || revocable.runtime != sole_runtime;
        let listed = RevocableTicket {
            quota: quota.clone(),
            ticket: ticket.clone(),
            runtime,
            was_granted: false,
        };
        revocable.runtime = sole_runtime;
        let key = revocable.tickets.insert(listed);
        drop(revocable);
        if has_changed {
            self.runtimes_changed.notify_waiters();
        }
        key
    }

    /// Never resolves. It sets a timer only while another runtime has a revocable ticket.
    async fn revoke_stale_grants(&self, own: runtime::Id) {
        loop {
            let changed = self.runtimes_changed.notified();
            if !self.revocable.lock().has_others_than(own) {
                changed.await;
                continue;
            }
            Box::pin(sleep_if_possible(STALL_LIMIT)).await;
            let stale = self.revocable.lock().take_stalled(Instant::now());
            for RevocableTicket { quota, ticket, .. } in stale {
                self.release(&quota, Permit::Queued(ticket));
            }
        }
    }
}

impl Revocable {
    fn has_others_than(&self, runtime: runtime::Id) -> bool {
        !self.tickets.is_empty() && self.runtime != Some(runtime)
    }

    /// Takes out all tickets of a runtime that has not claimed a grant since the last check.
    fn take_stalled(&mut self, now: Instant) -> Vec<RevocableTicket> {
        if self.last_check.is_some_and(|last| now - last < STALL_LIMIT) {
            return Vec::new();
        }
        self.last_check = Some(now);
        let stalled: Vec<_> = self
            .tickets
            .iter()
            .filter(|(_, it)| it.was_granted)
            .map(|(_, it)| it.runtime)
            .collect();
        let mut keys = Vec::new();
        for (key, listed) in &mut self.tickets {
            listed.was_granted = listed.ticket.is_admitted();
            keys.extend(stalled.contains(&listed.runtime).then_some(key));
        }
        keys.into_iter().map(|key| self.tickets.remove(key)).collect()
    }
}

impl Waiter<'_> {
    /// `None` if the permit has been revoked, or claimed before.
    fn claim(&mut self) -> Option<Permit> {
        let ticket = self.ticket.take()?;
        if let Some(key) = self.key {
            let tickets = &mut self.queue.revocable.lock().tickets;
            tickets.get(key).filter(|listed| Arc::ptr_eq(&listed.ticket, &ticket))?;
            tickets.remove(key);
        }
        Some(Permit::Queued(ticket))
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(permit) = self.claim() {
            self.queue.release(self.quota, permit);
        }
    }
}
