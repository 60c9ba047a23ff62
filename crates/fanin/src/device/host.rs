//! The device that runs closures.

use std::sync::Arc;

use anyhow::Context as _;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::{
    Call, Device, DeviceInfo, Kernel, KernelInfo, LoadContext, Program, Reply, Workers, async_trait,
};

/// The built-in device for async closures.
pub(crate) const ASYNC: &str = "async";
/// The built-in device for blocking closures.
pub(crate) const BLOCKING: &str = "blocking";

/// The device that runs closures, and graphs as nodes.
///
/// Every executor has two: `"async"`, without a limit, and `"blocking"`, with a slot for each
/// thread. Add your own to give some closures a limit, or threads, of their own:
///
/// ```
/// # use fanin::{Executor, Host};
/// let executor = Executor::builder().device("database", Host::new().slots(8)).build()?;
/// # Ok::<(), fanin::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Host(DeviceInfo);

impl Host {
    /// A host device that takes any number of calls at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes at most `slots` calls at once.
    pub fn slots(self, slots: usize) -> Self {
        Self(self.0.slots(slots))
    }
}

#[async_trait]
impl Device for Host {
    fn info(&self) -> DeviceInfo {
        self.0.clone()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let HostPayload(payload) = program.payload().with_context(|| {
            format!("device {:?} runs closures, not {}", context.device(), program.label())
        })?;
        payload.load(program, context).await
    }
}

/// The payload of a program that a [`Host`] runs. It loads its own kernel.
pub(crate) struct HostPayload(pub(crate) Box<dyn Device>);

/// Makes a kernel that keeps its closure's type, and so boxes only one future for each call.
type MakeKernel =
    dyn Fn(&Program, &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> + Send + Sync;

struct Closure(Box<MakeKernel>);

#[async_trait]
impl Device for Closure {
    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        self.0(program, context)
    }
}

pub(crate) fn task<F, Fut, R>(closure: F) -> Program
where
    F: Fn(Call) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<R>> + Send,
    R: Into<Reply>,
{
    let closure = Arc::new(closure);
    let payload = Closure(Box::new(move |program, _| {
        Ok(Arc::new(TaskKernel { closure: closure.clone(), info: program.into() }))
    }));
    Program::new("an async closure", HostPayload(Box::new(payload))).with_default_device(ASYNC)
}

pub(crate) fn blocking(
    closure: impl Fn(&mut Call) -> anyhow::Result<Reply> + Send + Sync + 'static,
) -> Program {
    let closure = Arc::new(closure);
    let payload = Closure(Box::new(move |program, context| {
        Ok(Arc::new(BlockingKernel {
            closure: closure.clone(),
            workers: context.workers()?,
            inline_below: program.inline_limit(),
            info: program.into(),
        }))
    }));
    Program::new("a blocking closure", HostPayload(Box::new(payload))).with_default_device(BLOCKING)
}

struct TaskKernel<F> {
    closure: Arc<F>,
    info: KernelInfo,
}

/// Names an async closure's future, so that the compiler sees that it borrows nothing.
trait AsyncClosure: Send + Sync + 'static {
    type Reply: Into<Reply>;
    type Future: Future<Output = anyhow::Result<Self::Reply>> + Send;

    fn start(&self, call: Call) -> Self::Future;
}

impl<F, Fut, R> AsyncClosure for F
where
    F: Fn(Call) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<R>> + Send,
    R: Into<Reply>,
{
    type Reply = R;
    type Future = Fut;

    fn start(&self, call: Call) -> Fut {
        self(call)
    }
}

impl<F: AsyncClosure> Kernel for TaskKernel<F> {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    // What `async_trait` would write, less one more future around the closure's, and so one more move of the call.
    fn call<'a: 'b, 'b>(&'a self, call: Call) -> BoxFuture<'b, anyhow::Result<Reply>> {
        Box::pin(self.closure.start(call).map(|reply| reply.map(Into::into)))
    }
}

struct BlockingKernel<F> {
    closure: Arc<F>,
    workers: Workers,
    inline_below: usize,
    info: KernelInfo,
}

#[async_trait]
impl<F> Kernel for BlockingKernel<F>
where
    F: Fn(&mut Call) -> anyhow::Result<Reply> + Send + Sync + 'static,
{
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        if self.inline_below > 0 && call.size() < self.inline_below {
            return (self.closure)(&mut call);
        }
        let closure = self.closure.clone();
        self.workers.run(call, move |call| closure(call)).await
    }
}
