//! What a CUDA device can run.

use std::sync::Arc;

use anyhow::Result;
use cudarc::cublas::CudaBlas;
use fanin::{Call, Program};

use crate::{Code, Launch, Work};

pub(crate) type Planner = dyn Fn(&Call) -> Result<Launch> + Send + Sync;
pub(crate) type Body = dyn Fn(&Work<'_>) -> Result<()> + Send + Sync;

/// The payload of a CUDA program.
pub(crate) enum Payload {
    Kernel(Code, Arc<Planner>),
    Closure { body: Arc<Body>, uses_blas: bool },
}

/// A program that launches `code` once for each call, as `launch` says.
///
/// The kernel's parameters are a pointer for each tensor among the node's inputs, null if it is absent;
/// then one for each [output](Launch::output); and then the [scalars](Launch::arg). `launch` sees the
/// inputs' types and shapes, but their elements may be on the GPU.
///
/// # Safety
/// For every call that `launch` accepts, the kernel must have those parameters, stay within those
/// tensors, and not write to its inputs. [`Program::with_signature`] can check types and shapes.
pub unsafe fn kernel(
    code: Code,
    launch: impl Fn(&Call) -> Result<Launch> + Send + Sync + 'static,
) -> Program {
    Program::new(format!("CUDA kernel {:?}", code.entry), Payload::Kernel(code, Arc::new(launch)))
}

/// A program that enqueues work of its own on the call's stream, with anything that is built on cudarc.
///
/// `body` runs with the GPU's context bound. It usually runs on a Tokio worker, so it must not wait
/// for the GPU. The first call with each set of input shapes runs on a blocking thread, because
/// libraries load their kernels then.
///
/// The node's outputs are those that `body` requests from [`Work`], in that order.
pub fn closure(body: impl Fn(&Work<'_>) -> Result<()> + Send + Sync + 'static) -> Program {
    Program::new("a CUDA closure", Payload::Closure { body: Arc::new(body), uses_blas: false })
}

/// As [`closure`], with a cuBLAS handle for the call's stream. The handles are made at load, and shared
/// by all nodes, so leave their settings as they are.
pub fn blas(body: impl Fn(&Work<'_>, &CudaBlas) -> Result<()> + Send + Sync + 'static) -> Program {
    let body = Arc::new(move |work: &Work<'_>| work.raw.with_blas(&mut |blas| body(work, blas)));
    Program::new("a cuBLAS closure", Payload::Closure { body, uses_blas: true })
}
