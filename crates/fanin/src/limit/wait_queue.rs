//! The order in which waiters are admitted, and in which they are turned away.

use std::cmp::{Ordering, Reverse};
use std::collections::VecDeque;
use std::sync::Arc;

use super::fair_queue::{FairQueue, InTurn, Waiter};
use super::quota::Usage;
use super::{Applicant, Priority, Quota, Tenant, Ticket};

/// How often a priority gives way to higher ones before it goes first.
const MOST_PASSED_OVER: u32 = 16;
const LEVELS: usize = Priority::High as usize + 1;
/// How many tickets are kept to be issued again, so that a short wait allocates nothing.
const KEPT_TICKETS: usize = 256;

#[derive(Default)]
pub(super) struct WaitQueue {
    /// The plans that have waiters, the one served longest ago first.
    plans: Vec<PlanQueue>,
    issued: u64,
    /// The latest tickets, oldest first.
    tickets: VecDeque<Arc<Ticket>>,
    /// The storage of the plan's queue that emptied last.
    spare: Option<Box<[Level; LEVELS]>>,
}

struct PlanQueue {
    quota: Arc<Quota>,
    levels: Box<[Level; LEVELS]>,
}

/// One plan's waiters of one priority.
#[derive(Default)]
struct Level {
    waiters: FairQueue,
    /// Admissions of higher priorities since this level's last.
    passed_over: u32,
    /// Its waiters that were displaced since then.
    displaced: u32,
}

