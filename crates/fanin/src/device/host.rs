//! The device that runs closures.

use std::sync::Arc;

use anyhow::Context as _;

use super::Subgraph;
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
        if let Some(Subgraph(graph)) = program.payload() {
            return Ok(super::subgraph::kernel(context.load_graph(graph).await?));
        }
        let Closure(make_kernel) = program.payload().with_context(|| {
            format!("device {:?} runs closures, not {}", context.device(), program.label())
        })?;
        make_kernel(program, context)
    }
}

type MakeKernel =
    dyn Fn(&Program, &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> + Send + Sync;

/// A factory, so that each kernel keeps its closure's type and boxes one future a call.
struct Closure(Box<MakeKernel>);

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
    Program::new("an async closure", payload).with_default_device(ASYNC)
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
    Program::new("a blocking closure", payload).with_default_device(BLOCKING)
}

struct TaskKernel<F> {
    closure: Arc<F>,
    info: KernelInfo,
}

#[async_trait]
impl<F, Fut, R> Kernel for TaskKernel<F>
where
    F: Fn(Call) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<R>> + Send,
    R: Into<Reply>,
{
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        (self.closure)(call).await.map(Into::into)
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
