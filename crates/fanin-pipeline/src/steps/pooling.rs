//! From a vector for each token to one of unit length for each text.

use fanin::{Call, DType, Program, Signature, Spec};

/// Elements that either step goes through in some tens of microseconds.
const FEW: usize = 1 << 16;

/// Averages `hidden: f32[batch, tokens, width]` over the tokens where `mask: i64[batch, tokens]` is
/// not zero, into `mean: f32[batch, width]`. A row without such tokens gives zeros.
pub fn mean_pool() -> Program {
    let signature = Signature::new()
        .input("hidden", Spec::f32().shape(["batch", "tokens", "width"]))
        .input("mask", Spec::i64().shape(["batch", "tokens"]))
        .output("mean", Spec::f32().shape(["batch", "width"]));
    let mean_pool = |call: &mut Call| {
        let [batch, tokens, width] = call.input(0)?.dims()?;
        let (hidden, mask) = (call.input(0)?.as_slice::<f32>()?, call.input(1)?.as_slice::<i64>()?);
        let mut means = call.alloc_output(0, DType::F32, [batch, width])?;
        if hidden.is_empty() {
            return Ok(means);
        }
        let rows = hidden.chunks(tokens * width).zip(mask.chunks(tokens));
        for (mean, (vectors, mask)) in means.as_mut_slice::<f32>()?.chunks_mut(width).zip(rows) {
            let mut count = 0_usize;
            for (vector, _) in vectors.chunks(width).zip(mask).filter(|&(_, &kept)| kept != 0) {
                mean.iter_mut().zip(vector).for_each(|(sum, x)| *sum += x);
                count += 1;
            }
            mean.iter_mut().for_each(|sum| *sum /= count.max(1) as f32);
        }
        Ok(means)
    };
    Program::blocking(mean_pool).with_label("mean-pool").with_signature(signature).inline_below(FEW)
}

/// Scales each vector along the last axis of `vectors: f32[..]` to unit length, in place where it
/// can, giving `unit`. A vector of zeros stays as it is.
pub fn normalize() -> Program {
    let signature = Signature::new().input("vectors", Spec::f32()).output("unit", Spec::f32());
    let normalize = |call: &mut Call| {
        let mut vectors = call.take_input(0)?.into_mut()?;
        let width = super::last_axis("vectors", vectors.shape())?;
        for vector in vectors.as_mut_slice::<f32>()?.chunks_mut(width.max(1)) {
            // In f64, where the square of no f32 overflows or vanishes.
            let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
            if length != 0.0 {
                vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
            }
        }
        Ok(vectors)
    };
    Program::blocking(normalize).with_label("normalize").with_signature(signature).inline_below(FEW)
}
