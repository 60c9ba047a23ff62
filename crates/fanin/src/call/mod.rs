mod derive;
mod early;
mod terms;
mod trail;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fanin_pool::{Pool, Proven};

use self::derive::Layered;
use crate::device::SlotShare;
use crate::engine::{Lease, Mailbox, Span};
use crate::error::error;
use crate::graph::NodeId;
use crate::input_list::InputList;
use crate::trace::Phase;
use crate::{DType, Data, Error, MemoryBudget, Result, Tensor, TensorMut, Type};

/// One node's work for one run: its inputs, and its view of the run.
///
/// A `Call` is the work's claim on its buffers, its device slot and its run. While it exists the
/// slot is busy, a successful run does not answer, and shutdown waits. So move it to wherever the
/// work happens, and never keep it afterwards.
pub struct Call {
    // Dropped in this order, so that a run that has answered holds no buffer and no slot.
    inputs: InputList,
    slot: Option<SlotShare>,
    claim: Claim,
}

struct Claim {
    layered: Option<Box<Layered>>,
    lease: Proven<Arc<Lease>>,
    node: NodeId,
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let mailbox = self.lease.state().mailbox(self.node);
        match self.layered {
            None => mailbox.call_dropped(),
            Some(_) => _ = mailbox.layered_calls.fetch_sub(1, Relaxed),
        }
    }
}

impl Call {
    #[inline]
    pub(crate) fn new(lease: Arc<Lease>, node: NodeId, inputs: InputList) -> Self {
        lease.state().mailbox(node).call_made();
        Self { inputs, slot: None, claim: Claim { layered: None, lease: Proven::new(lease), node } }
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.claim.lease
    }

    pub(crate) fn node_id(&self) -> NodeId {
        self.claim.node
    }

    pub(crate) fn inputs_mut(&mut self) -> &mut InputList {
        &mut self.inputs
    }

    pub(crate) fn hold(&mut self, slot: SlotShare) {
        self.slot = Some(slot);
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        self.claim.lease.state().mailbox(self.claim.node)
    }

    /// How many inputs the node has, taken ones included.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// Whether the input at `index` is here: it is not absent, and has not been taken.
    pub fn has_input(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(Option::is_some)
    }

    /// How much work the call is: the elements of its tensors and the bytes of their strings, without
    /// the graph's constants. Costs are measured by it.
    pub fn size(&self) -> usize {
        let Claim { lease, node, .. } = &self.claim;
        let inputs = self.inputs.iter().enumerate();
        let own = inputs.filter(|&(index, _)| !lease.plan.is_constant(*node, index));
        own.filter_map(|(_, input)| input.as_ref()).map(Data::size).sum()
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
        self.inputs.get(index).and_then(Option::as_ref).ok_or_else(|| self.absent(index))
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
        let Claim { layered, lease, node } = &self.claim;
        let is_original = layered.as_ref().is_none_or(|layered| layered.is_original);
        lease.alloc_output(*node, index, dtype, shape.as_ref(), is_original)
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
        self.claim.lease.alloc_input(self.claim.node, index, dtype, shape.as_ref())
    }

    /// The executor's budget of host memory, from which to [reserve](MemoryBudget::reserve) what the
    /// work needs beside its outputs.
    pub fn memory(&self) -> &MemoryBudget {
        &self.claim.lease.plan.executor.memory
    }

    /// The compute pool, on which blocking closures run. They can split a loop over its threads with
    /// [`Pool::parallel_for`], and async ones with [`Pool::parallel_for_async`]. Under
    /// [`use_spawn_blocking`](crate::ExecutorBuilder::use_spawn_blocking) closures run elsewhere, and
    /// a paused clock waits for a loop on this pool only while a blocking closure does.
    ///
    /// # Errors
    /// If this starts the pool, and the OS refuses a thread.
    pub fn pool(&self) -> Result<&Pool> {
        let pool = self.claim.lease.plan.executor.compute_pool();
        pool.map_err(|cause| error!(KernelFailed, "cannot start the compute pool: {cause}"))
    }

    /// Marks the time until the result is dropped in the run's [traces](crate::trace), from any thread. It
    /// costs next to nothing if there are none.
    pub fn span(&self, name: &str) -> Span {
        Span::named(self, Phase::Custom, name)
    }

    /// As [`Call::span`], for a device's own copy, which then does not count as computing.
    pub fn copy_span(&self, name: &str) -> Span {
        Span::named(self, Phase::Copy, name)
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.claim.lease.plan.graph.node(self.claim.node).name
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
    error!(KernelFailed, "input {index}: expected {}, got {}", Type::of::<T>(), data.ty())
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
