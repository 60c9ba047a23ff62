//! The ONNX device that needs nothing installed.

mod convert;
mod repair;
mod session;
mod support;

use std::sync::{Arc, OnceLock};

use fanin::{Call, Device, DeviceInfo, Kernel, LoadContext, Program, async_trait};
use rten::ThreadPool;
use session::Session;

use crate::kernel::{self, Engine, Work};
use crate::model::for_load;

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
    memory: Option<u64>,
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

    /// Refuses a model once the weights of those that are loaded would exceed `bytes`.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }
}

#[async_trait]
impl Device for Embedded {
    fn info(&self) -> DeviceInfo {
        let info = DeviceInfo::new().shares_cpu();
        let info = self.threads.into_iter().fold(info, DeviceInfo::threads);
        let info = self.memory.into_iter().fold(info, DeviceInfo::memory);
        self.slots.into_iter().fold(info, DeviceInfo::slots)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let model = for_load(program, context).await?;
        let threads =
            self.engine.get_or_init(|| Arc::new(ThreadPool::with_num_threads(context.threads())));
        let threads = threads.clone();
        kernel::load(model, context, |model| Session::load(model, threads)).await
    }
}

/// The device's workers only wait for the engine's threads, so they take nothing from the budget.
impl Engine for Session {
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)> {
        Ok((move |call: &mut Call| self.run(call), ()))
    }
}
