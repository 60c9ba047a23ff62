//! Hands out a bounded number of permits: by an atomic count while there is room, and through a queue after that.
//!
//! No waiter is stranded, because a newcomer who must wait and whoever releases a permit both change one word.
//! If the newcomer's `HAS_WAITERS` comes first, the other sees it and serves the queue. Otherwise the newcomer sees
//! the lower count, and serves the queue itself. A permit goes back to its plan's quota and its tenant, and its bytes
//! go back, before it goes back to the word, so the same holds for room in those. `tests/loom` checks this.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::fair_queue::Waiter;
use super::quota::Usage;
use super::sync::Mutex;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicU64, AtomicUsize};
use super::wait_queue::WaitQueue;
use super::{Bounds, IfBusy, Priority, Quota, Share, Status, Tenant, Ticket};

// Both flags change only under the lock. The count is in the bits above them.
const HAS_WAITERS: usize = 1;
const CLOSED: usize = 2;
const ONE: usize = 4;

/// Runs under the queue's lock, so in the order of admission.
pub(crate) type OnGrant = Box<dyn FnOnce() + Send>;
type Woken = SmallVec<[Waker; 2]>;

#[repr(align(128))]
pub(crate) struct Limiter {
    word: AtomicUsize,
    /// What the permits' runs are taken to hold.
    bytes: AtomicU64,
    pub(crate) bounds: Bounds,
    /// How many of the permits any plan may take. The others are for plans that have less than their guarantee.
    /// It changes under the lock, and a stale value only sends a newcomer through the queue or lets one more in.
    unreserved: AtomicUsize,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    queue: WaitQueue,
    plans: usize,
    on_drained: Option<Box<dyn FnOnce() + Send>>,
}

/// Who asks for a permit.
pub(crate) struct Applicant<'a> {
    pub(crate) quota: &'a Arc<Quota>,
    /// The tenant whose limits apply. A device has none, and only shares its turns out.
    pub(crate) tenant: Option<&'a Arc<Tenant>>,
    pub(crate) share: Share,
    pub(crate) priority: Priority,
    /// `None` if the permit comes with no values, as for a sequence or a slot.
    pub(crate) input_bytes: Option<u64>,
}

/// A permit, or a place in the queue for one. It must be given to [`Limiter::release`] exactly once.
pub(crate) enum Permit {
    /// With the bytes that are counted for it.
    Granted(u64),
    Queued(Arc<Ticket>),
}

