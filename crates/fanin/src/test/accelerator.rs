//! A simulated accelerator: memory of its own, and a thread that copies and computes in order.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use anyhow::{Context, anyhow, ensure};
use futures::FutureExt;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::queue::{Batch, QueueFactory, QueueOptions, Upload, Uploader};
use crate::{
    Call, DType, Device, DeviceBuffer, DeviceInfo, Download, Error, Health, Kernel, KernelInfo,
    LoadContext, MemorySpace, Program, Reply, Tensor, TensorMut, async_trait, with_element,
};

type Job = Box<dyn FnOnce() + Send>;
type Compute = dyn Fn(&[Tensor]) -> anyhow::Result<Vec<Tensor>> + Send + Sync;

/// A device that behaves like a GPU, to test where tensors go. Its outputs stay in its own memory, its
/// calls and copies run on its own thread and cannot be interrupted, and it counts its transfers. It
/// is a [`QueueFactory`] too. Clones are the same device.
///
/// It does not suit a paused clock, which would jump while its thread works.
#[derive(Clone, Debug)]
pub struct Accelerator {
    board: Arc<Board>,
    /// The thread ends when the last of these is gone.
    jobs: mpsc::Sender<Job>,
    info: DeviceInfo,
}

#[derive(Debug)]
struct Board {
    space: MemorySpace,
    state: Mutex<BoardState>,
    resumed: Condvar,
}

#[derive(Debug, Default)]
struct BoardState {
    counts: AcceleratorStats,
    peers: Vec<MemorySpace>,
    /// The addresses of the host buffers that it has supplied.
    pinned: HashSet<usize>,
    health: Vec<Health>,
    is_paused: bool,
    fault: Option<String>,
}

/// What an [`Accelerator`] has done so far, and holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AcceleratorStats {
    /// Tensors copied from the host.
    pub uploads: usize,
    /// How many of the uploads were from host memory that it had supplied.
    pub pinned_uploads: usize,
    /// Tensors copied to the host.
    pub downloads: usize,
    /// Tensors copied from another accelerator.
    pub peer_copies: usize,
    /// Buffers in its memory now.
    pub buffers: usize,
    /// How often an executor has stopped it.
    pub stops: usize,
}

struct Code {
    weights: u64,
    compute: Arc<Compute>,
}

impl Accelerator {
    /// Starts the device's thread.
    ///
    /// # Panics
    /// If the OS refuses it.
    pub fn new(name: &str) -> Self {
        let (state, resumed) = Default::default();
        let board = Arc::new(Board { space: MemorySpace::new(name), state, resumed });
        let (jobs, submitted) = mpsc::channel::<Job>();
        let own = board.clone();
        std::thread::spawn(move || {
            for job in submitted {
                own.resumed.wait_while(&mut own.state.lock(), |state| state.is_paused);
                job();
            }
        });
        Self { board, jobs, info: DeviceInfo::new() }
    }

    /// A program for an accelerator, which takes `weights` bytes of its memory. `compute` sees the
    /// device's tensors as if they were on the host.
    pub fn program(
        weights: u64,
        compute: impl Fn(&[Tensor]) -> anyhow::Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Program {
        Program::new("an accelerator's program", Code { weights, compute: Arc::new(compute) })
    }

    /// Has this many bytes for programs.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.info = self.info.memory(bytes);
        self
    }

    /// Takes at most `slots` calls at once.
    #[must_use]
    pub fn slots(mut self, slots: usize) -> Self {
        self.info = self.info.slots(slots);
        self
    }

    /// Lets programs that are loaded from now on copy straight from `peer`.
    pub fn connect(&self, peer: &Self) {
        self.board.state.lock().peers.push(peer.board.space.clone());
    }

    /// Holds the thread before its next call or copy, or lets it go on.
    pub fn set_paused(&self, is_paused: bool) {
        self.board.state.lock().is_paused = is_paused;
        self.board.resumed.notify_all();
    }

    /// Reports a fatal fault. Every later call and copy fails.
    pub fn fail(&self, message: &str) {
        let mut state = self.board.state.lock();
        state.fault = Some(message.to_owned());
        let executors = state.health.clone();
        drop(state);
        executors.iter().for_each(|health| _ = health.fail(anyhow!("{message}")));
    }

    /// Its memory.
    pub fn space(&self) -> &MemorySpace {
        &self.board.space
    }

    /// What it has done so far.
    pub fn stats(&self) -> AcceleratorStats {
        self.board.state.lock().counts
    }

