//! The ONNX device that needs nothing installed.
//!
//! A model is compiled to a list of kernels, which run one after another on the device's threads. Between two
//! of them a call can be cancelled, and each takes its memory from the executor's budget before it allocates.

mod arena;
mod array;
mod compile;
mod context;
mod control;
mod error;
mod fuse;
mod ops;
mod program;
mod scope;
mod session;
mod support;
mod value;

use std::fmt;
use std::sync::{Arc, OnceLock};

use fanin::{Call, Device, DeviceInfo, Kernel, LoadContext, Program, async_trait};
use session::{Session, Shared};

use crate::kernel::{self, Engine, Work};
use crate::model::for_load;

/// Runs ONNX models on the CPU, with the kernels of [rten], which is written in Rust.
///
/// Each model is loaded once, with its weights packed for the CPU, and all plans and calls share it. They
/// also share the device's threads: one call uses them all, and several split them.
///
/// Integers and `f64` are computed in their own types, and 16-bit floats in `f32`. A model with an
/// operator that the device lacks does not load, and the error names the operator.
///
/// A loaded model and each call count against the executor's [memory](fanin::ExecutorBuilder::memory).
/// A call that would exceed it fails with [`OutOfMemory`](fanin::ErrorKind::OutOfMemory), and a cancelled
/// call stops after the operator that it is in.
///
/// # Scheduling
/// Concurrent calls share the threads in time slices of 20 ms, so a long call delays a short one by
/// at most one slice and one operator at a time. Loops, recurrent layers, attention, large matrix
/// products and convolutions of many images also check for cancellation between their steps.
///
/// # Memory
/// A loaded model is counted at its size in memory:
///
/// - The weights of matrix products are kept only in packed form, which is about their original
///   size.
/// - 16-bit floats take twice their size in the file, and so do 4-bit integers outside
///   `MatMulNBits`.
/// - Constants that are computed at load count too, such as the dequantised weights of a QDQ model.
///
/// An output of 1 MiB or more counts until it is dropped. [`Embedded::memory`] is a separate limit,
/// on the size of the weights in their files.
///
/// # Numerics
/// Products of 8-bit integers are exact. An x86-64 processor without VNNI would saturate where two
/// neighbouring weights are large, so the device multiplies those weights in two halves, which can
/// double the work. A model that was quantised with `reduce_range=True` has no such weights.
///
/// `STFT` of a real signal returns the smallest normal `f32` in place of an imaginary part of zero.
/// PyTorch exports a phase as `atan(imaginary / real)`, so an exact zero would turn the audio of a
/// model such as Kokoro into NaN.
#[derive(Default)]
#[must_use]
pub struct Embedded {
    threads: Option<usize>,
    slots: Option<usize>,
    memory: Option<u64>,
    shared: OnceLock<Arc<Shared>>,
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

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, slots, memory, .. } = self;
        f.debug_struct("Embedded")
            .field("threads", threads)
            .field("slots", slots)
            .field("memory", memory)
            .finish()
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
        let (threads, budget) = (context.threads(), context.memory().clone());
        let share = || Arc::new(Shared::new(threads, self.slots.unwrap_or(threads), &budget));
        let shared = self.shared.get_or_init(share).clone();
        kernel::load(model, context, move |model| Session::load(model, shared, &budget)).await
    }
}

/// The device's workers only wait for the engine's threads, so they take nothing from the budget.
impl Engine for Session {
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)> {
        Ok((move |call: &mut Call| self.run(call), ()))
    }
}
