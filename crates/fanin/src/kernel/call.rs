//! A call's inputs and buffers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fanin_pool::Pool;

use super::derive::Layered;
use super::{Allocation, NodeActivity, NodeInfo, Resources, RunHandle};
use crate::base::{InputList, NodeId, error};
use crate::limit::{Hold, Resource};
use crate::observe::{Counter, Probes, Series};
use crate::trace::{Phase, Span};
use crate::{DType, Data, Error, MemoryBudget, Result, Tensor, TensorMut, Type};

/// One node's work for one run: its inputs, and its view of the run.
///
/// A `Call` is the work's claim on its buffers, its device slot and its run. While it exists the
/// slot is busy, a successful run does not answer, and shutdown waits. So move it to wherever the
/// work happens, and never keep it afterwards.
pub struct Call {
    // Dropped in this order, so that a run that has answered holds no buffer and no slot.
    pub(super) inputs: InputList,
    pub(super) slot: Option<SlotShare>,
    pub(super) claim: Claim,
}

/// A call's share of its run, which also counts it among its node's calls.
pub(super) struct Claim {
    pub(super) layered: Option<Box<Layered>>,
    pub(super) run: Arc<dyn RunHandle>,
    pub(super) node: NodeId,
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let activity = self.run.activity(self.node);
        match self.layered {
            None => activity.has_call.store(false, Relaxed),
            Some(_) => _ = activity.layered_calls.fetch_sub(1, Relaxed),
        }
    }
}

/// A device's slot that both a call and its kernel's future hold, as either may end first: a closure can drop its
/// call and work on, and a thread can outlast a dropped future.
pub(crate) trait SharedSlot: Send + Sync {
    /// Called once by each of the two. The second frees the slot.
    fn release(&self);

    /// The device's slots, if others have to wait for them.
    fn resource(&self) -> Option<Arc<Resource>>;
}

/// The call's half of a [`SharedSlot`].
pub(crate) struct SlotShare(pub(crate) Arc<dyn SharedSlot>);

impl Drop for SlotShare {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl Call {
    #[inline(always)]
    pub(crate) fn new<R: RunHandle>(run: Arc<R>, node: NodeId, inputs: InputList) -> Self {
        run.activity(node).has_call.store(true, Relaxed);
        Self { inputs, slot: None, claim: Claim { layered: None, run, node } }
    }

    pub(crate) fn run_handle(&self) -> &Arc<dyn RunHandle> {
        &self.claim.run
    }

    pub(crate) fn resources(&self) -> &Resources {
        self.claim.run.resources()
    }

    pub(crate) fn node_id(&self) -> NodeId {
        self.claim.node
    }

    pub(super) fn node_info(&self) -> &NodeInfo {
        self.claim.run.node_info(self.claim.node)
    }

    pub(crate) fn activity(&self) -> &NodeActivity {
        self.claim.run.activity(self.claim.node)
    }

    pub(crate) fn inputs_mut(&mut self) -> &mut InputList {
        &mut self.inputs
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.inputs.is_on_host()
    }

    pub(crate) fn hold(&mut self, slot: SlotShare) {
        self.slot = Some(slot);
    }

    /// Its slot, if its device has a limited number.
    pub(crate) fn held_slot(&self) -> Option<Hold> {
        let slot = &self.slot.as_ref()?.0;
        Some((slot.resource()?, Arc::as_ptr(slot).addr()))
    }

    /// `None` unless some run that it serves is traced or measured.
    #[inline]
    pub(crate) fn probes(&self) -> Option<Probes> {
        let members = self.members();
        let mut probes = members.iter().filter_map(|it| it.params().probe.clone()).peekable();
        probes.peek()?;
        Some(Probes { probes: probes.collect(), node: self.claim.node, members: members.len() })
    }

    pub(crate) fn count(&self, counter: Counter, count: u64) {
        if let Some(probe) = &self.params().probe {
            probe.count(self.claim.node, counter, count);
        }
    }

    pub(crate) fn span_of(&self, phase: Phase, name: &str) -> Span {
        self.probes().map(|probes| probes.on_this_thread(phase, name)).unwrap_or_default()
    }

    /// How many inputs the node has, taken ones included.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// Whether the input at `index` is here: it is not absent, and has not been taken.
    pub fn has_input(&self, index: usize) -> bool {
        self.present(index).is_some()
    }

    /// If the input at `index` is absent because an [optional node](crate::graph::NodeBuilder::optional) has failed,
    /// that node's error.
    pub fn input_failure(&self, index: usize) -> Option<&Error> {
        self.inputs.get(index)?.as_ref()?.failure()
    }

    /// An input that is absent for a failure is kept, for its error.
    #[inline]
    fn present(&self, index: usize) -> Option<&Data> {
        self.inputs.get(index)?.as_ref().filter(|data| !data.is_absent())
    }

    /// How much work the call is: the elements of its tensors and the bytes of their strings, without
    /// the graph's constants, unless its node [states](crate::graph::NodeBuilder::work_size) another size. Costs are
    /// measured by it.
    pub fn size(&self) -> usize {
        self.stated_size().unwrap_or_else(|| self.elements())
    }

    /// Its size by its tensors, whatever its node states.
    pub(crate) fn elements(&self) -> usize {
        self.variable_inputs().map(Data::size).sum()
    }

    /// The inputs that are here, and are not the graph's constants.
    pub(super) fn variable_inputs(&self) -> impl Iterator<Item = &Data> {
        let (constants, inputs) =
            (&self.node_info().constant_inputs, self.inputs.iter().enumerate());
        let variable = inputs.filter(|(index, _)| constants.binary_search(index).is_err());
        variable.filter_map(|(_, input)| input.as_ref())
    }

