//! One call, while its work is enqueued.

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::CudaStream;
use fanin::{Call, DType, Element};
use smallvec::SmallVec;

use crate::driver::{Address, Function, RawStream};
use crate::gpu::Gpu;
use crate::inputs::Source;
use crate::memory::Block;
use crate::resident::Allocation;
use crate::{Input, Launch, Output};

/// A [closure](crate::closure)'s view of one call: its stream, its inputs on the GPU, and memory.
///
/// All of it is valid for work that the closure enqueues on [`Work::stream`], and for nothing else. Giving an
/// [`Input`] or an [`Output`] to another stream fails the call.
pub struct Work<'a> {
    gpu: &'a Gpu,
    pub(crate) raw: &'a dyn RawStream,
    call: &'a Call,
    /// `None` for a Rust value.
    inputs: SmallVec<[Option<Address>; 4]>,
    memory: RefCell<WorkMemory>,
}

/// What must live until the work has ended.
#[derive(Default)]
pub(crate) struct WorkMemory {
    pub(crate) outputs: SmallVec<[Allocation; 1]>,
    scratch: Vec<Arc<Block>>,
}

impl<'a> Work<'a> {
    pub(crate) fn new(gpu: &'a Gpu, raw: &'a dyn RawStream, call: &'a Call) -> Self {
        Self { gpu, raw, call, inputs: SmallVec::new(), memory: RefCell::default() }
    }

    /// Enqueues the copy that the next input needs, if any.
    ///
    /// # Safety
    /// What `source` names is written before this in the stream, and lives until the work has ended.
    pub(crate) unsafe fn bring(&mut self, source: &Source) -> Result<()> {
        let copy = |from, bytes, count: &AtomicU64| {
            let block = self.gpu.shared.device_memory.take(bytes)?;
            let to = self.memory.borrow_mut().scratch.push_mut(Arc::new(block)).address;
            count.fetch_add(1, Relaxed);
            // SAFETY: the caller's promise, and the new block is this work's alone.
            unsafe { self.raw.copy(to, from, bytes) }.map(|()| to)
        };
        let address = match *source {
            Source::Value => None,
            Source::Here(address) => Some(address),
            Source::Host { from, bytes, .. } => Some(copy(from, bytes, &self.gpu.uploads)?),
            Source::Peer { from, bytes } => Some(copy(from, bytes, &self.gpu.peer_copies)?),
        };
        self.inputs.push(address);
        Ok(())
    }

    pub(crate) fn into_memory(self) -> WorkMemory {
        self.memory.into_inner()
    }

    /// The call, for its inputs' shapes, its Rust values and its context.
    pub fn call(&self) -> &'a Call {
        self.call
    }

    /// The stream on which to enqueue. Do not wait for it: this runs on a Tokio worker.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.raw.cudarc().expect("only a simulated stream is not cudarc's")
    }

    /// The tensor at `index`, on the GPU.
    ///
    /// # Errors
    /// If there is no such input, or it is not a tensor of `T`s.
    pub fn input<T: Element>(&self, index: usize) -> Result<Input<'_, T>> {
        let tensor = self.call.input(index)?;
        ensure!(tensor.dtype() == T::DTYPE, "input {index}: expected {}, got {tensor}", T::DTYPE);
        let address = self.inputs[index].context("a tensor has an address")?;
        Ok(Input::new(self.raw, address, tensor))
    }

    /// Adds a tensor of zeros to the node's outputs.
    ///
    /// # Errors
    /// [`OutOfMemory`](fanin::ErrorKind::OutOfMemory) if the GPU has no room.
    pub fn output<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Output<'_, T>> {
        let address = self.add_output(T::DTYPE, shape.as_ref(), true)?;
        Ok(Output::new(self.raw, address, shape.as_ref().iter().product()))
    }

    /// As [`Work::output`], without the launch that zeroes it.
    ///
    /// # Safety
    /// The work must write every element before it reads it. What it leaves is another request's data.
    pub unsafe fn unzeroed_output<T: Element>(
        &self,
        shape: impl AsRef<[usize]>,
    ) -> Result<Output<'_, T>> {
        let address = self.add_output(T::DTYPE, shape.as_ref(), false)?;
        Ok(Output::new(self.raw, address, shape.as_ref().iter().product()))
    }

    /// Zeros that last until the work has ended, and are no output.
    ///
    /// # Errors
    /// As [`Work::output`].
    pub fn scratch<T: Element>(&self, len: usize) -> Result<Output<'_, T>> {
        let Allocation { block, bytes, .. } = Allocation::new(self.gpu, T::DTYPE, &[len])?;
        let address = self.memory.borrow_mut().scratch.push_mut(block).address;
        // SAFETY: the block is this work's alone.
        unsafe { self.raw.zero(address, bytes) }?;
        Ok(Output::new(self.raw, address, len))
    }

    fn add_output(&self, dtype: DType, shape: &[usize], is_zeroed: bool) -> Result<Address> {
        let output = Allocation::new(self.gpu, dtype, shape)?;
        let (address, bytes) = (output.block.address, output.bytes);
        self.memory.borrow_mut().outputs.push(output);
        if is_zeroed {
            // SAFETY: the block is this work's alone.
            unsafe { self.raw.zero(address, bytes) }?;
        }
        Ok(address)
    }

    /// # Safety
    /// As [`crate::kernel`], and `function` lives until the work has ended.
    pub(crate) unsafe fn launch(&self, function: &Function, mut launch: Launch) -> Result<()> {
        let mut addresses: SmallVec<[Address; 8]> = self.inputs.iter().flatten().copied().collect();
        for (dtype, shape) in &launch.outputs {
            addresses.push(self.add_output(*dtype, shape, !launch.fills_outputs)?);
        }
        let (x, y, z) = launch.shape.grid_dim;
        if [x, y, z].contains(&0) {
            return Ok(());
        }
        let pointers = addresses.iter_mut().map(|address| (&raw mut *address).cast());
        let scalars = launch.scalars.iter_mut().map(|scalar| (&raw mut *scalar).cast());
        let mut arguments: SmallVec<[*mut c_void; 16]> = pointers.chain(scalars).collect();
        // SAFETY: the caller's promise.
        let launched = unsafe { self.raw.launch(function, launch.shape, &mut arguments) };
        launched.map_err(|cause| anyhow!("cannot launch {launch:?}: {cause}"))
    }
}

impl fmt::Debug for Work<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Work").field(self.call).finish()
    }
}
