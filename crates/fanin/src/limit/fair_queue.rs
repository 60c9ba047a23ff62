//! The waiters of one plan and priority. Their tenants take turns, and each tenant's go in order of arrival.
//!
//! This is self-clocked fair queuing. A tenant's turn is due one stride after the turn that was served last, whether it
//! has just been served or has just come. So it earns nothing by being idle, and leaves nothing behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::sync::atomic::Ordering::Relaxed;
use super::{OnGrant, Share, Tenant, Ticket};

pub(super) struct Waiter {
    pub(super) ticket: Arc<Ticket>,
    /// How many of the queue's places it takes. One that takes none cannot lose its place.
    pub(super) places: usize,
    pub(super) input_bytes: Option<u64>,
    pub(super) on_grant: Option<OnGrant>,
}

/// A tenant's id, and the tenant itself if its runs are counted.
pub(super) type InTurn<'a> = (u64, Option<&'a Tenant>);

#[derive(Default)]
pub(super) struct FairQueue {
    /// By tenant, and then by the numbers of their tickets, which is the order of arrival.
    waiters: BTreeMap<(u64, u64), Waiter>,
    /// One for each tenant that has waiters.
    lines: BTreeMap<u64, Line>,
    /// Without those that are known to be at their own limit.
    by_turn: BTreeSet<(Turn, u64)>,
    /// The tenants that take places, by how many.
    by_places: BTreeSet<(usize, u64)>,
    /// When the turn that was served last was due.
    clock: u128,
    /// How many waiters take places, and how many places they take.
    pub(super) bounded: usize,
    pub(super) places: usize,
}

struct Line {
    /// `None` if its runs are not counted by this limiter, or have no tenant.
    tenant: Option<Arc<Tenant>>,
    stride: u64,
    turn: Turn,
    len: usize,
    places: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    due: u128,
    /// Of two that are due together, one that has just come goes before one that has just been served.
    follows_service: bool,
    arrival: u64,
}

impl FairQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn push(&mut self, share: Share, tenant: Option<&Arc<Tenant>>, waiter: Waiter) {
        let (id, number) = (share.tenant, waiter.ticket.number);
        let line = self.lines.entry(id).or_insert_with(|| {
            let due = self.clock + u128::from(share.stride);
            let turn = Turn { due, follows_service: false, arrival: number };
            self.by_turn.insert((turn, id));
            Line { tenant: tenant.cloned(), stride: share.stride, turn, len: 0, places: 0 }
        });
        line.len += 1;
        if waiter.places > 0 {
            self.by_places.remove(&(line.places, id));
            line.places += waiter.places;
            self.by_places.insert((line.places, id));
            (self.bounded, self.places) = (self.bounded + 1, self.places + waiter.places);
            if let Some(tenant) = &line.tenant {
                tenant.queued.fetch_add(1, Relaxed);
            }
        }
        self.waiters.insert((id, number), waiter);
    }

    /// The first tenant in turn for which there is room.
    pub(super) fn next(&self, has_room: impl Fn(Option<&Tenant>) -> bool) -> Option<InTurn<'_>> {
        let in_turn = self.by_turn.iter().map(|(_, id)| (*id, self.lines[id].tenant.as_deref()));
        in_turn.into_iter().find(|&(_, tenant)| has_room(tenant))
    }

    /// Passes the tenant with this id over at no cost, or gives it back the turn that it had.
    pub(super) fn set_parked(&mut self, id: u64, is_parked: bool) {
        match self.lines.get(&id) {
            Some(line) if is_parked => _ = self.by_turn.remove(&(line.turn, id)),
            Some(line) => _ = self.by_turn.insert((line.turn, id)),
            None => {}
        }
    }

    /// The places that are left once no other tenant has more than the one with this id.
    pub(super) fn places_levelled_to(&self, id: u64) -> usize {
        let own = self.lines.get(&id).map_or(0, |line| line.places);
        self.places - self.by_places.range((own, 0)..).map(|(more, _)| more - own).sum::<usize>()
    }

    /// Takes the first waiter of the tenant with this id, whose turn then comes round again.
    pub(super) fn serve(&mut self, id: u64) -> Option<Waiter> {
        let is_alone = self.lines.len() == 1;
        let line = self.lines.get_mut(&id)?;
        // Nothing depends on the clock while one tenant is served again and again.
        let is_a_round_away =
            line.turn.follows_service && line.turn.due == self.clock + u128::from(line.stride);
        if !(is_alone && (is_a_round_away || line.len == 1)) {
            self.by_turn.remove(&(line.turn, id));
            self.clock = self.clock.max(line.turn.due);
            let due = self.clock + u128::from(line.stride);
            line.turn = Turn { due, follows_service: true, ..line.turn };
            self.by_turn.insert((line.turn, id));
        }
        let (&(_, first), _) = self.waiters.range((id, 0)..).next()?;
        self.remove(id, first)
    }

    /// Takes the newest waiter of the tenant that has the most places. Among equals that is the one with id `newcomer`.
    pub(super) fn displace(&mut self, newcomer: u64) -> Option<Waiter> {
        let &(most, longest) = self.by_places.last()?;
        let id = if self.by_places.contains(&(most, newcomer)) { newcomer } else { longest };
        let mut own = self.waiters.range((id, 0)..=(id, u64::MAX));
        let (&(_, newest), _) = own.rfind(|(_, waiter)| waiter.places > 0)?;
        self.remove(id, newest)
    }

    pub(super) fn remove(&mut self, id: u64, number: u64) -> Option<Waiter> {
        let (waiter, line) = (self.waiters.remove(&(id, number))?, self.lines.get_mut(&id)?);
        if waiter.places > 0 {
            self.by_places.remove(&(line.places, id));
            line.places -= waiter.places;
            self.by_places.extend((line.places > 0).then_some((line.places, id)));
            (self.bounded, self.places) = (self.bounded - 1, self.places - waiter.places);
            if let Some(tenant) = &line.tenant {
                tenant.queued.fetch_sub(1, Relaxed);
            }
        }
        line.len -= 1;
        if line.len == 0 {
            self.by_turn.remove(&(line.turn, id));
            self.lines.remove(&id);
        }
        Some(waiter)
    }
}
