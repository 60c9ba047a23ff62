//! The ONNX device that uses ONNX Runtime.

mod allocator;
mod blocks;
mod library;
mod load;
mod meter;
mod operators;
mod outputs;
mod precise;
mod session;
mod stop;
mod values;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::available_parallelism;

use fanin::{Call, Device, DeviceInfo, Kernel, LoadContext, Program, async_trait};
use ort::environment::Environment;
use ort::ep::ExecutionProviderDispatch;
use ort::ep::cuda::ConvAlgorithmSearch;
use session::Session;
use stop::Stop;

use crate::kernel::{self, Engine, Work};
use crate::model::for_load;
use crate::support::Sealed;
use crate::{Model, Support};

/// Runs ONNX models with [ONNX Runtime](https://onnxruntime.ai) 1.22 or later, whose shared library
/// it loads when the first model is.
///
/// Inputs are not copied, outputs whose declared shapes are right and follow from the inputs' are
/// written in place, and a cancelled call stops after the operator that it is in.
///
/// # Memory
/// A model's weights, and the tensors of each call on the host, count against the executor's
/// [budget](fanin::ExecutorBuilder::memory). A call that finds it taken waits and starts again, and one
/// that can never fit fails with [`OutOfMemory`](fanin::ErrorKind::OutOfMemory). In a program built with
/// `panic = "abort"`, such a call is stopped only after the operator that passed the limit.
///
/// A model that computes more than 16 MiB of new constants is loaded without constant folding,
/// because the budget could not account for that memory.
///
/// # Telemetry
/// The device switches telemetry off as soon as ONNX Runtime allows, but Microsoft's builds can report
/// one event while they start. To prevent that too, set `ORT_DISABLE_TELEMETRY=1` in the process's
/// environment, or at the top of `main`. A library cannot do so soundly once there are threads, except
/// on Windows, where this one does.
///
/// # 8-bit models
/// Products of 8-bit integers are exact. On x86 processors without VNNI that takes a slower kernel than
/// ONNX Runtime's default one, which saturates.
///
/// # Threads
/// ONNX Runtime allows a process one shared pool of threads. The first device to load a model sizes it,
/// and all sessions of devices with that many threads share it. A device with one thread needs none.
/// Any other device gives each session threads of its own, which sleep between calls.
#[derive(Clone, Default)]
#[must_use]
pub struct Ort {
    library: Option<PathBuf>,
    environment: Option<Environment>,
    threads: Option<usize>,
    slots: Option<usize>,
    memory: Option<u64>,
    provider: Option<ExecutionProviderDispatch>,
    /// The GPU of the CUDA provider.
    gpu: Option<usize>,
    allows_cpu_fallback: bool,
    flushes_to_zero: bool,
}

impl Ort {
    /// A device that computes on the CPU, on its share of the executor's thread budget, with the library
    /// that `ORT_DYLIB_PATH` names or else the one on the system's search path.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads the library at `path`. A process can load only one.
    pub fn library(mut self, path: impl Into<PathBuf>) -> Self {
        self.library = Some(path.into());
        self
    }

    /// Uses the application's own environment, as a process can have only one. Its shared threads, if
    /// it has any, its telemetry setting and its allocator then hold, so calls do not count against the
    /// memory budget.
    #[cfg(feature = "unstable-ort")]
    pub fn environment(mut self, environment: Environment) -> Self {
        self.environment = Some(environment);
        self
    }

