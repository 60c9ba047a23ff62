//! The ONNX device that uses tract, for its CUDA back end.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use fanin::{
    Call, DType, Device, DeviceInfo, Error, Kernel, KernelInfo, LoadContext, Port, Program, Reply,
    Spec, Tensor, Workers, async_trait,
};
use prost::Message;
use tract::prelude::{DatumType, OnnxOptions, Runnable, Runtime};
use tract::prelude::{Model as Typed, Tensor as Theirs, *};

use crate::model::for_load;
use crate::proto::{Attribute, Operator, ValueInfo, element};
use crate::{Model, signature};

/// A load that takes longer is taken to be compiling kernels.
const USUAL_LOAD: Duration = Duration::from_secs(3);

/// Runs ONNX models on GPU 0 with [tract](https://github.com/sonos/tract), which loads CUDA 13 at run
/// time: the driver, cudart, NVRTC, cuBLAS, cuDNN and the toolkit's headers.
///
/// The first load on a machine compiles tract's kernels into a cache on disk. That takes minutes, and is
/// announced by a `tracing` warning. Inputs and outputs are copied and pass through the host, and a call
/// that has started cannot be interrupted.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tract {
    runtime: &'static str,
    slots: usize,
    memory: Option<u64>,
}

impl Tract {
    /// A device that computes on the GPU.
    pub fn cuda() -> Self {
        Self { runtime: "cuda", slots: 1, memory: None }
    }

    /// A device that computes each call on one core, to try a model where there is no GPU.
    pub fn cpu() -> Self {
        Self { runtime: "cpu", ..Self::cuda() }
    }

    /// Takes at most `slots` calls at once, each on a thread and a stream of its own. The default, one,
    /// suits batching.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// Refuses a model once the weights of those that are loaded would exceed `bytes`.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Looks for the driver and the libraries, and compiles nothing. This blocks.
    ///
    /// # Errors
    /// Says what is missing.
    pub fn check(&self) -> anyhow::Result<()> {
        self.runtime().map(drop)
    }

    fn runtime(&self) -> anyhow::Result<Runtime> {
        let found = tract::runtime_for_name(self.runtime);
        found.map_err(|cause| anyhow!("tract cannot use {}: {}", self.runtime, cause.root_cause()))
    }

    fn prepare(&self, model: &Model) -> anyhow::Result<Runnable> {
        let (runtime, model) = (self.runtime()?, translate(model)?);
        let (preparing, prepared) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let thread = scope.spawn(move || (runtime.prepare(model), preparing).0);
            let is_slow = prepared.recv_timeout(USUAL_LOAD) == Err(RecvTimeoutError::Timeout);
            if is_slow && self.runtime == "cuda" {
                tracing::warn!(
                    "compiling GPU kernels, which takes minutes on a machine's first load"
                );
            }
            // tract panics if it cannot make its context.
            thread.join().unwrap_or_else(|panic| bail!("tract {}", Error::from_panic(&*panic)))
        })
    }
}

