//! Uploads a queue's batches ahead of the graph, on a stream of their own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use fanin::queue::{Batch, QueueFactory, QueueOptions, Upload, Uploader};
use fanin::{Dim, Port, Spec, Tensor, async_trait};

use crate::Cuda;
use crate::gpu::Gpu;
use crate::memory::{bytes_of, host_bytes};
use crate::resident::Allocation;

/// Beside the batches that wait, two are in a graph that overlaps its runs.
const SLOTS_IN_USE: usize = 2;
/// A longer queue allocates the rest as it fills.
const MOST_SLOTS_AHEAD: usize = 64;

#[async_trait]
impl QueueFactory for Cuda {
    fn create(&self, options: &QueueOptions) -> Result<Option<Box<dyn Uploader>>> {
        let count = options.max_batches().saturating_add(SLOTS_IN_USE).min(MOST_SLOTS_AHEAD);
        let count = if options.is_fixed() { count } else { 0 };
        let slots = options.tensors().iter().map(|port| {
            reserve(&self.0, port, count).with_context(|| format!("tensor {:?}", port.name()))
        });
        let slots = slots.collect::<Result<Vec<_>>>()?;
        // Back to the pool, where the uploads find them.
        drop(slots);

        // A thread, since a copy from memory that is not pinned blocks.
        let (sender, batches) = mpsc::channel();
        let uploading = move || batches.iter().for_each(|(gpu, batch, it)| upload(&gpu, batch, it));
        std::thread::Builder::new().name("fanin-cuda-upload".into()).spawn(uploading)?;
        Ok(Some(Box::new(Sender(self.0.clone(), sender))))
    }

    async fn stop(&self) {
        self.free_idle_memory().await;
    }
}

/// Also refuses a type that the GPU cannot hold.
fn reserve(gpu: &Gpu, port: &Port, count: usize) -> Result<Vec<Allocation>> {
    let spec = port.ty().spec();
    let Some(dtype) = spec.and_then(Spec::dtype) else { return Ok(Vec::new()) };
    let extent = |dim: &Dim| if let Dim::Fixed(extent) = dim { *extent } else { 0 };
    let shape: Vec<_> = spec.and_then(Spec::dims).unwrap_or_default().iter().map(extent).collect();
    bytes_of(dtype, &shape)?;
    (0..count).map(|_| Allocation::new(gpu, dtype, &shape)).collect()
}

/// The thread holds the GPU only while it has a batch, so that it is not the one to close it.
struct Sender(Arc<Gpu>, mpsc::Sender<(Arc<Gpu>, Batch, Upload)>);

impl Uploader for Sender {
    fn start(&self, batch: Batch, upload: Upload) {
        _ = self.1.send((self.0.clone(), batch, upload));
    }
}

fn upload(gpu: &Arc<Gpu>, batch: Batch, upload: Upload) {
    let (claim, mut staged) = (gpu.claim_for_queue(), Vec::new());
    let mut stage = |tensor: &Tensor| {
        if tensor.space() == Some(&gpu.space) {
            staged.push(tensor.clone());
            return Ok(());
        }
        let (bytes, slot) =
            (host_bytes(tensor)?, Allocation::new(gpu, tensor.dtype(), tensor.shape())?);
        let to = slot.block.address;
        // Nobody sees the tensor before the copy has ended.
        staged.push(slot.into_tensor(gpu, None)?);
        gpu.uploads.fetch_add(1, Relaxed);
        // SAFETY: the job owns the batch and the slot.
        unsafe { claim.stream.raw.copy(to, bytes.as_ptr() as u64, bytes.len()) }
    };
    let started = batch.iter().try_for_each(&mut stage);
    let job = move |outcome: Result<(), fanin::Error>| {
        drop(batch);
        upload.finish(outcome.map_err(Into::into).and(started).map(|()| staged.into()));
    };
    claim.submit(Box::new(job), true);
}
