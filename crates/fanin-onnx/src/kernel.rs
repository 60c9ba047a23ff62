//! What every ONNX device makes of a model.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fanin::{
    Call, Error, ErrorKind, Health, Kernel, KernelInfo, LoadContext, MemoryBudget,
    MemoryReservation, Reply, Workers, async_trait,
};

use crate::{Model, coupling, signature};

/// A model that an engine has loaded.
pub(crate) trait Engine: Send + Sync + 'static {
    /// The work for one call, and what is dropped when nobody waits for that work any more.
    fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)>;

    /// Why its device can do no more work, if that is so. It is asked after a call has failed, and may block.
    fn fault(&self) -> Option<anyhow::Error> {
        None
    }
}

pub(crate) trait Work: FnOnce(&mut Call) -> anyhow::Result<Reply> + Send + 'static {}

impl<F: FnOnce(&mut Call) -> anyhow::Result<Reply> + Send + 'static> Work for F {}

/// Gives the kernel the engine that the device has for this model, and calls `open` only if it has none.
pub(crate) async fn load<E: Engine>(
    model: Model,
    context: &LoadContext<'_>,
    open: impl FnOnce(&Model) -> anyhow::Result<E> + Send + 'static,
) -> anyhow::Result<Arc<dyn Kernel>> {
    let (key, bytes, budget) = (model.load_key(), model.weight_bytes(), context.memory().clone());
    let loaded = context.share(key, bytes, || Loaded::open(model, budget, open)).await?;
    let info =
        KernelInfo::from(loaded.model.signature().clone()).with_coupled_rows(loaded.couples_rows);
    Ok(Arc::new(ModelKernel {
        loaded,
        info,
        workers: context.workers()?,
        health: context.health(),
    }))
}

/// What all kernels of one model on one device share.
struct Loaded<E> {
    engine: Arc<E>,
    model: Model,
    couples_rows: bool,
    /// For those that `model` could not leave on disk, beside the engine's own copies.
    _weights_in_memory: MemoryReservation,
}

impl<E: Engine> Loaded<E> {
    /// Runs `open` off the async workers, and off the device's, where it would hold up other plans' calls.
    async fn open(
        model: Model,
        budget: MemoryBudget,
        open: impl FnOnce(&Model) -> anyhow::Result<E> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let loading = tokio::task::spawn_blocking(move || {
            let load = || {
                let mut proto = model.flattened()?;
                let in_memory = proto.weights_mut().iter().map(|it| it.bytes_in_memory()).sum();
                let (_weights_in_memory, couples_rows) =
                    (budget.hold(in_memory)?, coupling::couples_rows(&proto));
                drop(proto);
                Ok(Self {
                    engine: open(&model)?.into(),
                    model: model.clone(),
                    couples_rows,
                    _weights_in_memory,
                })
            };
            let loaded =
                catch_unwind(AssertUnwindSafe(load)).unwrap_or_else(|panic| Err(crashed(&*panic)));
            loaded.map_err(|cause| model.error(&cause))
        });
        loading.await?
    }
}

struct ModelKernel<E> {
    loaded: Arc<Loaded<E>>,
    workers: Workers,
    health: Health,
    info: KernelInfo,
}

#[async_trait]
impl<E: Engine> Kernel for ModelKernel<E> {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let (work, _while_wanted) = self.loaded.engine.clone().prepare()?;
        let (loaded, health) = (self.loaded.clone(), self.health.clone());
        let blame = move |error: anyhow::Error, engine: &E| {
            // Asking may wait for other models' work, which a client's mistake should not cost.
            let kind = error.downcast_ref().map(Error::kind);
            let may_be_lost = !matches!(
                kind,
                Some(ErrorKind::InvalidInput | ErrorKind::Cancelled | ErrorKind::OutOfMemory)
            );
            may_be_lost.then(|| engine.fault()).flatten().map_or(error, |it| health.fail(it).into())
        };
        let work = move |call: &mut Call| {
            run(&loaded.model, work, call).map_err(|it| blame(it, &loaded.engine))
        };
        self.workers.run(call, work).await
    }
}

