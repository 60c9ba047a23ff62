//! The ONNX device that needs nothing installed.

mod convert;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow, ensure};
use fanin::{
    Call, DType, Device, DeviceInfo, Kernel, KernelInfo, LoadContext, Port, Program, Reply,
    Signature, Workers, async_trait,
};
use rten::{ModelOptions, NodeId, RunOptions, ThreadPool};

use crate::model::{ModelFile, in_file, read_signature};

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
        let (session, signature) =
            loading.await.map_err(|cause| in_file(path, &cause.into()))??;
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

struct Session {
    model: rten::Model,
    inputs: Vec<Endpoint>,
    outputs: Vec<Endpoint>,
    threads: Arc<ThreadPool>,
}

/// A model's input or output, as declared and as rten knows it.
struct Endpoint {
    name: String,
    dtype: DType,
    id: NodeId,
}

impl Session {
    fn load(
        path: &Path,
        given: Option<Signature>,
        threads: Arc<ThreadPool>,
    ) -> anyhow::Result<(Self, Signature)> {
        let declared = read_signature(path)?;
        let signature = given.unwrap_or_else(|| declared.clone());
        let load = || {
            let mut options = ModelOptions::with_all_ops();
            options.prepack_weights(true);
            // rten goes by the extension, and needs a path only to find weights in other files.
            let model = match path.extension() {
                Some(extension) if extension.eq_ignore_ascii_case("onnx") => {
                    options.load_file(path)?
                }
                _ => options.load(std::fs::read(path)?)?,
            };
            let inputs = endpoints("input", &model, signature.inputs(), declared.inputs())?;
            let outputs = endpoints("output", &model, signature.outputs(), declared.outputs())?;
            Ok(Self { model, inputs, outputs, threads })
        };
        Ok((load().map_err(|cause| in_file(path, &cause))?, signature))
    }

    fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (index, input) in self.inputs.iter().enumerate() {
            inputs.push((input.id, convert::narrow(&input.name, call.input(index)?)?));
        }
        let wanted: Vec<_> = self.outputs.iter().map(|output| output.id).collect();
        let options = RunOptions::default().with_thread_pool(Some(self.threads.clone()));
        let values = self.model.run(inputs, &wanted, Some(options))?;

        let outputs = values.into_iter().zip(&self.outputs).enumerate();
        outputs
            .map(|(index, (value, output))| convert::widen(value, output.dtype, call, index))
            .collect()
    }
}

/// Looks up `ports`, which may be a caller's correction of the `declared` ones.
fn endpoints(
    side: &str,
    model: &rten::Model,
    ports: &[Port],
    declared: &[Port],
) -> anyhow::Result<Vec<Endpoint>> {
    let dtype = |port: &Port| port.ty().spec()?.dtype();
    let endpoint = |port: &Port| {
        let name = port.name();
        let missing = || anyhow!("the model has no {side} {name:?}");
        let own =
            declared.iter().find(|own| own.name() == name).and_then(dtype).ok_or_else(missing)?;
        ensure!(dtype(port) == Some(own), "{side} {name:?} is of type {own}, not {}", port.ty());
        ensure!(
            convert::supports(own),
            "{side} {name:?} is of type {own}, which the embedded device cannot compute"
        );
        Ok(Endpoint {
            name: name.to_owned(),
            dtype: own,
            id: model.find_node(name).ok_or_else(missing)?,
        })
    };
    ports.iter().map(endpoint).collect()
}
