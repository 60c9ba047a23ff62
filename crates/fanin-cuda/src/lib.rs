//! Run CUDA kernels and cuBLAS as nodes of a fanin graph. The driver is loaded at run time, so this
//! builds without a toolkit or a GPU.
//!
//! ```no_run
//! use fanin::{DType, Executor, Graph, Request, Spec};
//! use fanin_cuda::{Code, Cuda, Launch};
//!
//! const SOURCE: &str = r#"
//!     extern "C" __global__ void twice(const float* x, float* y, unsigned n) {
//!         unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
//!         if (i < n) y[i] = 2 * x[i];
//!     }"#;
//!
//! # async fn double() -> anyhow::Result<()> {
//! // SAFETY: the arguments are those of `twice`, which stays within `n` floats of each.
//! let twice = unsafe {
//!     fanin_cuda::kernel(Code::cuda(SOURCE, "twice"), |call| {
//!         let x = call.input(0)?;
//!         anyhow::ensure!(x.dtype() == DType::F32, "expected f32, got {x}");
//!         let n = u32::try_from(x.len())?;
//!         Ok(Launch::for_each(n).output(DType::F32, x.shape()).arg(n))
//!     })
//! };
//! let mut graph = Graph::builder("double");
//! let x = graph.input("x", Spec::f32());
//! let y = graph.node("twice", twice).on("gpu").input(x).output();
//! graph.output("y", y);
//!
//! let executor = Executor::builder().device("gpu", Cuda::open(0)?).build()?;
//! let plan = executor.load(&graph.build()?).await?;
//! let outputs = plan.run(Request::new().input(x, [1.0_f32, 2.0])).await?;
//! # Ok(()) }
//! ```

#![allow(unsafe_code, reason = "a GPU reads and writes memory behind the compiler's back")]

mod code;
mod constants;
mod device;
mod driver;
mod gpu;
mod inputs;
mod launch;
mod loaded;
mod memory;
mod options;
mod program;
mod queue;
mod resident;
mod stream;
#[cfg(test)]
mod tests;
mod view;
mod watcher;
mod work;

pub use code::Code;
pub use cudarc;
pub use device::Cuda;
pub use driver::{GpuInfo, gpus};
pub use gpu::CudaStats;
pub use launch::Launch;
pub use options::CudaBuilder;
pub use program::{blas, closure, kernel};
pub use view::{Input, Output};
pub use work::Work;