fn translate(model: &Model) -> anyhow::Result<Typed> {
    let signature = model.signature();
    for port in signature.inputs().iter().chain(signature.outputs()) {
        datum_type(port)?;
    }
    let mut proto = model.flattened()?;
    signature::forget_placeholders(proto.main_mut());
    // tract parses names as arithmetic, and refuses a model unless it can prove what is declared.
    let graph = proto.main_mut();
    let shapes = graph.inputs.iter_mut().filter_map(|value| value.shape_mut()?.as_mut());
    let mut names = Vec::new();
    for dim in shapes.flat_map(|shape| &mut shape.dims) {
        // It needs a name for every free extent, and those without one are independent.
        dim.extent.take_if(|extent| *extent < 0);
        let name = dim.name.take();
        if dim.extent.is_none() {
            let known = names.iter().position(|earlier| name.is_some() && *earlier == name);
            dim.name = Some(format!("n{}", known.unwrap_or(names.len())));
            names.push(name);
        }
    }
    graph.outputs.iter_mut().filter_map(|value| value.shape_mut()).for_each(|shape| *shape = None);
    // An `i64` that comes from a shape stays a formula until it is cast to another type.
    for (value, port) in graph.outputs.iter_mut().zip(signature.outputs()) {
        if datum_type(port)? == DatumType::I64 {
            let name = format!("{}/fanin:evaluated", value.name);
            let cast = Operator::new("Cast", &[&value.name], &name);
            let to = element::number(Some(DType::U64));
            graph.operators.push(cast.with(Attribute::int("to", to.into())));
            *value = ValueInfo::new(&name, &Spec::of(DType::U64));
        }
    }
    proto.weights_mut().into_iter().try_for_each(|weight| weight.inline())?;
    let options = OnnxOptions { ignore_value_info: true, ..OnnxOptions::default() };
    tract::onnx()?.load_buffer_with_options(&proto.encode_to_vec(), options)?.into_model()
}

#[async_trait]
impl Device for Tract {
    fn info(&self) -> DeviceInfo {
        self.memory.into_iter().fold(DeviceInfo::new().slots(self.slots), DeviceInfo::memory)
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let (options, model) = (self.clone(), for_load(program, context).await?);
        let loading = tokio::task::spawn_blocking(move || {
            let runnable = options.prepare(&model);
            let runnable = runnable.map_err(|cause| model.error(&anyhow!("{cause:#}")))?;
            anyhow::Ok(Session { runnable, model })
        });
        let session = Arc::new(loading.await??);
        let info = session.model.signature().clone().into();
        Ok(Arc::new(ModelKernel { session, info, workers: context.workers()? }))
    }
}

struct ModelKernel {
    session: Arc<Session>,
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
    runnable: Runnable,
    model: Model,
}

impl Session {
    fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let inputs = (0..call.input_count()).map(|index| to_tract(call.input(index)?));
        let outputs = self.runnable.run(inputs.collect::<anyhow::Result<Vec<_>>>()?);
        let outputs = outputs.map_err(|cause| anyhow!("{cause:#}"))?;
        let declared = outputs.iter().zip(self.model.signature().outputs()).enumerate();
        // This undoes the cast of `i64` outputs, which keeps every bit.
        declared
            .map(|(index, (output, port))| {
                from_tract(&output.convert_to(datum_type(port)?)?, call, index)
            })
            .collect()
    }
}

macro_rules! conversions {
    ($($variant:ident($ty:ty)),*) => {
        fn datum_type(port: &Port) -> anyhow::Result<DatumType> {
            match port.ty().spec().and_then(|spec| spec.dtype()).context("a tensor has no type")? {
                $(DType::$variant => Ok(DatumType::$variant),)*
                other => bail!("{:?} is of type {other}, which tract lacks", port.name()),
            }
        }

        fn to_tract(input: &Tensor) -> anyhow::Result<Theirs> {
            match input.dtype() {
                $(DType::$variant => Theirs::from_slice(input.shape(), input.as_slice::<$ty>()?),)*
                other => bail!("tract lacks the type {other}"),
            }
        }

        fn from_tract(output: &Theirs, call: &Call, index: usize) -> anyhow::Result<Tensor> {
            match output.datum_type()? {
                $(DatumType::$variant => {
                    let mut ours = call.alloc_output(index, DType::$variant, output.shape()?)?;
                    // An empty tensor's bytes are not aligned.
                    if !ours.shape().contains(&0) {
                        ours.as_mut_slice::<$ty>()?.copy_from_slice(output.as_slice()?);
                    }
                    Ok(ours.freeze())
                })*
            }
        }
    };
}

conversions! {
    F16(fanin::f16), F32(f32), F64(f64), I8(i8), I16(i16), I32(i32), I64(i64),
    U8(u8), U16(u16), U32(u32), U64(u64), Bool(bool)
}
