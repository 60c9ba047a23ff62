//! Scaled dot-product attention, which never holds more scores than those of a few rows.

use anyhow::Context as _;
use rayon::prelude::*;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_simd::SimdOp;
use rten_tensor::Matrix;
use rten_vecmath as vecmath;

use super::binary::{Arithmetic, add_optional, scaled, select};
use super::matmul::{Product, matmul};
use super::matrices::Matrices;
use super::node::Node;
use super::softmax::{as_in_opset, softmax};
use super::unary::test;
use crate::embedded::array::{Array, Reader, Type, broadcast_shapes};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;
use crate::packed_attention::PackedAttention;

/// Queries whose scores are held at once: enough to pay for packing the keys, and few enough for the cache.
const QUERIES: usize = 128;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    match kind {
        "fanin.Attention" => fused(node).map(Some),
        "fanin.PackedAttention" => packed(node).map(Some),
        _ => Ok(None),
    }
}

fn packed(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let heads = node.count("heads")?;
    Ok(Kernel::new(move |cx, mut inputs| {
        let (x, lengths) = (inputs.array(0)?.contiguous(cx)?, inputs.array(1)?.contiguous(cx)?);
        let bias = inputs.optional(2)?.map(|bias| bias.contiguous(cx)).transpose()?;
        let bias = bias.as_ref().map(Array::elements).transpose()?;
        let attention =
            PackedAttention::new(x.elements()?, x.dims()?, lengths.elements()?, bias, heads)?;
        let mut y = Array::new(cx, Type::F32, &attention.output_shape())?;
        let blocks = attention.blocks(y.elements_mut()?).into_par_iter();
        blocks.try_for_each(|block| cx.check_cancelled().map(|()| block.compute()))?;
        Ok(y)
    }))
}

fn fused(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let (opset, axis) = (node.opset(), node.int("axis").context("it has no axis")?);
    let (scale, zeroes_nan) = (node.float("scale").unwrap_or(1.0), node.flag("zeroes_nan", false));
    Ok(Kernel::new(move |cx, mut inputs| {
        let (queries, keys, values, mask) =
            (inputs.array(0)?, inputs.array(1)?, inputs.array(2)?, inputs.optional(3)?);
        Attention { queries, keys, values, mask, scale, zeroes_nan }.along(cx, opset, axis)
    }))
}

/// `softmax(scale * queries * keys + mask) * values`, where `keys` has a column for each key.
pub(super) struct Attention {
    pub(super) queries: Array,
    pub(super) keys: Array,
    pub(super) values: Array,
    pub(super) mask: Option<Array>,
    pub(super) scale: f32,
    /// Whether a query that may attend to nothing gives zeros, and not NaN.
    pub(super) zeroes_nan: bool,
}

impl Attention {
    pub(super) fn compute(self, cx: Context<'_>) -> anyhow::Result<Array> {
        self.along(cx, 13, -1)
    }

    /// With the softmax along `axis` as `opset` means it.
    fn along(self, cx: Context<'_>, opset: i64, axis: i64) -> anyhow::Result<Array> {
        let scores = Product::of(self.queries.shape(), self.keys.shape())?;
        let is_plain = |x: &Array| x.ty().stored() == Type::F32 && x.rank() >= 2 && !x.is_empty();
        let keeps_shape = |mask: &Array| {
            mask.ty().stored() == Type::F32
                && broadcast_shapes(mask.shape(), &scores.result)
                    .is_ok_and(|all| all == scores.result)
        };
        if [&self.queries, &self.keys, &self.values].into_iter().all(is_plain)
            && [-1, scores.result.len() as i64 - 1].contains(&axis)
            && self.mask.as_ref().is_none_or(keeps_shape)
        {
            let result = Product::of(&scores.result, self.values.shape())?;
            return self.by_blocks(cx, &result);
        }
        let scores = scaled(cx, matmul(cx, self.queries, self.keys)?, self.scale.into())?;
        let mut weights =
            as_in_opset(cx, add_optional(cx, scores, self.mask)?, opset, Some(axis), softmax)?;
        if self.zeroes_nan {
            weights = select(
                cx,
                test(cx, &weights, f64::is_nan)?,
                Array::scalar(cx, weights.ty(), 0.0)?,
                weights,
            )?;
        }
        matmul(cx, weights, self.values)
    }

    /// `result` is the product of the scores and the values.
    fn by_blocks(self, cx: Context<'_>, result: &Product) -> anyhow::Result<Array> {
        let &Product { ref batch, rows, depth: keys_len, columns, .. } = result;
        let mut y = Array::new(cx, self.values.ty(), &result.result)?;
        let [queries, keys, values] =
            [self.queries, self.keys, self.values].map(|x| Matrices::new(cx, x, batch));
        let (queries, keys, values) = (queries?, keys?, values?);
        let mask = self
            .mask
            .map(|mask| mask.broadcast(&[&batch[..], &[rows, keys_len]].concat()))
            .transpose()?;

        y.elements_mut::<f32>()?.par_chunks_mut(rows * columns).enumerate().try_for_each(
            |(head, out)| {
                out.par_chunks_mut(QUERIES * columns).enumerate().try_for_each(|(block, out)| {
                    cx.check_cancelled()?;
                    let (gemm, first, count) =
                        (GemmExecutor::new(), block * QUERIES, out.len() / columns);
                    let mut scores = Array::new(cx, Type::F32, &[count, keys_len])?;
                    let (scores, queries) = (
                        scores.elements_mut::<f32>()?,
                        queries.at(head).slice(first..first + count),
                    );
                    let scaling = GemmOptions { alpha: self.scale, ..Default::default() };
                    gemm.gemm(
                        scores,
                        GemmInputA::Unpacked(queries),
                        GemmInputB::Unpacked(keys.at(head)),
                        scaling,
                    )?;

                    let mut mask = mask
                        .as_ref()
                        .map(|mask| Reader::new(mask, (head * rows + first) * keys_len));
                    for row in scores.chunks_mut(keys_len) {
                        if let Some(mask) = &mut mask {
                            Arithmetic::Add.kernel()(row, mask.next(keys_len));
                        }
                        vecmath::Softmax::new_mut(row)
                            .flush_nans_to_zero(self.zeroes_nan)
                            .dispatch();
                    }
                    let weights =
                        GemmInputA::Unpacked(Matrix::from_data([count, keys_len], &*scores));
                    anyhow::Ok(gemm.gemm(
                        out,
                        weights,
                        GemmInputB::Unpacked(values.at(head)),
                        GemmOptions::default(),
                    )?)
                })
            },
        )?;
        Ok(y)
    }
}
