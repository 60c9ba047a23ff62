//! The order in which waiters are admitted, and in which they are turned away.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use super::{OnGrant, Priority, Ticket};

/// How often a priority gives way to higher ones before it goes first.
const MOST_PASSED_OVER: u32 = 16;
const LEVELS: usize = Priority::High as usize + 1;
/// How many tickets are kept to be issued again, so that a short wait allocates nothing.
const KEPT_TICKETS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) running: usize,
    pub(crate) queued: usize,
}

/// One plan's share of a limiter.
// Aligned, since every run writes it.
#[repr(align(128))]
pub(crate) struct Quota {
    running: AtomicUsize,
    bounds: Bounds,
}

impl Quota {
    pub(crate) fn new(bounds: Bounds) -> Self {
        Self { running: AtomicUsize::new(0), bounds }
    }

    pub(crate) fn unbounded() -> Self {
        Self::new(Bounds { running: usize::MAX, queued: usize::MAX })
    }

    #[inline]
    pub(super) fn try_acquire(&self) -> bool {
        let one_more = |running| (running < self.bounds.running).then_some(running + 1);
        self.running.fetch_update(AcqRel, Acquire, one_more).is_ok()
    }

    pub(super) fn force_acquire(&self) {
        self.running.fetch_add(1, AcqRel);
    }

    #[inline]
    pub(super) fn release(&self) {
        self.running.fetch_sub(1, Release);
    }

    fn running(&self) -> usize {
        self.running.load(Acquire)
    }

    /// Whether it may take one more place, if no plan may have more than `most`.
    fn has_room(&self, most: usize) -> bool {
        self.running() < self.bounds.running.min(most)
    }
}

pub(super) struct Waiter {
    pub(super) ticket: Arc<Ticket>,
    /// Whether it counts against the bounds on queues, and can lose its place.
    pub(super) is_bounded: bool,
    pub(super) on_grant: Option<OnGrant>,
}

/// By the numbers of their tickets, which is the order of arrival.
type Waiters = BTreeMap<u64, Waiter>;

#[derive(Default)]
pub(super) struct WaitQueue {
    /// The plans that have waiters, the one served longest ago first.
    plans: Vec<PlanQueue>,
    issued: u64,
    /// The latest tickets, oldest first.
    tickets: VecDeque<Arc<Ticket>>,
    /// The storage of the plan's queue that emptied last.
    spare: Option<[Waiters; LEVELS]>,
}

struct PlanQueue {
    quota: Arc<Quota>,
    levels: [Level; LEVELS],
}

