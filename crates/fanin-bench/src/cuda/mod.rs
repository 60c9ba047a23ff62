//! `fanin-bench cuda`: the CUDA device beside cudarc by hand, and MiniLM beside tract alone.

#![allow(unsafe_code, reason = "nothing checks a kernel's arguments")]

mod launches;
#[cfg(feature = "tract")]
mod minilm;
mod uploads;

use std::sync::Arc;

use fanin::{DType, Executor, Graph, Plan, Spec};
use fanin_cuda::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use fanin_cuda::cudarc::nvrtc;
use fanin_cuda::{Code, Cuda, Launch};

use crate::measure::Bench;

/// Adds `turns` to each element, one at a time.
const SOURCE: &str = r#"
    extern "C" __global__ void count(const float* x, float* y, unsigned n, unsigned turns) {
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        float sum = x[i];
        for (unsigned turn = 0; turn < turns; turn++) sum += 1.0f;
        y[i] = sum;
    }"#;

#[derive(clap::Args)]
pub struct Args {
    /// The size of a batch in the cases `upload` and `overlap`.
    #[arg(long, default_value_t = 64 << 10, value_parser = clap::value_parser!(u32).range(1..=1 << 18))]
    batch_kib: u32,
    /// MiniLM's ONNX file, in place of the download.
    #[cfg(feature = "tract")]
    #[arg(long, value_name = "FILE")]
    model: Option<std::path::PathBuf>,
}

pub fn run(bench: &mut Bench, args: &Args) -> anyhow::Result<()> {
    let cuda = Cuda::open(0)?;
    eprintln!("on {}", cuda.gpu().name);
    let by_hand = ByHand::new(&cuda)?;
    launches::run(bench, &cuda, &by_hand)?;
    uploads::run(bench, &cuda, &by_hand, args.batch_kib as usize * 256)?;
    #[cfg(feature = "tract")]
    minilm::run(bench, args.model.as_deref())?;
    #[cfg(not(feature = "tract"))]
    eprintln!("the MiniLM cases need `--features tract`");
    Ok(())
}

/// `length` nodes in a line from `x` to `y`.
fn chain(bench: &Bench, cuda: &Cuda, length: usize, turns: u32) -> anyhow::Result<Plan> {
    // SAFETY: the graph gives it one tensor of floats, and the kernel writes as many.
    let program = unsafe {
        fanin_cuda::kernel(Code::cuda(SOURCE, "count"), move |call| {
            let x = call.input(0)?;
            let n = u32::try_from(x.len())?;
            Ok(Launch::for_each(n).output(DType::F32, x.shape()).fills_outputs().arg(n).arg(turns))
        })
    };
    let mut graph = Graph::builder("chain");
    let x = graph.input("x", Spec::f32());
    let node = |x, n| graph.node(format!("n{n}"), program.clone()).on("gpu").input(x).output();
    let y = (0..length).fold(x, node);
    graph.output("y", y);
    let executor = Executor::builder().device("gpu", cuda.clone()).build()?;
    Ok(bench.runtime.block_on(executor.load(&graph.build()?))?)
}

/// The same kernel with cudarc alone.
struct ByHand {
    function: CudaFunction,
    streams: [Arc<CudaStream>; 2],
}

impl ByHand {
    fn new(cuda: &Cuda) -> anyhow::Result<Self> {
        let context = cuda.context();
        // SAFETY: every use here is ordered by a synchronise or an event. Tracking would slow this peer.
        unsafe { context.disable_event_tracking() };
        let function = context.load_module(nvrtc::compile_ptx(SOURCE)?)?.load_function("count")?;
        Ok(Self { function, streams: [context.new_stream()?, context.new_stream()?] })
    }

    fn zeros(&self, len: usize) -> anyhow::Result<CudaSlice<f32>> {
        let zeros = self.streams[0].alloc_zeros(len)?;
        self.streams[0].synchronize()?;
        Ok(zeros)
    }

    fn launch(&self, x: &CudaSlice<f32>, y: &mut CudaSlice<f32>, turns: u32) -> anyhow::Result<()> {
        let n = u32::try_from(x.len().min(y.len()))?;
        let (grid_dim, block_dim) = ((n.div_ceil(256), 1, 1), (256, 1, 1));
        let mut launch = self.streams[0].launch_builder(&self.function);
        launch.arg(x).arg(y).arg(&n).arg(&turns);
        // SAFETY: those are the kernel's parameters, and both buffers have `n` floats.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        Ok(())
    }
}
