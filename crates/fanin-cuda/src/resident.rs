//! Tensors on a GPU, and their way to the host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use fanin::{DType, DeviceBuffer, Download, MemorySpace, Tensor};
use futures::FutureExt;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::driver::Address;
use crate::gpu::Gpu;
use crate::memory::{Block, bytes_of};
use crate::stream::Fence;

/// A download up to this size is copied out of its pinned block, which is scarcer than that is slow.
const COPIED_OUT: usize = 16 << 10;

/// Device memory for one tensor.
#[derive(Clone)]
pub(crate) struct Allocation {
    pub(crate) block: Arc<Block>,
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    pub(crate) bytes: usize,
}

impl Allocation {
    pub(crate) fn new(gpu: &Gpu, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = bytes_of(dtype, shape)?;
        let block = Arc::new(gpu.shared.device_memory.take(bytes)?);
        Ok(Self { block, dtype, shape: shape.into(), bytes })
    }

    /// `written` is the job that fills it, unless that has ended.
    pub(crate) fn into_tensor(self, gpu: &Arc<Gpu>, written: Option<Fence>) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype, self.shape.clone());
        Ok(Tensor::on_device(dtype, shape, Resident { gpu: gpu.clone(), memory: self, written })?)
    }
}

pub(crate) struct Resident {
    gpu: Arc<Gpu>,
    memory: Allocation,
    pub(crate) written: Option<Fence>,
}

impl Resident {
    /// The tensor's buffer and its own first element, if it is on a GPU.
    pub(crate) fn of(tensor: &Tensor) -> Option<(&Self, Address)> {
        let (resident, first) = tensor.device_buffer::<Self>()?;
        let offset = bytes_of(tensor.dtype(), &[first]).ok()?;
        Some((resident, resident.memory.block.address + offset as u64))
    }

    fn start_download(&self) -> impl Future<Output = Result<Tensor>> + use<> {
        let (gpu, Allocation { block, dtype, shape, bytes }) = (&self.gpu, self.memory.clone());
        let is_lent = bytes > COPIED_OUT && gpu.can_lend_pinned(bytes);
        let (claim, mut pinned) = (gpu.claim(self.written.iter()), None);
        let mut start = || {
            self.written.iter().try_for_each(|written| written.hold(claim.stream))?;
            let to = pinned.insert(gpu.shared.pinned_memory.take(bytes)?).address;
            gpu.downloads.fetch_add(1, Relaxed);
            // SAFETY: the job owns both blocks, and the source is written once, before this.
            unsafe { claim.stream.raw.copy(to, block.address, bytes) }
        };
        let (started, (sender, copied)) = (start(), oneshot::channel());
        let job = move |outcome: Result<(), fanin::Error>| {
            drop(block);
            _ = sender.send(outcome.map(|()| pinned));
        };
        claim.submit(Box::new(job), true);
        async move {
            let pinned = copied.await??;
            started?;
            let pinned = pinned.expect("a copy that has started has a target");
            // SAFETY: the copy has filled it, and has ended.
            let tensor = unsafe { pinned.into_tensor(dtype, &shape) }?.freeze();
            Ok(if is_lent { tensor } else { tensor.to_mut()?.freeze() })
        }
    }
}

impl DeviceBuffer for Resident {
    fn space(&self) -> &MemorySpace {
        &self.gpu.space
    }

    fn download(&self) -> Download {
        self.start_download().map(|copied| Ok(copied?)).boxed()
    }
}