impl Level {
    fn next(&self, quota: &Quota, usage: &Usage<'_>) -> Option<InTurn<'_>> {
        // If the plan has no room, that spares a look at each of its tenants.
        let is_open = !self.waiters.is_empty() && usage.has_room(quota, None);
        is_open.then(|| {
            self.waiters.next(|tenant| tenant.is_none() || usage.has_room(quota, tenant))
        })?
    }
}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    pub(super) fn issue(&mut self, applicant: &Applicant<'_>) -> Arc<Ticket> {
        self.issued += 1;
        let fresh = Ticket::new(self.issued, applicant.priority, applicant.share.tenant);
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

    pub(super) fn push(&mut self, applicant: &Applicant<'_>, waiter: Waiter) {
        let plan = self.position(applicant.quota).unwrap_or_else(|| {
            let levels = self.spare.take().unwrap_or_default();
            self.plans.push(PlanQueue { quota: applicant.quota.clone(), levels });
            self.plans.len() - 1
        });
        let level = &mut self.plans[plan].levels[applicant.priority as usize];
        level.waiters.push(applicant.share, applicant.tenant, waiter);
    }

    pub(super) fn remove(&mut self, quota: &Quota, ticket: &Ticket) -> Option<Waiter> {
        let plan = self.position(quota)?;
        self.take(plan, ticket.priority as usize, |it| it.remove(ticket.tenant, ticket.number))
    }

    /// Takes the next waiter for which there is room, and counts it for its plan and its tenant. `charge` gets its
    /// plan's quota and the bytes of its inputs.
    pub(super) fn pop<R>(
        &mut self,
        usage: &Usage<'_>,
        charge: impl FnOnce(&Quota, Option<u64>) -> R,
    ) -> Option<(Waiter, R)> {
        let (plan, level, id, is_full) = loop {
            let (plan, level, (id, tenant)) = self.next(usage)?;
            // Somebody who passed the limiter before the queue formed can still fill the quota.
            if self.plans[plan].quota.try_acquire(tenant) {
                break (plan, level, id, tenant.is_some_and(|tenant| !tenant.has_room()));
            }
        };
        // Those who wait for room in their own quota have not been passed over.
        for (index, PlanQueue { quota, levels }) in self.plans.iter_mut().enumerate() {
            for lower in levels[..level].iter_mut().filter(|lower| !lower.waiters.is_empty()) {
                if index == plan || lower.next(quota, usage).is_some() {
                    lower.passed_over = lower.passed_over.saturating_add(1);
                }
            }
        }
        self.plans[plan..].rotate_left(1);
        let plan = self.plans.len() - 1;
        let PlanQueue { quota, levels } = &mut self.plans[plan];
        let served = &mut levels[level];
        (served.passed_over, served.displaced) = (0, 0);
        let waiter = served.waiters.serve(id)?;
        let charged = charge(quota, waiter.input_bytes);
        self.remove_if_empty(plan);
        if is_full {
            self.set_parked(id, true);
        }
        Some((waiter, charged))
    }

    /// To be called when a tenant's runs have changed. Tenants at their own limit keep their turns, so otherwise every
    /// admission would look at all of them first.
    pub(super) fn recheck(&mut self, tenant: Option<&Tenant>) {
        if let Some(tenant) = tenant.filter(|tenant| tenant.is_limited()) {
            self.set_parked(tenant.share.tenant, !tenant.has_room());
        }
    }

    fn set_parked(&mut self, id: u64, is_parked: bool) {
        for level in self.plans.iter_mut().flat_map(|plan| plan.levels.iter_mut()) {
            level.waiters.set_parked(id, is_parked);
        }
    }

    /// A level that is overdue, then the highest, then the plan with the fewest running, then the tenant in turn.
    fn next(&self, usage: &Usage<'_>) -> Option<(usize, usize, InTurn<'_>)> {
        let candidates = self.plans.iter().enumerate().flat_map(|(index, plan)| {
            plan.levels.iter().enumerate().filter_map(move |(priority, level)| {
                let tenant = level.next(&plan.quota, usage)?;
                let overdue =
                    if level.passed_over < MOST_PASSED_OVER { 0 } else { level.passed_over };
                Some(((Reverse(overdue), Reverse(priority), plan.quota.running(), index), tenant))
            })
        });
        let ((_, Reverse(level), _, plan), tenant) = candidates.min_by_key(|(rank, _)| *rank)?;
        Some((plan, level, tenant))
    }

    /// Whether displacing others would make room for `newcomer`, which has joined, before its own turn to go came.
    pub(super) fn could_keep(&self, newcomer: &Applicant<'_>, limit: usize) -> bool {
        let Some(own) = self.position(newcomer.quota) else { return true };
        let kept = |(priority, Level { waiters, .. }): (usize, &Level)| match priority
            .cmp(&(newcomer.priority as usize))
        {
            Ordering::Less => waiters.places.min(1),
            Ordering::Equal => waiters.places_levelled_to(newcomer.share.tenant),
            Ordering::Greater => waiters.places,
        };
        let in_own: usize = self.plans[own].levels.iter().enumerate().map(kept).sum();
        let places = |plan: &PlanQueue| plan.levels.iter().map(|it| it.waiters.places).sum();
        self.plans.iter().map(|plan| in_own.min(places(plan))).sum::<usize>() <= limit
    }

    /// After `newcomer` has joined, takes a waiter out if there are now too many: from the longest plan's queue, of the
    /// lowest priority, the newest of the tenant that has the most.
    pub(super) fn displace(&mut self, newcomer: &Applicant<'_>, limit: usize) -> Option<Waiter> {
        let own = self.position(newcomer.quota);
        let sum = |plan: usize, count: fn(&FairQueue) -> usize| -> usize {
            self.plans[plan].levels.iter().map(|level| count(&level.waiters)).sum()
        };
        let (plans, places) = (0..self.plans.len(), |plan| sum(plan, |queue| queue.places));
        let plan = match own {
            Some(own) if sum(own, |queue| queue.bounded) > newcomer.quota.bounds.queued => own,
            _ if plans.clone().map(places).sum::<usize>() > limit => {
                plans.max_by_key(|&plan| (places(plan), Some(plan) == own))?
            }
            _ => return None,
        };

        let levels = &mut self.plans[plan].levels;
        // A level that keeps losing its places is left one, or it would never be served.
        let is_spared = |it: &Level| it.waiters.bounded == 1 && it.displaced >= MOST_PASSED_OVER;
        let occupied = (0..LEVELS).filter(|&level| levels[level].waiters.bounded > 0);
        let level = occupied.min_by_key(|&level| is_spared(&levels[level]))?;
        levels[level].displaced = levels[level].displaced.saturating_add(1);
        self.take(plan, level, |queue| queue.displace(newcomer.share.tenant))
    }

    fn position(&self, quota: &Quota) -> Option<usize> {
        self.plans.iter().position(|plan| std::ptr::eq(&*plan.quota, quota))
    }

    fn take(
        &mut self,
        plan: usize,
        level: usize,
        take: impl FnOnce(&mut FairQueue) -> Option<Waiter>,
    ) -> Option<Waiter> {
        let waiter = take(&mut self.plans[plan].levels[level].waiters);
        self.remove_if_empty(plan);
        waiter
    }

    fn remove_if_empty(&mut self, plan: usize) {
        if self.plans[plan].levels.iter().all(|level| level.waiters.is_empty()) {
            for level in self.spare.insert(self.plans.remove(plan).levels).iter_mut() {
                (level.passed_over, level.displaced) = (0, 0);
            }
        }
    }
}
