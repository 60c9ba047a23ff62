use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use fanin::{
    DType, Device, DeviceInfo, Kernel, LoadContext, MemorySpace, Program, TensorMut, async_trait,
};

use crate::driver::{Driver, Native};
use crate::gpu::Gpu;
use crate::loaded::Loaded;
use crate::memory::bytes_of;
use crate::{CudaBuilder, CudaStats, GpuInfo};

/// One GPU, as a [`Device`] and as a [`QueueFactory`](fanin::queue::QueueFactory). Clones are the same
/// device.
///
/// It uses the GPU's primary context, as other CUDA libraries in the process do. After a fault such as
/// an illegal address that context is lost for good: every call fails, and the device reports itself
/// unhealthy.
///
/// # Ordering
/// A node whose readers are all on this GPU replies as soon as its work is enqueued. The readers
/// follow on the same stream, or wait on an event. If the node's outputs take more than 1/256 of
/// the GPU's memory, it waits for its work instead, so that a chain does not hold all its outputs
/// at once. A node that batches has at most two partial batches enqueued.
///
/// # Threads and blocking
/// One thread polls the events. It spins for 200 µs after a call starts or ends, then polls every
/// 50 µs, and sleeps when no work is in flight.
///
/// A call blocks a Tokio worker only when the memory pools have no suitable buffer. The worker then
/// waits for the driver to allocate one or, if memory has run out, to free idle ones. Dropping the
/// last handle of an idle GPU blocks until the GPU has closed.
///
/// # Queues
/// Queues upload on a separate stream. Creating a queue of fixed shape preallocates buffers for up
/// to 64 batches, within [`CudaBuilder::max_idle_bytes`]. A dynamic queue allocates on demand.
#[derive(Clone)]
pub struct Cuda(pub(crate) Arc<Gpu>);

impl CudaBuilder {
    /// Opens the GPU with this number, counted from 0. This blocks for a fraction of a second.
    ///
    /// # Errors
    /// As [`gpus`](crate::gpus), or if there is no such GPU or it has no memory left.
    pub fn open(self, ordinal: usize) -> Result<Cuda> {
        self.start(Arc::new(Native::open(ordinal)?))
    }

    /// Opens every GPU, and [connects](Cuda::connect) those that allow it.
    ///
    /// # Errors
    /// As [`CudaBuilder::open`].
    pub fn open_all(self) -> Result<Vec<Cuda>> {
        let all = crate::gpus()?.into_iter().map(|gpu| self.clone().open(gpu.ordinal));
        let all = all.collect::<Result<Vec<_>>>()?;
        for reader in &all {
            all.iter().try_for_each(|peer| reader.connect(peer).map(drop))?;
        }
        Ok(all)
    }

    pub(crate) fn start(self, driver: Arc<dyn Driver>) -> Result<Cuda> {
        let streams = self.streams;
        ensure!((1..=128).contains(&streams), "streams must be from 1 to 128, not {streams}");
        Ok(Cuda(Arc::new(Gpu::start(driver, self)?)))
    }
}

impl Cuda {
    /// The default options.
    pub fn builder() -> CudaBuilder {
        CudaBuilder { streams: 7, slots: 64, max_idle_bytes: 1 << 30, max_pinned_bytes: 1 << 30 }
    }

    /// [`CudaBuilder::open`], with the default options.
    ///
    /// # Errors
    /// As that.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal)
    }

    /// Lets graphs that are loaded from now on copy `peer`'s tensors straight to this GPU, and returns
    /// whether the two allow it. Otherwise those cross the host.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn connect(&self, peer: &Self) -> Result<bool> {
        let is_connected = self.0.shared.driver.connect(&*peer.0.shared.driver)?;
        let mut peers = self.0.peers.lock();
        if is_connected && !peers.contains(peer.space()) {
            peers.push(peer.space().clone());
        }
        Ok(is_connected)
    }

    /// Zeroed host memory that the GPU copies several times faster, as for a queue's producer. Past
    /// [the limit](CudaBuilder::max_pinned_bytes) it is ordinary memory.
    ///
    /// # Errors
    /// If `shape` overflows or memory runs out.
    pub fn pinned(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Result<TensorMut> {
        let shape = shape.as_ref();
        Ok(self.alloc_host(dtype, shape).map_or_else(|| TensorMut::zeros(dtype, shape), Ok)?)
    }

    /// Which GPU it is.
    pub fn gpu(&self) -> &GpuInfo {
        self.0.shared.driver.info()
    }

    /// Its memory.
    pub fn space(&self) -> &MemorySpace {
        &self.0.space
    }

    /// Its context, in which to load what a [closure](crate::closure) will use.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.shared.driver.context().expect("only a simulated GPU is not cudarc's")
    }

    /// What it has done so far, and holds now.
    pub fn stats(&self) -> CudaStats {
        self.0.stats()
    }

    pub(crate) async fn free_idle_memory(&self) {
        let pools = [&self.0.shared.device_memory, &self.0.shared.pinned_memory].map(Arc::clone);
        _ = tokio::task::spawn_blocking(move || pools.iter().for_each(|it| it.trim_to(0))).await;
    }
}

#[async_trait]
impl Device for Cuda {
    fn info(&self) -> DeviceInfo {
        // One batch computes while the next is uploaded.
        DeviceInfo::new().slots(self.0.options.slots).partial_batches(2).memory(self.gpu().memory)
    }

    async fn load(&self, program: &Program, context: &LoadContext<'_>) -> Result<Arc<dyn Kernel>> {
        Ok(Arc::new(Loaded::new(&self.0, program, context).await?))
    }

    fn alloc_host(&self, dtype: DType, shape: &[usize]) -> Option<TensorMut> {
        let bytes = bytes_of(dtype, shape).ok().filter(|&bytes| self.0.can_lend_pinned(bytes))?;
        self.0.shared.pinned_memory.take(bytes).ok()?.into_zeros(dtype, shape).ok()
    }

    async fn stop(&self) {
        self.free_idle_memory().await;
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(self.gpu()).finish()
    }
}
