//! The last steps before a kernel: which replica, its inputs' memory, and a slot on its device.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::future::{select_all, try_join_all};
use parking_lot::Mutex;

use super::replica::Copies;
use super::slot::Slot;
use super::{DeviceBinding, Replica, SlotHolder};
use crate::observe::Probes;
use crate::{Call, Data, Error, Kernel, MemorySpace, Reply, Result, Tensor};

/// A node's kernels, on each device that may run it.
pub(crate) struct Replicas {
    replicas: Vec<Replica>,
    /// Keeps two calls from both finding the same device idle.
    choosing: Mutex<()>,
}

/// A replica, and a call's claim on its device.
pub(crate) struct Choice {
    index: usize,
    pub(crate) slot: Slot,
}

impl Replicas {
    pub(crate) fn new(replicas: Vec<Replica>) -> Self {
        Self { replicas, choosing: Mutex::default() }
    }

    pub(crate) fn bindings(&self) -> impl Iterator<Item = &Arc<DeviceBinding>> {
        self.replicas.iter().map(|replica| &replica.binding)
    }

    /// Those that can take a call now, with their positions.
    pub(crate) fn usable(&self) -> impl Iterator<Item = (usize, &DeviceBinding)> {
        let usable = self.replicas.iter().enumerate().filter(|(_, replica)| replica.is_usable());
        usable.map(|(index, replica)| (index, &*replica.binding))
    }

    /// The only kernel, if it is an async closure that needs no slot and `call` needs nothing from one either.
    pub(crate) fn inline_kernel(&self, call: &Call) -> Option<(&dyn Kernel, &DeviceBinding)> {
        let [only] = &self.replicas[..] else { return None };
        let binding = &*only.binding;
        let is_plain = || call.is_on_host() && call.run_handle().turn(call.node_id()).is_none();
        (binding.is_inline() && !binding.is_timed() && is_plain())
            .then_some((&**only.copies()?.first(), binding))
    }

    /// Calls one kernel. `holder` gets half of its slot, to keep until the result is dealt with.
    pub(crate) async fn call(&self, mut call: Call, holder: &SlotHolder) -> anyhow::Result<Reply> {
        let mut reserved = call.take_reservation().filter(|choice| self.owns(choice));
        let (Choice { index, mut slot }, copies) = loop {
            let mut choice = match reserved.take() {
                Some(choice) => choice,
                None => self.choose(&call, false).await?,
            };
            let copies = self.replicas[choice.index].copies().expect("a chosen replica is loaded");
            download_inputs(&mut call, copies).await?;
            if choice.slot.admit(&call).await? {
                break (choice, copies);
            }
        };
        // Work whose run ended just as its turn came must not reach the device.
        if call.is_cancelled() {
            return Err(Error::cancelled().into());
        }
        let (copy, binding) = (copies.least_busy(), &self.replicas[index].binding);
        slot.begin(&call, &copy.calls);
        call.hold(holder.hold(slot));
        let attempt = call.attempt_at(index);
        let reply =
            binding.device.unless(binding.device.health.failed(), copy.kernel.call(call)).await;
        let has_succeeded = matches!(reply, Ok(Ok(_)));
        attempt.end(has_succeeded);
        if has_succeeded && binding.is_timed() {
            holder.note_success();
        }
        reply?
    }

    /// Waits for a slot, for a call that may come to share it. `is_partial` says that too few calls wait to fill a batch.
    pub(crate) async fn reserve(&self, call: &Call, is_partial: bool) -> Result<Choice> {
        loop {
            let mut choice = self.choose(call, true).await?;
            let may_go = !is_partial || choice.slot.admit_partial(call).await;
            if may_go && choice.slot.admit(call).await? {
                return Ok(choice);
            }
        }
    }

    /// Whether `call` could have been sent where `choice` is.
    pub(crate) fn suits(&self, choice: &Choice, call: &Call) -> bool {
        let best = self.usable().map(|(index, _)| self.tier(index, call)).min();
        self.owns(choice) && best == Some(self.tier(choice.index, call))
    }

    fn owns(&self, choice: &Choice) -> bool {
        self.replicas
            .get(choice.index)
            .is_some_and(|own| Arc::ptr_eq(&own.binding, &choice.slot.binding))
    }

    async fn choose(&self, call: &Call, may_share: bool) -> Result<Choice> {
        loop {
            let loads: Vec<_> = self.replicas.iter().filter_map(|it| it.catch_up(call)).collect();
            if let Some(choice) = self.choose_usable(call, may_share) {
                return choice;
            }
            if !loads.is_empty() {
                select_all(loads).await;
                // If all are lost, the first stands for them.
            } else if let Some(fault) =
                self.bindings().map(|it| it.fault()).reduce(|first, next| next.and(first)).flatten()
            {
                return Err(fault);
            }
        }
    }

    /// Within a tier: by whether the call would be in time, by where its inputs are, by fewest outstanding calls, and
    /// then the least recently used.
    fn choose_usable(&self, call: &Call, may_share: bool) -> Option<Result<Choice>> {
        let rank = |&(index, binding): &(usize, &DeviceBinding)| {
            let space = self.replicas[index].copies().and_then(|copies| copies.own.as_ref());
            let nearby = space.map_or(0, |space| elements_in(call, space));
            let load = (binding.device.outstanding(), binding.device.last_used());
            (self.tier(index, call), binding.check_call(call).is_err(), Reverse(nearby), load)
        };
        let choosing = (self.replicas.len() > 1).then(|| self.choosing.lock());
        let (index, _) =
            if choosing.is_some() { self.usable().min_by_key(rank) } else { self.usable().next() }?;
        call.note_queued_at(index);
        Some(
            Slot::new(&self.replicas[index].binding, call, may_share)
                .map(|slot| Choice { index, slot }),
        )
    }

    /// Devices that have failed the call least, then the node's own, then the one that the run keeps to.
    fn tier(&self, index: usize, call: &Call) -> (usize, bool, bool) {
        let own = self.bindings().filter(|binding| !binding.is_fallback).count();
        let is_assigned =
            own > 1 && call.run_handle().replica_set().is_some_and(|set| set % own == index);
        (call.failures_at(index), self.replicas[index].binding.is_fallback, !is_assigned)
    }
}

/// Replaces each input that is neither on the host nor readable where it is with its download.
async fn download_inputs(call: &mut Call, copies: &Copies) -> Result<()> {
    let is_remote = |data: &Data| data.space().is_some_and(|space| !copies.can_read(space));
    if call.inputs_mut().iter().flatten().any(is_remote) {
        let _copying = call.probes().map(Probes::download_inputs);
        let remote = call.inputs_mut().iter_mut().flatten().filter(|data| is_remote(data));
        // Boxed, to keep every call's future small.
        Box::pin(try_join_all(remote.map(Data::download))).await?;
    }
    Ok(())
}

/// How many elements of the call's inputs are in `space`.
fn elements_in(call: &Call, space: &MemorySpace) -> usize {
    let tensors = (0..call.input_count()).filter_map(|index| call.input(index).ok());
    tensors.filter(|tensor| tensor.space() == Some(space)).map(Tensor::len).sum()
}