    /// Queues `work` at once, whether or not the future is awaited.
    fn submit<T: Send + 'static, Work>(
        &self,
        work: Work,
    ) -> impl Future<Output = anyhow::Result<T>> + use<T, Work>
    where
        Work: FnOnce(&Self) -> anyhow::Result<T> + Send + 'static,
    {
        let ((sender, receiver), device) = (oneshot::channel(), self.clone());
        _ = self.jobs.send(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&device)));
            _ = sender.send(result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic).into())));
        }));
        receiver.map(|received| received?)
    }

    fn count(&self, count: impl FnOnce(&mut AcceleratorStats)) -> anyhow::Result<()> {
        let mut state = self.board.state.lock();
        state.fault.as_ref().map_or(Ok(()), |fault| Err(anyhow!("{fault}")))?;
        count(&mut state.counts);
        Ok(())
    }

    /// The contents of `tensor` in this device's memory, copied there if need be.
    fn fetch(&self, tensor: &Tensor) -> anyhow::Result<Tensor> {
        let Some(space) = tensor.space() else {
            let address =
                with_element!(tensor.dtype(), T => tensor.as_slice::<T>()?.as_ptr().addr());
            let is_pinned = self.board.state.lock().pinned.contains(&address);
            self.count(|counts| {
                counts.uploads += 1;
                counts.pinned_uploads += usize::from(is_pinned);
            })?;
            return Ok(tensor.to_mut()?.freeze());
        };
        let is_own = space == self.space();
        ensure!(is_own || self.board.state.lock().peers.contains(space), "cannot read {space}");
        self.count(|counts| counts.peer_copies += usize::from(!is_own))?;
        let (buffer, start) = tensor.device_buffer::<Buffer>().context("a foreign buffer")?;
        let all = buffer.contents.reshape([buffer.contents.len()])?;
        Ok(all.rows(start..start + tensor.len())?.reshape(tensor.shape())?)
    }

    fn keep(&self, contents: Tensor) -> anyhow::Result<Tensor> {
        self.count(|counts| counts.buffers += 1)?;
        let (dtype, shape) = (contents.dtype(), contents.shape().to_vec());
        Ok(Tensor::on_device(dtype, shape, Buffer { device: self.clone(), contents })?)
    }

    fn pin<T: crate::Element>(&self, shape: &[usize]) -> Option<TensorMut> {
        let elements = TensorMut::zeros(T::DTYPE, shape).ok()?.into_vec::<T>().ok()?;
        self.board.state.lock().pinned.insert(elements.as_ptr().addr());
        TensorMut::from_owner(shape, Pinned { elements, board: self.board.clone() }).ok()
    }
}

#[async_trait]
impl Device for Accelerator {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let Code { weights, compute } = program.payload().with_context(|| {
            format!(
                "device {:?} runs `Accelerator::program`s, not {}",
                context.device(),
                program.label()
            )
        })?;
        context.reserve_memory(*weights)?;
        let mut state = self.board.state.lock();
        state.health.push(context.health());
        let info = KernelInfo::from(program).resident_in(self.space().clone());
        let info = state.peers.iter().cloned().fold(info, KernelInfo::peer);
        Ok(Arc::new(Loaded { device: self.clone(), compute: compute.clone(), info }))
    }

    fn alloc_host(&self, dtype: DType, shape: &[usize]) -> Option<TensorMut> {
        with_element!(dtype, T => self.pin::<T>(shape))
    }

    async fn stop(&self) {
        _ = self.submit(|_| Ok(())).await;
        self.board.state.lock().counts.stops += 1;
    }
}

struct Loaded {
    device: Accelerator,
    compute: Arc<Compute>,
    info: KernelInfo,
}

#[async_trait]
impl Kernel for Loaded {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let compute = self.compute.clone();
        let work = move |device: &Accelerator| {
            let copying = call.copy_span("upload");
            let inputs = (0..call.input_count()).map(|index| device.fetch(call.input(index)?));
            let inputs = inputs.collect::<anyhow::Result<Vec<_>>>()?;
            drop(copying);
            let outputs = compute(&inputs)?;
            outputs.into_iter().map(|output| device.keep(output)).collect()
        };
        self.device.submit(work).await
    }
}

impl QueueFactory for Accelerator {
    fn create(&self, _: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl Uploader for Accelerator {
    fn start(&self, batch: Batch, upload: Upload) {
        drop(self.submit(move |device| {
            let staged = batch.into_iter().map(|tensor| device.keep(device.fetch(&tensor)?));
            upload.finish(staged.collect());
            Ok(())
        }));
    }
}

struct Buffer {
    device: Accelerator,
    contents: Tensor,
}

impl DeviceBuffer for Buffer {
    fn space(&self) -> &MemorySpace {
        self.device.space()
    }

    fn download(&self) -> Download {
        let contents = self.contents.clone();
        let copying = self.device.submit(move |device| {
            device.count(|counts| counts.downloads += 1)?;
            let copy = device.alloc_host(contents.dtype(), contents.shape());
            let mut copy = copy.context("out of host memory")?;
            copy.copy_from(&contents)?;
            Ok(copy.freeze())
        });
        copying.map(|copied| Ok(copied?)).boxed()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.device.board.state.lock().counts.buffers -= 1;
    }
}

struct Pinned<T> {
    elements: Vec<T>,
    board: Arc<Board>,
}

impl<T> AsRef<[T]> for Pinned<T> {
    fn as_ref(&self) -> &[T] {
        &self.elements
    }
}

impl<T> AsMut<[T]> for Pinned<T> {
    fn as_mut(&mut self) -> &mut [T] {
        &mut self.elements
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        self.board.state.lock().pinned.remove(&self.elements.as_ptr().addr());
    }
}
