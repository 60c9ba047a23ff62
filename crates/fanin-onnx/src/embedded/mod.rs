//! The ONNX device that needs nothing installed.

mod convert;
mod session;

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use fanin::{
    Call, Device, DeviceInfo, Kernel, KernelInfo, LoadContext, Program, Reply, Workers, async_trait,
};
use rten::ThreadPool;
use session::Session;

use crate::model::{ModelFile, in_file};

/// Runs ONNX models on the CPU with [rten], an engine written in Rust.
///
/// Each model is loaded once, with its weights packed for the CPU, and all calls share it. They
/// also share the device's threads: one call uses them all, and several split them.
///
/// # Limits
/// rten computes in `f32`, `i32`, `i8` and `u8`. The device takes and returns the declared types,
/// but `f16` and `f64` are computed in `f32`, and `i64` in 32 bits: an `i64` or `f64` input outside
/// the narrower range is refused. Models with inputs or outputs of other types do not load. A call
/// that has started cannot be interrupted.
#[derive(Debug, Default)]
#[must_use]
pub struct Embedded {
    threads: Option<usize>,
    slots: Option<usize>,
    engine: OnceLock<Arc<ThreadPool>>,
}

impl Embedded {
    /// A device that computes on its share of the executor's thread budget.
    pub fn new() -> Self {
        Self::default()
    }

    /// Computes on exactly this many threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Takes at most `slots` calls at once. The default, one for each thread, gives the most
    /// throughput; one slot gives each call the shortest time once it has started.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = Some(slots);
        self
    }
}

#[async_trait]
impl Device for Embedded {
    fn info(&self) -> DeviceInfo {
        let info = DeviceInfo::new().shares_cpu();
        let info = self.threads.into_iter().fold(info, DeviceInfo::threads);
        self.slots.into_iter().fold(info, DeviceInfo::slots)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let ModelFile(path) = program.payload().with_context(|| {
            format!("device {:?} runs ONNX models, not {}", context.device(), program.label())
        })?;
        let threads =
            self.engine.get_or_init(|| Arc::new(ThreadPool::with_num_threads(context.threads())));

        // Not on the device's workers, where it would hold up other plans' calls.
        let loading = tokio::task::spawn_blocking({
            let (path, threads, given) =
                (path.clone(), threads.clone(), program.signature().cloned());
            move || Session::load(&path, given, threads)
        });
        let (session, signature) = loading
            .await
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|cause| in_file(path, &cause))?;
        let (session, info) = (Arc::new(session), signature.into());
        Ok(Arc::new(ModelKernel { session, info, workers: context.workers()? }))
    }
}

struct ModelKernel {
    session: Arc<Session>,
    /// These only wait for the engine's threads, so they take nothing from the budget.
    workers: Workers,
    info: KernelInfo,
}

#[async_trait]
impl Kernel for ModelKernel {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let session = self.session.clone();
        self.workers.run(call, move |call| session.run(call)).await
    }
}