    /// Computes on exactly this many threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Takes at most `slots` calls at once. The default is one, which has all the threads. A session
    /// serves one call at a time, so more help only different models, or a node's
    /// [copies](fanin::graph::NodeBuilder::copies).
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = Some(slots);
        self
    }

    /// Refuses a model once the weights of those that are loaded would exceed `bytes`.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Runs on this GPU with the CUDA provider, and TF32 off. A model does not load if the provider is
    /// missing or cannot run one of its operators. Most need [`Ort::allow_cpu_fallback`] for those on shapes.
    ///
    /// The device takes no share of the thread budget unless [`Ort::threads`] is called.
    pub fn cuda(mut self, ordinal: usize) -> Self {
        self.gpu = Some(ordinal);
        let cuda = ort::ep::CUDA::default().with_device_id(ordinal.try_into().unwrap_or(i32::MAX));
        // The default tries every algorithm, at each new shape.
        let cuda = cuda.with_conv_algorithm_search(ConvAlgorithmSearch::Heuristic).with_tf32(false);
        self.provider = Some(ExecutionProviderDispatch::from(cuda).error_on_failure());
        self
    }

    /// As [`Ort::cuda`], for any execution provider.
    #[cfg(feature = "unstable-ort")]
    pub fn provider(mut self, provider: impl Into<ExecutionProviderDispatch>) -> Self {
        (self.provider, self.gpu) = (Some(provider.into().error_on_failure()), None);
        self
    }

    /// Lets operators that the provider cannot run go to the CPU. The provider must still be there.
    pub fn allow_cpu_fallback(mut self, allow: bool) -> Self {
        self.allows_cpu_fallback = allow;
        self
    }

    /// Treats subnormal numbers as zero, which makes a model that meets many of them far faster.
    ///
    /// No thread that runs Rust arithmetic may be in that mode, so each session then computes on
    /// threads of its own, and inputs and outputs are copied.
    pub fn flush_to_zero(mut self, flush: bool) -> Self {
        self.flushes_to_zero = flush;
        self
    }

    /// Loads the library and looks for the provider. This blocks. If it is the first use of the library,
    /// it sizes the shared pool, for all cores unless [`Ort::threads`] was called.
    ///
    /// # Errors
    /// Says what is missing.
    pub fn check(&self) -> anyhow::Result<()> {
        let threads = self.threads.map_or_else(|| available_parallelism().map(usize::from), Ok)?;
        load::configure(self, &library::open(self, threads)?, threads).map(drop)
    }
}

impl fmt::Debug for Ort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let provider = self.provider.as_ref().map_or("CPU", ExecutionProviderDispatch::name);
        f.debug_struct("Ort").field("provider", &provider).finish_non_exhaustive()
    }
}

/// It is taken to run everything, so list it last.
impl Sealed for Ort {}

impl Support for Ort {
    fn refusals(&self, model: &Model) -> Vec<Option<String>> {
        vec![None; model.proto().main().operators.len()]
    }
}

#[async_trait]
impl Device for Ort {
    fn info(&self) -> DeviceInfo {
        let info = DeviceInfo::new().slots(self.slots.unwrap_or(1));
        let info = if self.gpu.is_some() { info } else { info.shares_cpu() };
        let info = self.threads.into_iter().fold(info, DeviceInfo::threads);
        self.memory.into_iter().fold(info, DeviceInfo::memory)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let (options, threads) = (self.clone(), context.threads());
        // A GPU's single thread is no measure for the pool that devices on the CPU will share.
        let shared = if self.gpu.is_some() && self.threads.is_none() {
            available_parallelism()?.get()
        } else {
            threads
        };
        // First, so that a missing library is reported before a large model is read.
        let opening =
            tokio::task::spawn_blocking(move || Ok((library::open(&options, shared)?, options)));
        let (library, options) = opening
            .await
            .unwrap_or_else(|panic| anyhow::Result::Err(anyhow::Error::from(panic)))?;
        let model = for_load(program, context).await?;
        let budget = context.memory().clone();
        let open = move |model: &Model| {
            // ONNX Runtime leaves the thread that makes its first session in that session's
            // floating-point mode, so this one ends here.
            let load = || Session::load(model, &options, &library, threads, &budget);
            let session = std::thread::scope(|scope| scope.spawn(load).join());
            session.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        kernel::load(model, context, open).await
    }
}

impl Engine for Session {
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)> {
        let (stop, stops_on_drop) = Stop::new()?;
        Ok((move |call: &mut Call| self.run(call, &stop), stops_on_drop))
    }

    fn fault(&self) -> Option<anyhow::Error> {
        crate::gpu::sticky_fault(self.gpu?)
    }
}
