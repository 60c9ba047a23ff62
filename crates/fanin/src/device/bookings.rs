//! The work that a device has before it, to tell how long a newcomer would wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use tokio::time::Instant;

use crate::Priority;

/// In order of arrival.
#[derive(Default)]
pub(super) struct Bookings {
    calls: BTreeMap<u64, Booking>,
    issued: u64,
}

pub(super) enum Booking {
    Waiting { lane: usize, priority: Priority, cost: Duration },
    Running { until: Instant },
}

#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub(super) wait: Duration,
    pub(super) has_line: bool,
}

impl Bookings {
    /// Adds a booking, or replaces the one that `number` names.
    pub(super) fn put(&mut self, number: &mut Option<u64>, booking: Booking) {
        self.issued += 1;
        self.calls.insert(*number.get_or_insert(self.issued), booking);
    }

    pub(super) fn cancel(&mut self, number: u64) {
        self.calls.remove(&number);
    }

    /// Deals the calls that are sure to go first over the slots. Other plans' waiting calls are not
    /// among those: counting them would let one busy plan have all the others refused.
    pub(super) fn ahead_of(
        &self,
        own_lane: usize,
        own_priority: Priority,
        slots: usize,
        now: Instant,
    ) -> Backlog {
        if self.calls.len() < slots {
            return Backlog::default();
        }
        let running = self.calls.values().filter_map(|booking| match booking {
            Booking::Running { until } => Some(until.saturating_duration_since(now)),
            Booking::Waiting { .. } => None,
        });
        let idle = std::iter::repeat(Duration::ZERO);
        let mut free_in: BinaryHeap<_> = running.chain(idle).take(slots).map(Reverse).collect();
        let mut has_line = false;
        for booking in self.calls.values() {
            if let Booking::Waiting { lane, priority, cost } = *booking
                && (lane == own_lane && priority >= own_priority)
                && let Some(mut soonest) = free_in.peek_mut()
            {
                soonest.0 += cost;
                has_line = true;
            }
        }
        Backlog { wait: free_in.peek().map_or(Duration::ZERO, |soonest| soonest.0), has_line }
    }
}
