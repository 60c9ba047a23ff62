//! What every ONNX device makes of a model.

use std::sync::Arc;

use fanin::{Call, Kernel, KernelInfo, LoadContext, Reply, Workers, async_trait};

use crate::Model;

/// A model that an engine has loaded.
pub(crate) trait Engine: Send + Sync + 'static {
    /// The work for one call, and what is dropped when nobody waits for that work any more.
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)>;
}

pub(crate) trait Work: FnOnce(&mut Call) -> anyhow::Result<Reply> + Send + 'static {}

impl<F: FnOnce(&mut Call) -> anyhow::Result<Reply> + Send + 'static> Work for F {}

/// Runs `open` off the async workers, and off the device's, where it would hold up other plans' calls.
pub(crate) async fn load<E: Engine>(
    model: Model,
    context: &LoadContext<'_>,
    open: impl FnOnce(&Model) -> anyhow::Result<E> + Send + 'static,
) -> anyhow::Result<Arc<dyn Kernel>> {
    let opened = model.clone();
    let loading = tokio::task::spawn_blocking(move || open(&opened));
    let engine = loading.await.unwrap_or_else(|panic| Err(panic.into()));
    let engine = Arc::new(engine.map_err(|cause| model.error(&cause))?);
    let info = model.signature().clone().into();
    Ok(Arc::new(ModelKernel { engine, info, workers: context.workers()? }))
}

struct ModelKernel<E> {
    engine: Arc<E>,
    workers: Workers,
    info: KernelInfo,
}

#[async_trait]
impl<E: Engine> Kernel for ModelKernel<E> {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let (work, _while_wanted) = self.engine.clone().prepare()?;
        self.workers.run(call, work).await
    }
}
