//! From scores to probabilities, and to the best few.

use fanin::{Call, DType, Error, ErrorKind, Program, Signature, Spec};

use super::last_axis;

/// Elements that either step goes through in some tens of microseconds.
const FEW: usize = 1 << 12;

/// Turns each vector along the last axis of `scores: f32[..]` into `probabilities`, in place where it can.
pub fn softmax() -> Program {
    let signature =
        Signature::new().input("scores", Spec::f32()).output("probabilities", Spec::f32());
    let softmax = |call: &mut Call| {
        let mut scores = call.take_input(0)?.into_mut()?;
        let width = last_axis("scores", scores.shape())?;
        for row in scores.as_mut_slice::<f32>()?.chunks_mut(width.max(1)) {
            let greatest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter_mut().for_each(|x| *x = (*x - greatest).exp());
            let sum = row.iter().copied().map(f64::from).sum::<f64>() as f32;
            row.iter_mut().for_each(|x| *x /= sum);
        }
        Ok(scores)
    };
    Program::blocking(softmax).with_label("softmax").with_signature(signature).inline_below(FEW)
}

/// The `k` greatest `values` along the last axis of `scores: f32[..]`, best first, and their `indices` as
/// `i64`. Of equal scores the earlier comes first, and NaN comes last. Fewer than `k` scores are an error.
pub fn top_k(k: usize) -> Program {
    let signature = Signature::new().input("scores", Spec::f32());
    let signature = signature.output("values", Spec::f32()).output("indices", Spec::i64());
    let top_k = move |call: &mut Call| {
        let scores = call.input(0)?;
        let width = last_axis("scores", scores.shape())?;
        if width < k {
            let message = format!("input \"scores\": cannot take the best {k} of {scores}");
            return Err(Error::new(ErrorKind::InvalidInput, message).into());
        }
        let shape = [&scores.shape()[..scores.shape().len() - 1], &[k]].concat();
        let mut values = call.alloc_output(0, DType::F32, &shape)?;
        let mut indices = call.alloc_output(1, DType::I64, &shape)?;
        let rows = scores.as_slice::<f32>()?.chunks(width.max(1));
        let best =
            rows.flat_map(|row| best(row, k).into_iter().map(|index| (row[index], index as i64)));
        let places = values.as_mut_slice()?.iter_mut().zip(indices.as_mut_slice()?);
        places.zip(best).for_each(|((value, index), best)| (*value, *index) = best);
        Ok([values, indices])
    };
    Program::blocking(top_k)
        .with_label(format!("top-{k}"))
        .with_signature(signature)
        .inline_below(FEW)
}

fn best(row: &[f32], k: usize) -> Vec<usize> {
    let by_rank = |&a: &usize, &b: &usize| {
        let nan_last = || row[a].is_nan().cmp(&row[b].is_nan());
        row[b].partial_cmp(&row[a]).unwrap_or_else(nan_last).then(a.cmp(&b))
    };
    let mut indices: Vec<_> = (0..row.len()).collect();
    if k < row.len() {
        indices.select_nth_unstable_by(k, by_rank);
    }
    indices.truncate(k);
    indices.sort_unstable_by(by_rank);
    indices
}
