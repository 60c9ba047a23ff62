use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use fanin_pool::Pool;
use tokio::time::Instant;

use crate::device::SlotShare;
use crate::engine::{Lease, Mailbox};
use crate::error::error;
use crate::graph::NodeId;
use crate::input_list::InputList;
use crate::{CancellationToken, DType, Data, Error, Result, RunId, Tensor, TensorMut, Type};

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
    lease: Arc<Lease>,
    node: NodeId,
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        self.lease.state().mailbox(self.node).call_dropped();
    }
}

impl Call {
    #[inline]
    pub(crate) fn new(lease: Arc<Lease>, node: NodeId, inputs: InputList) -> Self {
        lease.state().mailbox(node).call_made();
        Self { inputs, slot: None, claim: Claim { lease, node } }
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.claim.lease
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

    /// As `is_cancelled`, on the run's own runtime.
    pub(crate) fn has_ended(&self) -> bool {
        self.claim.lease.has_ended()
    }

    /// How many inputs the node has, taken ones included.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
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
    /// device that reads it, and otherwise comes from the executor's pool.
    ///
    /// # Errors
    /// If the size overflows, memory runs out, or the caller's buffer is of another type or too
    /// small.
    pub fn alloc_output(
        &self,
        index: usize,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorMut> {
        self.claim.lease.alloc_output(self.claim.node, index, dtype, shape.as_ref())
    }

    /// The `T` that the request attached with [`Request::context`](crate::Request::context).
    ///
    /// # Errors
    /// If it attached none.
    pub fn context<T: 'static>(&self) -> Result<&T> {
        let found = self.claim.lease.context.iter().rev().find_map(Data::get);
        found.ok_or_else(|| {
            error!(InvalidInput, "the request has no context of type {}", type_name::<T>())
        })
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

    /// The run's id.
    pub fn run_id(&self) -> RunId {
        self.claim.lease.id
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.claim.lease.plan.graph.node(self.claim.node).name
    }

    /// When the run expires, if it does.
    pub fn deadline(&self) -> Option<Instant> {
        self.claim.lease.deadline
    }

    /// Whether the run has failed, expired or been cancelled, so that nobody wants this result.
    /// Cheap enough for a loop, on any thread.
    pub fn is_cancelled(&self) -> bool {
        self.claim.lease.has_ended_from_any_thread()
    }

    /// A token that fires when the run fails, expires or is cancelled, for work that outlives the
    /// kernel's future. Cancelling it cancels the run.
    pub fn cancellation(&self) -> &CancellationToken {
        self.claim.lease.share_token()
    }

    #[cold]
    fn absent(&self, index: usize) -> Error {
        match self.inputs.len() {
            count if index < count => error!(KernelFailed, "input {index} has been taken already"),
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