/// One plan's waiters of one priority.
struct Level {
    waiters: Waiters,
    bounded: usize,
    /// Admissions of higher priorities since this level's last.
    passed_over: u32,
    /// Its waiters that were displaced since then.
    displaced: u32,
}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    pub(super) fn issue(&mut self, priority: Priority) -> Arc<Ticket> {
        self.issued += 1;
        let fresh = Ticket::new(self.issued, priority);
        if let Some(unused) = self.tickets.front_mut().and_then(Arc::get_mut) {
            *unused = fresh;
            self.tickets.rotate_left(1);
        } else {
            if self.tickets.len() == KEPT_TICKETS {
                self.tickets.pop_front();
            }
            self.tickets.push_back(Arc::new(fresh));
        }
        self.tickets[self.tickets.len() - 1].clone()
    }

    pub(super) fn push(&mut self, quota: &Arc<Quota>, waiter: Waiter) {
        let plan = self.position(quota).unwrap_or_else(|| {
            let level = |waiters| Level { waiters, bounded: 0, passed_over: 0, displaced: 0 };
            let levels = self.spare.take().unwrap_or_default().map(level);
            self.plans.push(PlanQueue { quota: quota.clone(), levels });
            self.plans.len() - 1
        });
        let level = &mut self.plans[plan].levels[waiter.ticket.priority as usize];
        level.bounded += usize::from(waiter.is_bounded);
        level.waiters.insert(waiter.ticket.number, waiter);
    }

    pub(super) fn remove(&mut self, quota: &Quota, ticket: &Ticket) -> Option<Waiter> {
        self.take(self.position(quota)?, ticket.priority as usize, ticket.number)
    }

    /// Takes the next waiter whose plan has room and fewer than `most` places, and counts it into that plan's quota.
    pub(super) fn pop(&mut self, most: usize) -> Option<Waiter> {
        let (plan, level) = loop {
            let (plan, level) = self.next(most)?;
            // Somebody who passed the limiter before the queue formed can still fill the quota.
            if self.plans[plan].quota.try_acquire() {
                break (plan, level);
            }
        };
        // Those who wait for room in their own quota have not been passed over.
        let rivals = self.plans.iter_mut().enumerate();
        let rivals = rivals.filter(|(index, rival)| *index == plan || rival.quota.has_room(most));
        let lower = rivals.flat_map(|(_, rival)| &mut rival.levels[..level]);
        for lower in lower.filter(|lower| !lower.waiters.is_empty()) {
            lower.passed_over = lower.passed_over.saturating_add(1);
        }
        self.plans[plan..].rotate_left(1);
        let plan = self.plans.len() - 1;
        let served = &mut self.plans[plan].levels[level];
        (served.passed_over, served.displaced) = (0, 0);
        let first = *served.waiters.first_key_value()?.0;
        self.take(plan, level, first)
    }

    /// A level that is overdue, then the highest, then the plan with the fewest running.
    fn next(&self, most: usize) -> Option<(usize, usize)> {
        let plans = self.plans.iter().enumerate();
        let open = plans.filter(|(_, plan)| plan.quota.has_room(most));
        let candidates = open.flat_map(|(index, plan)| {
            let levels = plan.levels.iter().enumerate();
            levels.filter(|(_, level)| !level.waiters.is_empty()).map(move |(priority, level)| {
                let overdue =
                    if level.passed_over < MOST_PASSED_OVER { 0 } else { level.passed_over };
                (Reverse(overdue), Reverse(priority), plan.quota.running(), index)
            })
        });
        candidates.min().map(|(_, Reverse(level), _, plan)| (plan, level))
    }

    /// After a newcomer with `quota` has joined, takes a waiter out if there is now one too many: from the
    /// longest queue, the newest of the lowest priority.
    pub(super) fn displace(&mut self, quota: &Quota, limit: usize) -> Option<Waiter> {
        let own = self.position(quota)?;
        let length =
            |plan: usize| self.plans[plan].levels.iter().map(|it| it.bounded).sum::<usize>();
        let plan = if length(own) > quota.bounds.queued {
            own
        } else if (0..self.plans.len()).map(length).sum::<usize>() > limit {
            (0..self.plans.len()).max_by_key(|&plan| (length(plan), plan == own))?
        } else {
            return None;
        };

        let levels = &mut self.plans[plan].levels;
        // A level that keeps losing its places is left one, or it would never be served.
        let is_spared = |level: &Level| level.bounded == 1 && level.displaced >= MOST_PASSED_OVER;
        let occupied = (0..LEVELS).filter(|&level| levels[level].bounded > 0);
        let level = occupied.min_by_key(|&level| is_spared(&levels[level]))?;
        let loser = &mut levels[level];
        loser.displaced = loser.displaced.saturating_add(1);
        let (&newest, _) = loser.waiters.iter().rfind(|(_, waiter)| waiter.is_bounded)?;
        self.take(plan, level, newest)
    }

    fn position(&self, quota: &Quota) -> Option<usize> {
        self.plans.iter().position(|plan| std::ptr::eq(&*plan.quota, quota))
    }

    fn take(&mut self, plan: usize, level: usize, number: u64) -> Option<Waiter> {
        let levels = &mut self.plans[plan].levels;
        let waiter = levels[level].waiters.remove(&number)?;
        levels[level].bounded -= usize::from(waiter.is_bounded);
        if levels.iter().all(|level| level.waiters.is_empty()) {
            self.spare = Some(self.plans.remove(plan).levels.map(|level| level.waiters));
        }
        Some(waiter)
    }
}
