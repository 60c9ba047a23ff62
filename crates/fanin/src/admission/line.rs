//! The order in which those who wait are admitted, and in which they are turned away.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use super::{OnGrant, Priority, Ticket};

/// How often a priority gives way to higher ones before it has its turn.
const PATIENCE: u32 = 16;
const LEVELS: usize = Priority::High as usize + 1;
/// How many tickets are kept to be issued again, so that a short wait allocates nothing.
const KEPT_TICKETS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) running: usize,
    pub(crate) queued: usize,
}

/// One plan's share of a turnstile.
// Aligned, since every run writes it.
#[repr(align(128))]
pub(crate) struct Lane {
    running: AtomicUsize,
    bounds: Bounds,
}

impl Lane {
    pub(crate) fn new(bounds: Bounds) -> Self {
        Self { running: AtomicUsize::new(0), bounds }
    }

    pub(crate) fn unbounded() -> Self {
        Self::new(Bounds { running: usize::MAX, queued: usize::MAX })
    }

    #[inline]
    pub(super) fn try_enter(&self) -> bool {
        let one_more = |running| (running < self.bounds.running).then_some(running + 1);
        self.running.fetch_update(AcqRel, Acquire, one_more).is_ok()
    }

    pub(super) fn barge(&self) {
        self.running.fetch_add(1, AcqRel);
    }

    #[inline]
    pub(super) fn leave(&self) {
        self.running.fetch_sub(1, Release);
    }

    fn has_room(&self) -> bool {
        self.running() < self.bounds.running
    }

    fn running(&self) -> usize {
        self.running.load(Acquire)
    }
}

pub(super) struct Waiter {
    pub(super) ticket: Arc<Ticket>,
    /// Whether it counts against the bounds on queues, and can lose its place.
    pub(super) is_bounded: bool,
    pub(super) on_grant: Option<OnGrant>,
}

#[derive(Default)]
pub(super) struct Line {
    /// The lanes that have waiters, the one served longest ago first.
    queues: Vec<Queue>,
    issued: u64,
    /// The latest tickets, oldest first.
    tickets: VecDeque<Arc<Ticket>>,
    /// The storage of the queue that emptied last.
    spare: Option<[VecDeque<Waiter>; LEVELS]>,
}

struct Queue {
    lane: Arc<Lane>,
    levels: [Level; LEVELS],
}

struct Level {
    /// In the order of their tickets' numbers.
    waiters: VecDeque<Waiter>,
    bounded: usize,
    /// Admissions of higher priorities since this level's last.
    passed_over: u32,
    /// Its waiters that were displaced since then.
    shunned: u32,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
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

    pub(super) fn push(&mut self, lane: &Arc<Lane>, waiter: Waiter) {
        let queue = self.queue_of(lane).unwrap_or_else(|| {
            let level = |waiters| Level { waiters, bounded: 0, passed_over: 0, shunned: 0 };
            let levels = self.spare.take().unwrap_or_default().map(level);
            self.queues.push(Queue { lane: lane.clone(), levels });
            self.queues.len() - 1
        });
        let level = &mut self.queues[queue].levels[waiter.ticket.priority as usize];
        level.bounded += usize::from(waiter.is_bounded);
        level.waiters.push_back(waiter);
    }

    pub(super) fn remove(&mut self, lane: &Lane, ticket: &Ticket) -> Option<Waiter> {
        let (queue, level) = (self.queue_of(lane)?, ticket.priority as usize);
        let waiters = &self.queues[queue].levels[level].waiters;
        let position = waiters.binary_search_by_key(&ticket.number, |it| it.ticket.number).ok()?;
        self.take(queue, level, position)
    }

    /// Takes the next waiter whose lane has room, and counts it into that lane.
    pub(super) fn pop(&mut self) -> Option<Waiter> {
        let (queue, level) = loop {
            let (queue, level) = self.next()?;
            // Somebody who passed the turnstile before the line formed can still fill the lane.
            if self.queues[queue].lane.try_enter() {
                break (queue, level);
            }
        };
        // Those who wait for room in their own lane have not been passed over.
        let rivals = self.queues.iter_mut().enumerate();
        let rivals = rivals.filter(|(index, rival)| *index == queue || rival.lane.has_room());
        let lower = rivals.flat_map(|(_, rival)| &mut rival.levels[..level]);
        for lower in lower.filter(|lower| !lower.waiters.is_empty()) {
            lower.passed_over = lower.passed_over.saturating_add(1);
        }
        self.queues[queue..].rotate_left(1);
        let queue = self.queues.len() - 1;
        let served = &mut self.queues[queue].levels[level];
        (served.passed_over, served.shunned) = (0, 0);
        self.take(queue, level, 0)
    }

    /// A level that is overdue, then the highest, then the lane with the fewest running.
    fn next(&self) -> Option<(usize, usize)> {
        let queues = self.queues.iter().enumerate();
        let open = queues.filter(|(_, queue)| queue.lane.has_room());
        let candidates = open.flat_map(|(index, queue)| {
            let levels = queue.levels.iter().enumerate();
            levels.filter(|(_, level)| !level.waiters.is_empty()).map(move |(height, level)| {
                let overdue = if level.passed_over < PATIENCE { 0 } else { level.passed_over };
                (Reverse(overdue), Reverse(height), queue.lane.running(), index)
            })
        });
        candidates.min().map(|(_, Reverse(level), _, queue)| (queue, level))
    }

    /// After a newcomer has joined `lane`, takes a waiter out if there is now one too many: from the
    /// longest queue, the newest of the lowest priority.
    pub(super) fn displace(&mut self, lane: &Lane, limit: usize) -> Option<Waiter> {
        let own = self.queue_of(lane)?;
        let length = |queue: usize| self.queues[queue].bounded();
        let queue = if length(own) > lane.bounds.queued {
            own
        } else if (0..self.queues.len()).map(length).sum::<usize>() > limit {
            (0..self.queues.len()).max_by_key(|&queue| (length(queue), queue == own))?
        } else {
            return None;
        };

        let levels = &mut self.queues[queue].levels;
        // A level that keeps losing its places is left one, or it would never be served.
        let is_spared = |level: &Level| level.bounded == 1 && level.shunned >= PATIENCE;
        let occupied = (0..LEVELS).filter(|&level| levels[level].bounded > 0);
        let level = occupied.min_by_key(|&level| is_spared(&levels[level]))?;
        let shunned = &mut levels[level];
        shunned.shunned = shunned.shunned.saturating_add(1);
        let newest = shunned.waiters.iter().rposition(|waiter| waiter.is_bounded)?;
        self.take(queue, level, newest)
    }

    fn queue_of(&self, lane: &Lane) -> Option<usize> {
        self.queues.iter().position(|queue| std::ptr::eq(&*queue.lane, lane))
    }

    fn take(&mut self, queue: usize, level: usize, position: usize) -> Option<Waiter> {
        let levels = &mut self.queues[queue].levels;
        let waiter = levels[level].waiters.remove(position)?;
        levels[level].bounded -= usize::from(waiter.is_bounded);
        if levels.iter().all(|level| level.waiters.is_empty()) {
            self.spare = Some(self.queues.remove(queue).levels.map(|level| level.waiters));
        }
        Some(waiter)
    }
}

impl Queue {
    fn bounded(&self) -> usize {
        self.levels.iter().map(|level| level.bounded).sum()
    }
}
