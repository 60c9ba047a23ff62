//! The GPU's programs.

#![allow(unsafe_code, reason = "nothing checks a kernel's arguments")]

use anyhow::ensure;
use fanin::{DType, Program, Signature, Spec};
use fanin_cuda::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use fanin_cuda::cudarc::cublas::{Gemm, GemmConfig};
use fanin_cuda::{Code, Launch};

const SOURCE: &str = include_str!("kernels.cu");

pub fn normalize() -> Program {
    elementwise("normalize", DType::U8)
}

pub fn relu() -> Program {
    elementwise("relu", DType::F32)
}

fn elementwise(entry: &str, input: DType) -> Program {
    // SAFETY: both kernels read `n` elements of the type that the signature checks, and write `n` floats.
    let program = unsafe {
        fanin_cuda::kernel(Code::cuda(SOURCE, entry), |call| {
            let x = call.input(0)?;
            let n = u32::try_from(x.len())?;
            Ok(Launch::for_each(n).output(DType::F32, x.shape()).fills_outputs().arg(n))
        })
    };
    program.with_signature(Signature::new().input("x", Spec::of(input)).output("y", Spec::f32()))
}

/// Multiplies rows by a matrix of weights.
pub fn dense() -> Program {
    fanin_cuda::blas(|work, blas| {
        let (x, weights) = (work.input::<f32>(0)?, work.input::<f32>(1)?);
        let ([rows, inner], [height, width]) = (x.dims()?, weights.dims()?);
        ensure!(inner == height, "rows of {inner} do not fit weights for {height}");
        let mut y = work.output::<f32>([rows, width])?;
        // cuBLAS reads columns, so it is asked for the transposed product.
        let (m, n, k) = (width.try_into()?, rows.try_into()?, inner.try_into()?);
        let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, 1.0, 0.0);
        let config = GemmConfig { transa, transb, m, n, k, alpha, lda: m, ldb: k, beta, ldc: m };
        // SAFETY: the extents are those of the three tensors.
        Ok(unsafe { blas.gemm(config, &weights, &x, &mut y) }?)
    })
}

/// The `k` greatest scores of each row, and their classes.
pub fn top_k(k: u32) -> Program {
    // SAFETY: the kernel reads `rows × width` floats, and writes `rows × k` elements of each output.
    unsafe {
        fanin_cuda::kernel(Code::cuda(SOURCE, "top_k"), move |call| {
            let scores = call.input(0)?;
            ensure!(call.input_count() == 1 && scores.dtype() == DType::F32, "expected f32 scores");
            u32::try_from(scores.len())?;
            let [rows, width] = scores.dims()?.map(|extent| extent as u32);
            ensure!(k <= width, "there are only {width} classes");
            let shape = [rows as usize, k as usize];
            let launch = Launch::for_each(rows).output(DType::F32, shape).output(DType::U32, shape);
            Ok(launch.arg(rows).arg(width).arg(k))
        })
    }
}
