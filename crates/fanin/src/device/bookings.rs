//! The work that a device has before it, to tell how long a newcomer would wait.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::Priority;

/// Waiting calls are kept as sums, so no step grows with the length of the queue.
#[derive(Default)]
pub(super) struct Bookings {
    /// When each running call should end.
    running: Slab<Instant>,
    /// How many calls wait in each line, and what they cost.
    waiting: HashMap<Line, (u32, Duration)>,
}

/// Calls that are served in the order of their arrival.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Line {
    pub(super) plan: usize,
    pub(super) tenant: u64,
    pub(super) priority: Priority,
}

pub(super) enum Booking {
    Waiting { line: Line, cost: Duration },
    Running { key: usize },
}

#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub(super) wait: Duration,
    /// Whether calls wait, beside those that run.
    pub(super) has_queue: bool,
}

impl Bookings {
    pub(super) fn add_waiting(&mut self, line: Line, cost: Duration) -> Booking {
        let (count, sum) = self.waiting.entry(line).or_default();
        (*count, *sum) = (*count + 1, *sum + cost);
        Booking::Waiting { line, cost }
    }

    pub(super) fn add_running(&mut self, until: Instant) -> Booking {
        Booking::Running { key: self.running.insert(until) }
    }

    pub(super) fn remove(&mut self, booking: Booking) {
        match booking {
            Booking::Running { key } => _ = self.running.remove(key),
            Booking::Waiting { line, cost } => match self.waiting.get_mut(&line) {
                Some((count @ 2.., sum)) => (*count, *sum) = (*count - 1, *sum - cost),
                _ => _ = self.waiting.remove(&line),
            },
        }
    }

    /// The least time until a slot is free for a newcomer, after the calls that are sure to go first. Other plans' and
    /// tenants' waiting calls are not among those: counting them would let a busy one have all the others refused.
    pub(super) fn ahead_of(&self, line: Line, slots: usize, now: Instant) -> Backlog {
        let levels = [Priority::Low, Priority::Normal, Priority::High]
            .into_iter()
            .filter(|&it| it >= line.priority);
        let ahead = levels.filter_map(|priority| self.waiting.get(&Line { priority, ..line }));
        let (count, cost) =
            ahead.fold((0, Duration::ZERO), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        if self.running.len() + (count as usize) < slots {
            return Backlog::default();
        }
        let mut free_in =
            SmallVec::<[_; 8]>::from_elem(Duration::ZERO, slots.saturating_sub(self.running.len()));
        free_in.extend(self.running.iter().map(|(_, until)| until.saturating_duration_since(now)));
        free_in.sort_unstable();

        // The waiting work spreads over the slots as they come free. When the newcomer starts, each other slot may
        // still have one of those calls.
        let mut work = cost.saturating_sub(cost / count.max(1) * (slots - 1) as u32);
        let mut wait = Duration::MAX;
        for (&free_in, slots) in free_in.iter().zip(1..) {
            work += free_in;
            wait = wait.min(work / slots);
        }
        Backlog { wait, has_queue: count > 0 }
    }
}
