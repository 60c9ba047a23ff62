//! The ONNX device that uses tract, for its CUDA back end.

mod convert;
mod translate;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::anyhow;
use fanin::{
    Call, Device, DeviceInfo, Kernel, LoadContext, MemoryReservation, Program, Reply, async_trait,
};
use tract::prelude::*;

use self::convert::{datum_type, from_tract, to_tract};
use self::translate::translate;
use crate::Model;
use crate::gpu::{on_lasting_thread, sticky_fault};
use crate::kernel::{self, Engine, GPU_LACKS_MEMORY, Work, gpu_lacks_memory};
use crate::model::for_load;

/// A load that takes longer is taken to be compiling kernels.
const USUAL_LOAD: Duration = Duration::from_secs(3);

/// Runs ONNX models on GPU 0 with [tract](https://github.com/sonos/tract), which loads CUDA 13 at run
/// time: the driver, cudart, NVRTC, cuBLAS, cuDNN and the toolkit's headers.
///
/// The first load on a machine compiles tract's kernels into a cache on disk. That takes minutes, and is
/// announced by a `tracing` warning. Inputs and outputs are copied and pass through the host, and a call
/// that has started cannot be interrupted. What a call allocates inside tract does not count against the
/// executor's memory budget.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tract {
    runtime: &'static str,
    slots: usize,
    memory: Option<u64>,
}

impl Tract {
    /// A device that computes on the GPU.
    pub fn cuda() -> Self {
        Self { runtime: "cuda", slots: 1, memory: None }
    }

    /// A device that computes each call on one core, to try a model where there is no GPU.
    pub fn cpu() -> Self {
        Self { runtime: "cpu", ..Self::cuda() }
    }

    /// Takes at most `slots` calls at once, each on a thread and a stream of its own. The default, one,
    /// suits batching.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// Refuses a model once the weights of those that are loaded would exceed `bytes`.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Looks for the driver and the libraries, and compiles nothing. This blocks.
    ///
    /// # Errors
    /// Says what is missing.
    pub fn check(&self) -> anyhow::Result<()> {
        self.runtime().map(drop)
    }

    fn is_gpu(&self) -> bool {
        self.runtime == "cuda"
    }

    fn runtime(&self) -> anyhow::Result<Runtime> {
        let found = tract::runtime_for_name(self.runtime);
        found.map_err(|cause| anyhow!("tract cannot use {}: {}", self.runtime, cause.root_cause()))
    }

    fn prepare(&self, model: &Model) -> anyhow::Result<Runnable> {
        let (runtime, model) = (self.runtime()?, translate(model)?);
        let ((preparing, prepared), is_gpu) = (mpsc::channel::<()>(), self.is_gpu());
        std::thread::scope(|scope| {
            let prepare = move || compute(is_gpu, move || runtime.prepare(model));
            let thread = scope.spawn(move || (prepare(), preparing).0);
            let is_slow = prepared.recv_timeout(USUAL_LOAD) == Err(RecvTimeoutError::Timeout);
            if is_slow && is_gpu {
                tracing::warn!(
                    "compiling GPU kernels, which takes minutes on a machine's first load"
                );
            }
            // tract panics if it cannot make its context.
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

#[async_trait]
impl Device for Tract {
    fn info(&self) -> DeviceInfo {
        self.memory.into_iter().fold(DeviceInfo::new().slots(self.slots), DeviceInfo::memory)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let (options, model) = (self.clone(), for_load(program, context).await?);
        let (on_host, budget) =
            (if self.is_gpu() { 0 } else { model.weight_bytes() }, context.memory().clone());
        let open = move |model: &Model| {
            let _weights = budget.hold(on_host)?;
            let runnable = options.prepare(model).map_err(flatten)?.into();
            Ok(Session { runnable, is_gpu: options.is_gpu(), model: model.clone(), _weights })
        };
        kernel::load(model, context, open).await
    }
}

impl Engine for Session {
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)> {
        Ok((move |call: &mut Call| self.run(call), ()))
    }

    fn fault(&self) -> Option<anyhow::Error> {
        self.is_gpu.then(|| sticky_fault(0))?
    }
}

/// Does `work` where tract may keep what it needs for its runtime.
fn compute<T: Send + 'static>(
    is_gpu: bool,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    if !is_gpu {
        return work();
    }
    on_lasting_thread(work)?.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// One message with all of tract's causes.
fn flatten(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    if message.contains(GPU_LACKS_MEMORY) { gpu_lacks_memory() } else { anyhow!(message) }
}

struct Session {
    runnable: Arc<Runnable>,
    is_gpu: bool,
    model: Model,
    _weights: MemoryReservation,
}

impl Session {
    fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let inputs = (0..call.input_count()).map(|index| to_tract(call.input(index)?));
        let (inputs, runnable) =
            (inputs.collect::<anyhow::Result<Vec<_>>>()?, self.runnable.clone());
        let outputs = compute(self.is_gpu, move || runnable.run(inputs)).map_err(flatten)?;
        let declared = outputs.iter().zip(self.model.signature().outputs()).enumerate();
        // This undoes the cast of `i64` outputs, which keeps every bit.
        declared
            .map(|(index, (output, port))| {
                from_tract(&output.convert_to(datum_type(port)?)?, call, index)
            })
            .collect()
    }
}
