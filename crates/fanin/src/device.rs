//! The two traits that put a program on some hardware, engine or service.

use std::sync::Arc;

use crate::executor::Attached;
use crate::graph::{Node, Origin};
use crate::{Call, Data, Graph, Program, Reply, Signature, Workers, async_trait};

/// Something that turns programs into kernels: an engine, an accelerator, a remote service.
///
/// ```
/// use std::sync::Arc;
///
/// use anyhow::Context;
/// use fanin::{Call, Device, Kernel, KernelInfo, LoadContext, Program, Reply, async_trait};
///
/// /// Runs programs whose payload is a factor.
/// struct Scaler;
///
/// struct Scale(f32, KernelInfo);
///
/// #[async_trait]
/// impl Device for Scaler {
///     async fn load(&self, program: &Program, _: &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> {
///         let factor = program.payload::<f32>().context("expected a factor")?;
///         Ok(Arc::new(Scale(*factor, KernelInfo::new())))
///     }
/// }
///
/// #[async_trait]
/// impl Kernel for Scale {
///     fn info(&self) -> &KernelInfo {
///         &self.1
///     }
///
///     async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
///         let mut tensor = call.take_input(0)?.into_mut();
///         tensor.as_mut_slice::<f32>()?.iter_mut().for_each(|x| *x *= self.0);
///         Ok(tensor.into())
///     }
/// }
/// ```
#[async_trait]
pub trait Device: Send + Sync + 'static {
    /// What the device needs from the executor. Asked once, when the executor is built.
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new()
    }

    /// Prepares one node's program. The kernel is dropped when its plan is unloaded.
    ///
    /// This runs on a Tokio worker, so move file reads and compilation off it.
    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>>;
}

#[async_trait]
impl<D: Device + ?Sized> Device for Arc<D> {
    fn info(&self) -> DeviceInfo {
        (**self).info()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        (**self).load(program, context).await
    }
}

/// A loaded program, called by many runs at once.
#[async_trait]
pub trait Kernel: Send + Sync + 'static {
    /// Everything that the executor knows about the kernel. Read once, at load.
    fn info(&self) -> &KernelInfo;

    /// Does the node's work for one run. This is polled on a Tokio worker and must not block.
    ///
    /// # Cancel safety
    /// The future is dropped when its run is cancelled. Work that goes on without it, on a thread
    /// or an accelerator, must own the [`Call`], and drop it when the work has really ended.
    async fn call(&self, call: Call) -> anyhow::Result<Reply>;
}

/// How much a device can do at once, and how much CPU it takes.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceInfo {
    pub(crate) slots: Option<usize>,
    pub(crate) cpu: CpuClaim,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CpuClaim {
    #[default]
    None,
    EvenShare,
    Threads(usize),
}

impl DeviceInfo {
    /// A device that takes any number of calls at once and no share of the thread budget.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes at most `slots` calls at once. The rest wait in the executor, in order of arrival,
    /// and leave the queue when their run is cancelled.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = Some(slots);
        self
    }

    /// Computes on the CPU, with an even share of what is left of the thread budget. Unless
    /// [`DeviceInfo::slots`] says otherwise, it takes one call for each thread.
    pub fn shares_cpu(mut self) -> Self {
        self.cpu = CpuClaim::EvenShare;
        self
    }

    /// As [`DeviceInfo::shares_cpu`], with exactly this many threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.cpu = CpuClaim::Threads(threads);
        self
    }
}

/// What a kernel tells the executor about itself. Made by `new`, or from a [`Signature`].
#[derive(Clone, Debug, Default)]
pub struct KernelInfo {
    signature: Option<Signature>,
}

impl KernelInfo {
    /// A kernel that takes whatever is wired to it, and returns the outputs that its node names.
    pub fn new() -> Self {
        Self::default()
    }

    /// The kernel's inputs and outputs, if it declares them.
    pub fn signature(&self) -> Option<&Signature> {
        self.signature.as_ref()
    }
}

impl From<Signature> for KernelInfo {
    fn from(signature: Signature) -> Self {
        Self { signature: Some(signature) }
    }
}

/// For a kernel that knows only what [`Program::with_signature`] declared.
impl From<&Program> for KernelInfo {
    fn from(program: &Program) -> Self {
        Self { signature: program.signature().cloned() }
    }
}

/// Where a program is being loaded, and what the executor offers its device.
#[derive(Debug)]
pub struct LoadContext<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) node: &'a Node,
    pub(crate) device: &'a Attached,
}

impl LoadContext<'_> {
    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.node.name
    }

    /// The name under which the executor knows the device.
    pub fn device(&self) -> &str {
        &self.device.name
    }

    /// How many outputs the node names. A kernel without a signature must return that many.
    pub fn output_count(&self) -> usize {
        self.node.outputs.values().len()
    }

    /// The constant wired to the kernel's input at `index`, or by the name `port`, if it is one.
    ///
    /// A device can upload or pack it now: it is the same on every call.
    pub fn constant(&self, index: usize, port: &str) -> Option<&Data> {
        let inputs = &self.node.inputs;
        let by_position = inputs.get(index).filter(|input| input.port.is_none());
        let input = by_position
            .or_else(|| inputs.iter().find(|input| input.port.as_deref() == Some(port)))?;
        match &self.graph.value(input.value).origin {
            Origin::Constant(data) => Some(data),
            Origin::Input | Origin::Node(_) => None,
        }
    }

    /// How many threads the device may compute on: its share of the executor's budget.
    pub fn threads(&self) -> usize {
        self.device.threads.get()
    }

    /// Threads for the device's blocking work, one for each slot, started on first request and
    /// shared by all its kernels. A device without a limit on slots gets [`LoadContext::threads`].
    ///
    /// # Errors
    /// If the OS refuses a thread.
    pub fn workers(&self) -> std::io::Result<Workers> {
        self.device.workers()
    }
}