    /// The tensor at `index`.
    ///
    /// # Errors
    /// If there is no such input, it has been taken, or it is not a tensor.
    #[inline]
    pub fn input(&self, index: usize) -> Result<&Tensor> {
        self.value(index)
    }

    /// Takes the tensor at `index`. For the last node to use it this is the only reference, so
    /// [`Tensor::try_into_mut`] succeeds and the node can work in place.
    ///
    /// # Errors
    /// As [`Call::input`].
    #[inline]
    pub fn take_input(&mut self, index: usize) -> Result<Tensor> {
        self.take_value(index)
    }

    /// The Rust value at `index`.
    ///
    /// # Errors
    /// If there is no such input, it has been taken, or it is not a `T`.
    #[inline]
    pub fn value<T: 'static>(&self, index: usize) -> Result<&T> {
        let data = self.data(index)?;
        data.get().ok_or_else(|| wrong_type::<T>(index, data))
    }

    /// Takes the Rust value at `index`, cloning it if another node still needs it.
    ///
    /// # Errors
    /// As [`Call::value`].
    #[inline]
    pub fn take_value<T: Clone + Send + Sync + 'static>(&mut self, index: usize) -> Result<T> {
        self.take_as::<T, _>(index, Data::into_value)
    }

    /// The input at `index`, whatever its type.
    ///
    /// # Errors
    /// If there is no such input, or it has been taken.
    #[inline]
    pub fn data(&self, index: usize) -> Result<&Data> {
        self.present(index).ok_or_else(|| self.absent(index))
    }

    #[inline]
    pub(crate) fn take_as<T: 'static, R>(
        &mut self,
        index: usize,
        convert: impl FnOnce(Data) -> Result<R, Data>,
    ) -> Result<R> {
        let data = self.inputs.get_mut(index).and_then(Option::take);
        convert(data.ok_or_else(|| self.absent(index))?)
            .map_err(|data| wrong_type::<T>(index, self.inputs[index].insert(data)))
    }

    /// Zeroed memory for the output at `index`, to fill and return in the reply. It is the
    /// caller's own buffer if the request gave one, then [memory](crate::Device::alloc_host) of a
    /// device that reads it, and otherwise comes from the executor's pool. From 1 MiB, it counts
    /// against the [memory budget](Call::memory) until the tensor is dropped.
    ///
    /// # Errors
    /// As [`MemoryBudget::hold_buffer`] if the budget or the system has no room for it.
    /// Also if the size overflows, or the caller's buffer is of another type or too small.
    pub fn alloc_output(
        &self,
        index: usize,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorMut> {
        let Claim { layered, run, node } = &self.claim;
        let may_be_callers = layered.as_ref().is_none_or(|layered| layered.is_original);
        run.alloc(*node, Allocation::Output { index, may_be_callers }, dtype, shape.as_ref())
    }

    /// Zeroed memory for a layer to put in place of the input at `index`, from the node's device if that
    /// supplies some.
    ///
    /// # Errors
    /// As [`MemoryBudget::hold_buffer`] if the budget or the system has no room for it.
    /// Also if the size overflows.
    pub fn alloc_input(
        &self,
        index: usize,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorMut> {
        self.claim.run.alloc(self.claim.node, Allocation::Input(index), dtype, shape.as_ref())
    }

    /// The executor's budget of host memory, from which to [reserve](MemoryBudget::reserve) what the
    /// work needs beside its outputs.
    pub fn memory(&self) -> &MemoryBudget {
        &self.resources().memory
    }

    /// The compute pool, on which blocking closures run. They can split a loop over its threads with
    /// [`Pool::parallel_for`], and async ones with [`Pool::parallel_for_async`]. Under
    /// [`use_spawn_blocking`](crate::ExecutorBuilder::use_spawn_blocking) closures run elsewhere, and
    /// a paused clock waits for a loop on this pool only while a blocking closure does.
    ///
    /// # Errors
    /// If this starts the pool, and the OS refuses a thread.
    pub fn pool(&self) -> Result<&Pool> {
        let pool = self.resources().compute_pool.get();
        pool.map_err(|cause| error!(KernelFailed, "cannot start the compute pool: {cause}"))
    }

    /// Marks the time until the result is dropped in the run's [traces](crate::trace), from any thread. It
    /// costs next to nothing if there are none.
    pub fn span(&self, name: &str) -> Span {
        self.span_of(Phase::Custom, name)
    }

    /// As [`Call::span`], for a device's own copy, which then does not count as computing.
    pub fn copy_span(&self, name: &str) -> Span {
        self.span_of(Phase::Copy, name)
    }

    /// Records `value` in a series of the kernel's own, if the executor [measures](crate::ExecutorBuilder::measure).
    pub fn record(&self, series: &'static Series, value: u64) {
        if let Some(probe) = &self.params().probe {
            probe.record_custom(self.claim.node, series, value);
        }
    }

    /// As [`Call::record`], for a series of [seconds](Series::seconds).
    pub fn record_time(&self, series: &'static Series, time: Duration) {
        self.record(series, time.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.node_info().name
    }

    #[cold]
    fn absent(&self, index: usize) -> Error {
        match self.inputs.len() {
            count if index < count => {
                error!(KernelFailed, "input {index} is absent, or has been taken already")
            }
            count => error!(KernelFailed, "there is no input {index}: the node has {count}"),
        }
    }
}

#[cold]
fn wrong_type<T: 'static>(index: usize, data: &Data) -> Error {
    match data.is_absent() {
        true => error!(KernelFailed, "input {index} is absent"),
        false => {
            error!(KernelFailed, "input {index}: expected {}, got {}", Type::of::<T>(), data.ty())
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("node", &self.node())
            .field("run_id", &self.run_id())
            .field("inputs", &self.inputs)
            .finish_non_exhaustive()
    }
}
