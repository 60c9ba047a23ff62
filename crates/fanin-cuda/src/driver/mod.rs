//! The seam: every call of the CUDA driver is behind these two traits, which tests simulate.

mod compile;
mod discover;
mod native;
mod nvrtc;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use anyhow::Result;
use cudarc::cublas::CudaBlas;
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig};
pub use discover::{GpuInfo, gpus};
pub(crate) use native::Native;

use crate::Code;

/// CUDA has one address space for the host and all GPUs.
pub(crate) type Address = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Device,
    Pinned,
}

/// Lives as long as its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Event(pub(crate) usize);

pub(crate) struct Function {
    pub(crate) handle: usize,
    /// Dropping it unloads the code, which may wait for the GPU.
    pub(crate) _module: Box<dyn Any + Send + Sync>,
}

/// One GPU.
pub(crate) trait Driver: Send + Sync + 'static {
    fn info(&self) -> &GpuInfo;

    /// `None` if there is no room.
    fn alloc(&self, memory: Memory, bytes: usize) -> Result<Option<Address>>;

    /// May wait for the GPU.
    ///
    /// # Safety
    /// `address` is from `alloc`, and nothing uses it now or later.
    unsafe fn free(&self, memory: Memory, address: Address);

    fn stream(&self) -> Result<Box<dyn RawStream>>;

    fn event(&self) -> Result<Event>;

    /// Whether the work before the event's last recording has ended. An error is fatal.
    fn is_reached(&self, event: Event) -> Result<bool>;

    /// Blocks until the GPU touches no memory any more.
    fn quiesce(&self);

    /// Blocks.
    fn load(&self, code: &Code) -> Result<Function>;

    /// Whether this GPU can now read `peer`'s memory.
    fn connect(&self, peer: &dyn Driver) -> Result<bool>;

    fn context(&self) -> Option<&Arc<CudaContext>>;
}

/// A queue of work that the GPU does in order. No method waits for it.
pub(crate) trait RawStream: Send + Sync + 'static {
    /// Makes its context this thread's, in which libraries such as cuDNN then work.
    fn bind(&self) -> Result<()>;

    fn record(&self, event: Event) -> Result<()>;

    /// Holds later work until the event's recording as of now is reached. It may be another GPU's.
    fn wait(&self, event: Event) -> Result<()>;

    /// Blocks if either side is host memory that is not pinned.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended, and nothing else uses `to` or writes `from`.
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// # Safety
    /// As for the target of `copy`.
    unsafe fn zero(&self, at: Address, bytes: usize) -> Result<()>;

    /// # Safety
    /// `arguments` point to the function's parameters, and it and all that it touches stay valid until
    /// it has ended.
    unsafe fn launch(
        &self,
        function: &Function,
        shape: LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<()>;

    fn cudarc(&self) -> Option<&Arc<CudaStream>>;

    /// Makes the stream's cuBLAS handle on first use, which blocks.
    fn with_blas(&self, body: &mut dyn FnMut(&CudaBlas) -> Result<()>) -> Result<()>;
}