/// Does `work`, and says whose fault a failure is.
fn run(model: &Model, work: impl Work, call: &mut Call) -> anyhow::Result<Reply> {
    // First, as the work may take the inputs.
    let disagreement = signature::disagreement(model.signature(), call);
    let reply = catch_unwind(AssertUnwindSafe(|| work(call)));
    match (reply.map_err(|panic| model.error(&crashed(&*panic)))?, disagreement) {
        (Err(cause), Some(disagreement)) => {
            let error = Error::from(cause);
            Err(match error.kind() {
                ErrorKind::KernelFailed | ErrorKind::InvalidInput => {
                    Error::caused_by(ErrorKind::InvalidInput, disagreement, error).into()
                }
                _ => error.into(),
            })
        }
        (reply, _) => reply,
    }
}

/// The driver's name for that error.
pub(crate) const GPU_LACKS_MEMORY: &str = "CUDA_ERROR_OUT_OF_MEMORY";

pub(crate) fn gpu_lacks_memory() -> anyhow::Error {
    Error::new(ErrorKind::OutOfMemory, "not enough memory on the GPU").into()
}

/// The error for a panic in an engine.
fn crashed(panic: &(dyn Any + Send)) -> anyhow::Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    // tract unwraps the result of an allocation.
    if text.contains(GPU_LACKS_MEMORY) {
        return gpu_lacks_memory();
    }
    let message = format!(
        "the engine met an internal error ({text}); another device may run the model, such as \
         `--device ort`"
    );
    Error::new(ErrorKind::Panicked, message).into()
}

#[cfg(test)]
mod tests {
    use fanin::{Device, Executor, Program, Request, Spec};

    use super::*;
    use crate::model::for_load;
    use crate::test::ModelBuilder;

    #[derive(Clone, Copy)]
    enum Faulty {
        PanicsInLoad,
        PanicsInCall,
        LacksMemory,
        LacksGpuMemory,
        LosesGpu,
    }

    #[async_trait]
    impl Device for Faulty {
        async fn load(
            &self,
            program: &Program,
            context: &LoadContext<'_>,
        ) -> anyhow::Result<Arc<dyn Kernel>> {
            let (fault, budget) = (*self, context.memory().clone());
            let open = move |_: &Model| match fault {
                Self::PanicsInLoad => panic!("a bug"),
                Self::LacksMemory => Ok(budget.hold(u64::MAX).map(|_| fault)?),
                _ => Ok(fault),
            };
            load(for_load(program, context).await?, context, open).await
        }
    }

    impl Engine for Faulty {
        fn prepare(self: Arc<Self>) -> anyhow::Result<(impl Work, impl Send)> {
            let detail = if let Self::LacksGpuMemory = *self { GPU_LACKS_MEMORY } else { "" };
            Ok((move |call: &mut Call| panic!("a bug in {} {detail}", call.node()), ()))
        }

        fn fault(&self) -> Option<anyhow::Error> {
            matches!(self, Self::LosesGpu).then(|| anyhow::anyhow!("an illegal address"))
        }
    }

    #[tokio::test]
    async fn an_engines_failure_names_the_file_and_keeps_its_kind() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("faulty.onnx");
        let model = ModelBuilder::new().input("x", Spec::f32()).operator("Relu", ["x"], "y");
        std::fs::write(&path, model.output("y", Spec::f32()).to_bytes()).unwrap();
        let graph = Model::read(&path).unwrap().graph("onnx").unwrap();

        for (fault, kind, cause) in [
            (Faulty::PanicsInLoad, ErrorKind::Panicked, "a bug"),
            (Faulty::PanicsInCall, ErrorKind::Panicked, "a bug in"),
            (Faulty::LacksMemory, ErrorKind::OutOfMemory, "not enough memory"),
            (Faulty::LacksGpuMemory, ErrorKind::OutOfMemory, "on the GPU"),
            (Faulty::LosesGpu, ErrorKind::DeviceLost, "an illegal address"),
        ] {
            let executor =
                Executor::builder().memory(1 << 20).device("onnx", fault).build().unwrap();
            let request = Request::new().input("x", [1.0_f32]);
            let error =
                async { executor.load(&graph).await?.run(request).await }.await.unwrap_err();
            let message = error.to_string();
            assert_eq!(error.kind(), kind, "{message}");
            let is_lost = executor.devices()[0].fault.is_some();
            assert_eq!(is_lost, kind == ErrorKind::DeviceLost);
            assert!(
                (is_lost || message.contains(path.to_str().unwrap())) && message.contains(cause),
                "{message}"
            );
        }
    }
}
