//! The last steps before a kernel: which replica, its inputs' memory, and a slot on its device.

use std::cmp::Reverse;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{Either, select};
use parking_lot::Mutex;

use super::mailbox::Raised;
use super::transfer;
use crate::device::{Attached, Reservation, Slot, SlotShare};
use crate::{Call, Error, Kernel, MemorySpace, Reply, Result};

/// A node's kernels, on each device that may run it.
pub(super) struct Replicas {
    replicas: Vec<Replica>,
    /// Keeps two calls from both finding the same device idle.
    choosing: Mutex<()>,
}

pub(super) struct Replica {
    pub(super) device: Arc<Attached>,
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

impl Replicas {
    pub(super) fn new(replicas: Vec<Replica>) -> Self {
        Self { replicas, choosing: Mutex::default() }
    }

    /// Calls one kernel. `held` gets a share of its slot, which the caller keeps until it has dealt
    /// with the result; the `Call` has the other.
    pub(super) async fn call(
        &self,
        mut call: Call,
        held: &mut Option<SlotShare>,
    ) -> anyhow::Result<Reply> {
        let (replica, slot) = loop {
            let (replica, mut slot) = self.choose(&call)?;
            transfer::fetch_inputs(&mut call, |space| replica.can_read(space)).await?;
            let _queued = Raised::new(&call.mailbox().is_queued);
            // A call that a lost device has never seen is safe to send elsewhere.
            if unless_lost(&replica.device, slot.admit()).await.is_ok()
                && replica.device.health.fault().is_none()
            {
                break (replica, slot);
            }
        };
        // Work whose run ended just as its turn came must not reach the device.
        if call.has_ended() {
            return Err(Error::cancelled().into());
        }
        let instance = replica.least_busy_copy();
        let [ours, theirs] = slot.begin(&instance.calls, &mut call.mailbox().slot_cell.lock());
        *held = Some(ours);
        call.hold(theirs);
        unless_lost(&replica.device, instance.kernel.call(call)).await?
    }

    /// The run's pinned replica, if it has one. Otherwise by where the inputs are, then by fewest
    /// outstanding calls, then the least recently used.
    fn choose(&self, call: &Call) -> Result<(&Replica, Slot)> {
        let is_healthy = |replica: &&Replica| replica.device.health.fault().is_none();
        let _choosing = (self.replicas.len() > 1).then(|| self.choosing.lock());
        let lane = if self.replicas.len() > 1 { call.lease().lane() } else { Some(0) };
        let pinned = lane.map(|lane| &self.replicas[lane % self.replicas.len()]).filter(is_healthy);
        let rank = |replica: &&Replica| {
            let nearby = replica.own.as_ref().map_or(0, |own| transfer::elements_in(call, own));
            (Reverse(nearby), replica.device.outstanding(), replica.device.last_used())
        };
        let chosen = pinned.or_else(|| self.replicas.iter().filter(is_healthy).min_by_key(rank));
        // If all are lost, the first stands for them.
        let replica = chosen.unwrap_or(&self.replicas[0]);
        replica.device.health.fault().filter(|_| chosen.is_none()).map_or(Ok(()), Err)?;
        Ok((replica, Slot::join(&replica.device)))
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

/// The work is polled first, so that a device's own error for a call is the one reported.
async fn unless_lost<T>(device: &Attached, work: impl Future<Output = T>) -> Result<T> {
    match select(pin!(work), pin!(device.health.lost())).await {
        Either::Left((output, _)) => Ok(output),
        Either::Right((fault, _)) => Err(fault),
    }
}
