//! Waiters in order of arrival.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;

/// Wakers to fire once the queue's lock is released.
pub(super) type Wakers = SmallVec<[Waker; 2]>;

/// A waiter's place. Later arrivals have larger ones.
pub(super) type Ticket = u64;

#[derive(Default)]
pub(super) struct Waiters {
    waiters: VecDeque<(Ticket, Option<Waker>)>,
    /// This many at the front are awake already.
    awake: usize,
    issued: Ticket,
    /// Whether someone without a place has gone first since a waiter last had its turn.
    pub(super) was_overtaken: bool,
}

impl Waiters {
    /// How many wait before the holder of `ticket`, or before a newcomer.
    #[inline]
    pub(super) fn ahead_of(&self, ticket: Option<Ticket>) -> usize {
        match ticket {
            Some(ticket) => self.waiters.partition_point(|(earlier, _)| *earlier < ticket),
            None => self.waiters.len(),
        }
    }

    /// Takes the last place, or goes back to sleep in the same place. Like `leave`, it returns the waker that
    /// it displaces, to be dropped outside the lock.
    pub(super) fn wait(&mut self, ticket: &mut Option<Ticket>, waker: &Waker) -> Option<Waker> {
        let position = self.ahead_of(*ticket);
        if ticket.is_none() {
            self.issued += 1;
            self.waiters.push_back((*ticket.insert(self.issued), None));
        }
        self.awake = self.awake.min(position);
        self.waiters[position].1.replace(waker.clone())
    }

    #[inline]
    pub(super) fn leave(&mut self, ticket: &mut Option<Ticket>) -> Option<Waker> {
        let position = self.ahead_of(Some(ticket.take()?));
        self.awake -= usize::from(position < self.awake);
        self.waiters.remove(position)?.1
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        self.awake < self.waiters.len()
    }

    /// Sees to it that the first `count` are awake.
    pub(super) fn wake_first(&mut self, count: usize, wakers: &mut Wakers) {
        while self.awake < count.min(self.waiters.len()) {
            wakers.extend(self.waiters[self.awake].1.take());
            self.awake += 1;
        }
    }
}
