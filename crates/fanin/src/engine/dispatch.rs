//! The last steps before a kernel: which replica, its inputs' memory, and a slot on its device.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::mailbox::Counted;
use super::{Span, transfer};
use crate::device::{Desk, Foresight, Outlook, Reservation, Size, Slot, SlotShare, Stage};
use crate::{Call, Error, Kernel, MemorySpace, Reply, Result};

/// A node's kernels, on each device that may run it.
pub(crate) struct Replicas {
    replicas: Vec<Replica>,
    /// Keeps two calls from both finding the same device idle.
    choosing: Mutex<()>,
}

pub(super) struct Replica {
    pub(super) desk: Arc<Desk>,
    /// Where inputs may be beside the host, as far as the executor's options allow.
    pub(super) own: Option<MemorySpace>,
    pub(super) peers: Vec<MemorySpace>,
    pub(super) copies: Vec<Instance>,
    pub(super) turn: AtomicUsize,
}

/// One copy of a program on one device.
pub(super) struct Instance {
    pub(super) kernel: Arc<dyn Kernel>,
    /// Has a weak reference for each call in the kernel.
    pub(super) calls: Arc<()>,
    /// After the kernel, so that memory is not offered again before it is free.
    pub(super) _memory: Reservation,
}

/// A replica, and a call's claim on its device.
pub(crate) struct Choice {
    index: usize,
    slot: Slot,
}

impl Choice {
    pub(crate) fn desk(&self) -> &Desk {
        self.slot.desk()
    }
}

impl Replicas {
    pub(super) fn new(replicas: Vec<Replica>) -> Self {
        Self { replicas, choosing: Mutex::default() }
    }

    pub(crate) fn desks(&self) -> impl ExactSizeIterator<Item = &Desk> {
        self.replicas.iter().map(|replica| &*replica.desk)
    }

    /// Calls one kernel. `held` gets a share of its slot, which the caller keeps until it has dealt
    /// with the result; the `Call` has the other.
    pub(crate) async fn call(
        &self,
        mut call: Call,
        held: &mut Option<SlotShare>,
    ) -> anyhow::Result<Reply> {
        let is_ours = |choice: &Choice| {
            self.replicas.get(choice.index).is_some_and(|own| choice.slot.is_at(&own.desk))
        };
        let mut reserved = call.take_choice().filter(is_ours);
        let Choice { index, mut slot } = loop {
            let mut choice = reserved.take().map_or_else(|| self.choose(&call, false), Ok)?;
            let replica = &self.replicas[choice.index];
            transfer::fetch_inputs(&mut call, |space| replica.can_read(space)).await?;
            if admit(&call, &mut choice).await? {
                break choice;
            }
        };
        // Work whose run ended just as its turn came must not reach the device.
        if call.has_ended() {
            return Err(Error::cancelled().into());
        }
        let replica = &self.replicas[index];
        if replica.desk.foresight != Foresight::None {
            slot.start_timing(Size::of(&call));
        }
        if call.lease().has_turns() {
            slot.turn = call.mailbox().taken_turn();
        }
        slot.span = Span::call(&call, Some(&replica.desk.device.name));
        let attempt = call.attempt_at(index);
        let instance = replica.least_busy_copy();
        let [ours, theirs] = slot.begin(&instance.calls, &mut call.mailbox().slot_cell.lock());
        let ours = held.insert(ours);
        call.hold(theirs);
        let reply = replica.desk.device.unless_lost(instance.kernel.call(call)).await;
        attempt.end(matches!(reply, Ok(Ok(_))));
        let reply = reply??;
        if replica.desk.foresight != Foresight::None {
            ours.note_success();
        }
        Ok(reply)
    }

    /// Waits for a slot, for a call that may come to share it.
    pub(crate) async fn reserve(&self, call: &Call) -> Result<Choice> {
        loop {
            let mut choice = self.choose(call, true)?;
            if admit(call, &mut choice).await? {
                return Ok(choice);
            }
        }
    }

