//! The calls that wait for a device, and which of them go in together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Batching;
use super::evidence::Evidence;
use super::layout::{Form, Layout};
use crate::layer::{ReservedSlot, Site};
use crate::{Call, Data, Error};

/// Every member holds it and any may drive it, so it ends only when all have given up.
pub(super) type Batch = Shared<BoxFuture<'static, Result<Arc<[Data]>, Failure>>>;

#[derive(Clone)]
pub(super) enum Failure {
    /// Perhaps the fault of one member.
    Call(Error),
    /// The kernel cannot be batched.
    Reply(Error),
    /// The reply is not as hinted, so nobody knows which part of it is whose.
    WrongHint,
}

/// A call's place in a batch.
pub(super) struct Seat {
    pub(super) batch: Batch,
    pub(super) first_row: usize,
    pub(super) members: usize,
    pub(super) is_padded: bool,
}

pub(super) struct Waiter {
    pub(super) call: Call,
    pub(super) form: Form,
    pub(super) invite: oneshot::Sender<Seat>,
}

pub(super) struct Room {
    pub(super) site: Site,
    pub(super) options: Batching,
    pub(super) layout: Layout,
    /// `None` unless the shapes of the kernel's outputs are hints.
    pub(super) evidence: Option<Evidence>,
    waiting: Mutex<Waiting>,
}

/// In order of arrival.
#[derive(Default)]
struct Waiting {
    waiters: BTreeMap<u64, Waiter>,
    issued: u64,
}

/// Takes its waiter out of the room when dropped.
pub(super) struct Place<'a> {
    room: &'a Room,
    number: u64,
}

impl Room {
    pub(super) fn new(
        site: Site,
        options: Batching,
        layout: Layout,
        evidence: Option<Evidence>,
    ) -> Self {
        Self { site, options, layout, evidence, waiting: Mutex::default() }
    }

    fn can_join(&self, call: &Call, form: &Form, other: &Waiter) -> bool {
        self.layout.can_join(call, &other.call, form)
            && self.evidence.as_ref().is_none_or(|it| it.allows_padding(form, &other.form))
    }

    pub(super) fn enter(&self, waiter: Waiter) -> Place<'_> {
        let Waiting { waiters, issued } = &mut *self.waiting.lock();
        *issued += 1;
        waiters.insert(*issued, waiter);
        Place { room: self, number: *issued }
    }

    /// How long a call that has just entered should wait for company.
    pub(super) fn patience(&self, call: &Call, form: &Form) -> Duration {
        if self.options.wait.is_zero() {
            return Duration::ZERO;
        }
        let waiting = self.waiting.lock();
        let alike = waiting.waiters.values().filter(|it| self.can_join(call, form, it));
        let fills = |rows: usize, waiter: &Waiter| {
            Some(rows + waiter.form.rows).filter(|&rows| rows < self.options.max_rows)
        };
        if { alike }.try_fold(0, fills).is_none() {
            return Duration::ZERO;
        }
        // Half, to leave time for the rows that the wait brings.
        let spare = |left: Duration| left.saturating_sub(self.site.least_cost(call.size())) / 2;
        self.options.wait.min(call.time_left().map_or(Duration::MAX, spare))
    }

    /// The numbers of those who go with `leader`: by priority, then by least padding, then by arrival.
    fn companions(&self, leader: &Waiter, waiting: &Waiting, slot: &ReservedSlot) -> Vec<u64> {
        let Self { site, options, layout, .. } = self;
        let width = |form: &Form| layout.width(&leader.call, form);
        let elements = |form: &Form| width(form).saturating_mul(form.rows);
        let is_alike = |(_, it): &(&u64, &Waiter)| self.can_join(&leader.call, &leader.form, it);
        let mut candidates: Vec<_> = waiting.waiters.iter().filter(is_alike).collect();
        let own_width = width(&leader.form);
        candidates.sort_by_cached_key(|(_, it)| {
            (Reverse(it.call.priority()), width(&it.form).abs_diff(own_width))
        });

        // `None` for a call that would be late even alone, as nothing is gained by hurrying for it.
        let time_for = |call: &Call| match call.time_left() {
            Some(left) => Some(left).filter(|&left| left > site.least_cost(call.size())),
            None => Some(Duration::MAX),
        };
        let mut tightest = time_for(&leader.call).unwrap_or(Duration::MAX);
        let (mut form, mut real, mut size) =
            (leader.form.clone(), elements(&leader.form), leader.call.size());
        let mut chosen = Vec::new();
        for (&number, Waiter { call, form: own, .. }) in candidates {
            let (grown, grown_real) = (form.plus(own), real + elements(own));
            let padding = elements(&grown) - grown_real;
            if grown.rows > options.max_rows || padding > options.padding_budget {
                continue;
            }
            let Some(left) = time_for(call).map(|left| left.min(tightest)) else { continue };
            let cost = slot.likely_cost((size + call.size()).saturating_add(padding));
            if cost.is_some_and(|cost| cost >= left)
                || !site.suits(slot, call)
                || call.is_cancelled()
            {
                continue;
            }
            (form, real, size, tightest) = (grown, grown_real, size + call.size(), left);
            chosen.push(number);
        }
        chosen
    }
}

impl Place<'_> {
    /// Takes this waiter out, and after it those who can share its slot. Empty if another has taken it.
    pub(super) fn gather(&self, slot: Option<&ReservedSlot>) -> Vec<Waiter> {
        let mut waiting = self.room.waiting.lock();
        let Some(leader) = waiting.waiters.remove(&self.number) else { return Vec::new() };
        let others = slot.map(|slot| self.room.companions(&leader, &waiting, slot));
        let others = others.into_iter().flatten().filter_map(|it| waiting.waiters.remove(&it));
        [leader].into_iter().chain(others).collect()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        // Dropped outside the lock, since the last call of a run ends it.
        let waiter = self.room.waiting.lock().waiters.remove(&self.number);
        drop(waiter);
    }
}
