//! Hands out a bounded number of permits: by an atomic count while there is room, and through a queue after that.
//!
//! No waiter is stranded, because a newcomer who must wait and whoever releases a permit both change one word.
//! If the newcomer's `HAS_WAITERS` comes first, the other sees it and serves the queue. Otherwise the newcomer sees
//! the lower count, and serves the queue itself. A permit goes back to its plan's quota before it goes back to the
//! word, so the same holds for room in a quota. `tests/loom` checks this.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::sync::Mutex;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use super::wait_queue::{WaitQueue, Waiter};
use super::{Bounds, IfBusy, Priority, Quota, Status, Ticket};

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
    bounds: Bounds,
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

/// A permit, or a place in the queue for one. It must be given to [`Limiter::release`] exactly once.
pub(crate) enum Permit {
    Granted,
    Queued(Arc<Ticket>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Closed,
    Busy,
    QueueFull,
}

impl Limiter {
    pub(crate) fn new(bounds: Bounds) -> Self {
        let (word, unreserved) = (AtomicUsize::new(0), AtomicUsize::new(bounds.running));
        Self { word, bounds, unreserved, inner: Mutex::new(Inner::default()) }
    }

    /// Takes a permit if one is free for any plan, and nobody waits.
    #[inline]
    pub(crate) fn try_acquire(&self, quota: &Quota) -> Option<Permit> {
        let limit = self.unreserved.load(Relaxed);
        let one_more = |word: usize| {
            (word & (HAS_WAITERS | CLOSED) == 0 && word / ONE < limit).then_some(word + ONE)
        };
        self.word.fetch_update(AcqRel, Acquire, one_more).ok()?;
        if quota.try_acquire() {
            return Some(Permit::Granted);
        }
        self.count_out();
        None
    }

    /// Takes a permit whatever the bounds.
    pub(crate) fn force_acquire(&self, quota: &Quota) -> Result<Permit, Refusal> {
        let one_more = |word: usize| (word & CLOSED == 0).then_some(word + ONE);
        self.word.fetch_update(AcqRel, Acquire, one_more).map_err(|_| Refusal::Closed)?;
        quota.force_acquire();
        Ok(Permit::Granted)
    }

    /// Joins the queue. The ticket may be admitted already.
    #[cold]
    pub(crate) fn enqueue(
        &self,
        quota: &Arc<Quota>,
        priority: Priority,
        if_busy: IfBusy,
        on_grant: Option<OnGrant>,
    ) -> Result<Arc<Ticket>, Refusal> {
        self.locked(|inner, woken| {
            if self.is_closed() {
                return Err(Refusal::Closed);
            }
            let ticket = inner.queue.issue(priority);
            let is_bounded = if_busy == IfBusy::Queue;
            inner.queue.push(quota, Waiter { ticket: ticket.clone(), is_bounded, on_grant });
            self.word.fetch_or(HAS_WAITERS, AcqRel);
            self.serve(inner, woken);

            if if_busy == IfBusy::Refuse && inner.queue.remove(quota, &ticket).is_some() {
                return Err(Refusal::Busy);
            }
            if let Some(displaced) = inner.queue.displace(quota, self.bounds.queued) {
                woken.extend(displaced.ticket.decide(Status::Displaced));
            }
            if ticket.status() == Status::Displaced { Err(Refusal::QueueFull) } else { Ok(ticket) }
        })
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
    pub(crate) fn release(&self, quota: &Quota, permit: Permit) {
        if let Permit::Queued(ticket) = permit {
            self.withdraw(quota, &ticket);
            if ticket.status() != Status::Admitted {
                return;
            }
        }
        quota.release();
        self.count_out();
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

    #[inline]
    fn count_out(&self) {
        if self.word.fetch_sub(ONE, AcqRel) & (HAS_WAITERS | CLOSED) != 0 {
            self.locked(|inner, woken| self.serve(inner, woken));
        }
    }

    /// While there are waiters, only this and `force_acquire` raise the count.
    fn serve(&self, inner: &mut Inner, woken: &mut Woken) {
        while self.running() < self.bounds.running {
            let is_reserved = self.running() >= self.unreserved.load(Relaxed);
            let most = if is_reserved { self.guarantee(inner.plans) } else { usize::MAX };
            let Some(Waiter { ticket, on_grant, .. }) = inner.queue.pop(most) else { return };
            self.word.fetch_add(ONE, AcqRel);
            if let Some(on_grant) = on_grant {
                on_grant();
            }
            woken.extend(ticket.decide(Status::Admitted));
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