    /// Whether `call` could have been sent where `choice` is.
    pub(crate) fn suits(&self, choice: &Choice, call: &Call) -> bool {
        let best = self.healthy().map(|index| self.tier(index, call)).min();
        choice.index < self.replicas.len() && best == Some(self.tier(choice.index, call))
    }

    fn healthy(&self) -> impl Iterator<Item = usize> {
        (0..self.replicas.len()).filter(|&index| self.replicas[index].desk.is_healthy())
    }

    /// Devices that have failed the call least, then the node's own, then the run's pinned one.
    fn tier(&self, index: usize, call: &Call) -> (usize, bool, bool) {
        let own = self.desks().filter(|desk| !desk.is_fallback).count();
        let lane = (own > 1).then(|| call.lease().lane()).flatten();
        let is_pinned = lane.is_some_and(|lane| lane % own == index);
        (call.failures_at(index), self.replicas[index].desk.is_fallback, !is_pinned)
    }

    /// Within a tier: by whether the call would be in time, by where its inputs are, by fewest
    /// outstanding calls, and then the least recently used.
    fn choose(&self, call: &Call, may_share: bool) -> Result<Choice> {
        let _choosing = (self.replicas.len() > 1).then(|| self.choosing.lock());
        let rank = |&index: &usize| {
            let Replica { desk, own, .. } = &self.replicas[index];
            let nearby = own.as_ref().map_or(0, |own| transfer::elements_in(call, own));
            let load = (desk.device.outstanding(), desk.device.last_used());
            (self.tier(index, call), check_in_time(desk, call).is_err(), Reverse(nearby), load)
        };
        // If all are lost, the first stands for them.
        let chosen = (self.replicas.len() > 1).then(|| self.healthy().min_by_key(rank)).flatten();
        let index = chosen.unwrap_or(0);
        let desk = &self.replicas[index].desk;
        desk.device.health.fault().filter(|_| chosen.is_none()).map_or(Ok(()), Err)?;

        call.note_queued_at(index);
        let due = check_in_time(desk, call)?;
        let mut slot = Slot::join(desk);
        if desk.foresight == Foresight::Refuses {
            slot.book(call.size(), call.priority(), may_share, due);
        }
        Ok(Choice { index, slot })
    }
}

/// `None` unless the call may be refused for it.
fn outlook(desk: &Desk, call: &Call) -> Option<Outlook> {
    let may_refuse = desk.foresight == Foresight::Refuses && call.lease().may_be_refused();
    let (left, now) = (may_refuse.then(|| call.time_left())??, Instant::now());
    Some(Outlook { cost: desk.at_least(call.size(), now), left, priority: call.priority(), now })
}

fn check_in_time(desk: &Desk, call: &Call) -> Result<Option<Instant>> {
    outlook(desk, call).map_or(Ok(None), |outlook| desk.check_in_time(outlook, Stage::Device))
}

/// Waits for the slot. `false` if the device is lost first: it has never seen the call, which is
/// safe to send elsewhere.
async fn admit(call: &Call, Choice { slot, .. }: &mut Choice) -> Result<bool> {
    let _queued = Counted::new(&call.mailbox().queued);
    let Some(has_waited) = slot.admit(call.priority()).await else { return Ok(false) };
    match has_waited.then(|| outlook(slot.desk(), call)).flatten() {
        Some(Outlook { cost, left, .. }) if cost >= left => Err(slot.desk().too_busy(left)),
        _ => Ok(true),
    }
}

impl Replica {
    fn can_read(&self, space: &MemorySpace) -> bool {
        self.own.iter().chain(&self.peers).any(|known| known == space)
    }

    /// Among equals, each in turn.
    fn least_busy_copy(&self) -> &Instance {
        let count = self.copies.len();
        let first = if count > 1 { self.turn.fetch_add(1, Relaxed) % count } else { 0 };
        let in_turn = self.copies[first..].iter().chain(&self.copies[..first]);
        in_turn.min_by_key(|copy| Arc::weak_count(&copy.calls)).unwrap_or(&self.copies[0])
    }
}