impl Permit {
    /// The bytes that are counted for it. `None` unless it is granted.
    #[inline]
    pub(crate) fn bytes(&self) -> Option<u64> {
        match self {
            Self::Granted(bytes) => Some(*bytes),
            Self::Queued(ticket) => {
                if let Status::Admitted(bytes) = ticket.status() {
                    Some(bytes)
                } else {
                    None
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Closed,
    Busy,
    QueueFull,
    TenantQueueFull,
}

impl Limiter {
    pub(crate) fn new(bounds: Bounds) -> Self {
        let (word, unreserved) = (AtomicUsize::new(0), AtomicUsize::new(bounds.running));
        let (bytes, inner) = (AtomicU64::new(0), Mutex::new(Inner::default()));
        Self { word, bytes, bounds, unreserved, inner }
    }

    /// Takes a permit if one is free for any plan, and nobody waits.
    #[inline]
    pub(crate) fn try_acquire(&self, applicant: &Applicant<'_>) -> Option<Permit> {
        let (quota, tenant) = (applicant.quota, applicant.tenant.map(|tenant| &**tenant));
        let limit = self.unreserved.load(Relaxed);
        let one_more = |word: usize| {
            (word & (HAS_WAITERS | CLOSED) == 0 && word / ONE < limit).then_some(word + ONE)
        };
        let before = self.word.fetch_update(AcqRel, Acquire, one_more).ok()? / ONE;
        let counts_only_runs = tenant.is_none() && quota.bytes().load(Acquire) == 0;
        if (counts_only_runs || self.usage(before, 0).has_room(quota, tenant))
            && quota.try_acquire(tenant)
        {
            return Some(Permit::Granted(self.charge_expected(quota, applicant.input_bytes)));
        }
        self.count_out(None);
        None
    }

    /// Takes a permit whatever the bounds.
    pub(crate) fn force_acquire(&self, applicant: &Applicant<'_>) -> Result<Permit, Refusal> {
        let one_more = |word: usize| (word & CLOSED == 0).then_some(word + ONE);
        self.word.fetch_update(AcqRel, Acquire, one_more).map_err(|_| Refusal::Closed)?;
        applicant.quota.force_acquire(applicant.tenant.map(|tenant| &**tenant));
        Ok(Permit::Granted(self.charge_expected(applicant.quota, applicant.input_bytes)))
    }

    /// Joins the queue. The ticket may be admitted already. `own_bytes` are those that only the waiter keeps alive.
    #[cold]
    pub(crate) fn enqueue(
        &self,
        applicant: &Applicant<'_>,
        if_busy: IfBusy,
        own_bytes: u64,
        on_grant: Option<OnGrant>,
    ) -> Result<Arc<Ticket>, Refusal> {
        let places = if if_busy == IfBusy::Queue { self.places_for(own_bytes) } else { 0 };
        self.locked(|inner, woken| {
            if self.is_closed() {
                return Err(Refusal::Closed);
            }
            let (ticket, input_bytes) = (inner.queue.issue(applicant), applicant.input_bytes);
            inner
                .queue
                .push(applicant, Waiter { ticket: ticket.clone(), places, input_bytes, on_grant });
            self.word.fetch_or(HAS_WAITERS, AcqRel);
            inner.queue.recheck(applicant.tenant.map(|tenant| &**tenant));
            self.serve(inner, woken);

            let is_over = |tenant: &Arc<Tenant>| tenant.queued.load(Relaxed) > tenant.bounds.queued;
            let refusal = match if_busy {
                IfBusy::Refuse => Some(Refusal::Busy),
                _ if applicant.tenant.is_some_and(is_over) => Some(Refusal::TenantQueueFull),
                _ => (places > 1 && !inner.queue.could_keep(applicant, self.bounds.queued))
                    .then_some(Refusal::QueueFull),
            };
            if let Some(refusal) = refusal
                && inner.queue.remove(applicant.quota, &ticket).is_some()
            {
                return Err(refusal);
            }
            while places > 0
                && let Some(displaced) = inner.queue.displace(applicant, self.bounds.queued)
            {
                woken.extend(displaced.ticket.decide(Status::Displaced));
            }
            if ticket.status() == Status::Displaced { Err(Refusal::QueueFull) } else { Ok(ticket) }
        })
    }

    /// Large inputs take several places, so that a full queue holds about as many bytes as running runs may. None
    /// takes more than half, or it could wait only in an empty queue.
    fn places_for(&self, bytes: u64) -> usize {
        let all = self.bounds.queued.clamp(1, u32::MAX as usize) as u64;
        bytes.div_ceil((self.bounds.bytes / all).max(1)).clamp(1, all.div_ceil(2)) as usize
    }

    /// Counts `bytes` more for a run that has a permit. They must be refunded before that is released.
    #[inline]
    pub(crate) fn charge(&self, quota: &Quota, bytes: u64) {
        if bytes > 0 {
            self.bytes.fetch_add(bytes, AcqRel);
            quota.bytes().fetch_add(bytes, AcqRel);
        }
    }

    #[inline]
    pub(crate) fn refund(&self, quota: &Quota, bytes: u64) {
        if bytes > 0 {
            self.bytes.fetch_sub(bytes, Release);
            quota.bytes().fetch_sub(bytes, Release);
        }
    }

    /// As [`Limiter::refund`], for a run that keeps its permit for now.
    pub(crate) fn refund_and_serve(&self, quota: &Quota, bytes: u64) {
        self.refund(quota, bytes);
        // A write, so that it is ordered with a newcomer's.
        if self.word.fetch_add(0, AcqRel) & HAS_WAITERS != 0 {
            self.locked(|inner, woken| self.serve(inner, woken));
        }
    }

    #[inline]
    fn charge_expected(&self, quota: &Quota, input_bytes: Option<u64>) -> u64 {
        let known = quota.footprints.as_ref().zip(input_bytes);
        let bytes = known.map_or(0, |(footprints, inputs)| footprints.expected(inputs));
        self.charge(quota, bytes);
        bytes
    }

    /// Gives up the ticket's place if it still has one.
    pub(crate) fn withdraw(&self, quota: &Quota, ticket: &Ticket) {
        if ticket.status() == Status::Waiting {
            self.locked(|inner, woken| {
                if inner.queue.remove(quota, ticket).is_some() {
                    woken.extend(ticket.decide(Status::Withdrawn));
                }
            });
        }
    }

    /// Gives the permit back, or leaves the queue.
    #[inline]
    pub(crate) fn release(&self, quota: &Quota, tenant: Option<&Tenant>, permit: Permit) {
        if let Permit::Queued(ticket) = &permit {
            self.withdraw(quota, ticket);
        }
        if let Some(bytes) = permit.bytes() {
            self.refund(quota, bytes);
            quota.release(tenant);
            self.count_out(tenant);
        }
    }

    /// Notes that `change` more plans share the limiter. Up to half of the permits are reserved, so that each plan
    /// can get its guarantee however many the others hold.
    pub(crate) fn count_plans(&self, change: isize) {
        self.locked(|inner, woken| {
            inner.plans = inner.plans.saturating_add_signed(change);
            let for_others = inner.plans.saturating_sub(1) * self.guarantee(inner.plans);
            let reserved = for_others.min(self.bounds.running / 2);
            self.unreserved.store(self.bounds.running - reserved, Relaxed);
            self.serve(inner, woken);
        });
    }

    /// An eighth of an even share, and at least one permit.
    fn guarantee(&self, plans: usize) -> usize {
        (self.bounds.running / 8 / plans.max(1)).max(1)
    }

    /// Refuses newcomers, and calls `on_drained` once every permit is back and the queue is empty.
    pub(crate) fn close(&self, on_drained: impl FnOnce() + Send + 'static) {
        self.locked(|inner, _| {
            self.word.fetch_or(CLOSED, AcqRel);
            inner.on_drained = Some(Box::new(on_drained));
        });
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.word.load(Acquire) & CLOSED != 0
    }

    pub(crate) fn running(&self) -> usize {
        self.word.load(Acquire) / ONE
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Acquire)
    }

    fn usage(&self, running: usize, guarantee: usize) -> Usage<'_> {
        let unreserved = self.unreserved.load(Relaxed);
        Usage { running, bytes: &self.bytes, bounds: self.bounds, unreserved, guarantee }
    }

    #[inline]
    fn count_out(&self, tenant: Option<&Tenant>) {
        if self.word.fetch_sub(ONE, AcqRel) & (HAS_WAITERS | CLOSED) != 0 {
            self.locked(|inner, woken| {
                inner.queue.recheck(tenant);
                self.serve(inner, woken);
            });
        }
    }

    /// While there are waiters, only this and `force_acquire` raise the count.
    fn serve(&self, inner: &mut Inner, woken: &mut Woken) {
        while !inner.queue.is_empty()
            && let Some(running) =
                Some(self.running()).filter(|&running| running < self.bounds.running)
        {
            let usage = self.usage(running, self.guarantee(inner.plans));
            let next = inner.queue.pop(&usage, |quota, inputs| self.charge_expected(quota, inputs));
            let Some((Waiter { ticket, on_grant, .. }, bytes)) = next else { return };
            self.word.fetch_add(ONE, AcqRel);
            if let Some(on_grant) = on_grant {
                on_grant();
            }
            woken.extend(ticket.decide(Status::Admitted(bytes)));
        }
    }

    /// Changes the queue, brings the word up to date, and then runs what must not run under the lock.
    #[cold]
    fn locked<R>(&self, change: impl FnOnce(&mut Inner, &mut Woken) -> R) -> R {
        let mut woken = Woken::new();
        let mut inner = self.inner.lock();
        let result = change(&mut inner, &mut woken);
        let is_drained = inner.queue.is_empty() && self.word.fetch_and(!HAS_WAITERS, AcqRel) < ONE;
        let on_drained = inner.on_drained.take_if(|_| is_drained);
        drop(inner);
        woken.into_iter().for_each(Waker::wake);
        if let Some(on_drained) = on_drained {
            on_drained();
        }
        result
    }
}
