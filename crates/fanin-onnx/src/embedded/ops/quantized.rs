//! Operators on quantised tensors. Products are exact in integers, and the rest are computed in floats.

use anyhow::ensure;

use super::binary::{Arithmetic, add_optional, arithmetic, div, mul, scaled, select};
use super::conv_int::IntConv;
use super::join::concat;
use super::matmul::transposed_if;
use super::matmul_int::{IntWeights, Quantized};
use super::node::Node;
use super::pool::Average;
use super::quantize::{Scale, as_scalar_if_single, quantize_dynamically};
use super::reduce::mean;
use super::softmax::{as_in_opset, softmax};
use super::unary::function;
use crate::embedded::array::{Array, Shape, Type, combine};
use crate::embedded::context::Context;
use crate::embedded::value::{Inputs, Kernel};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "MatMulInteger" => {
            let weights = IntWeights::read(node, [1, 3], false)?;
            Kernel::new(move |cx, mut inputs| {
                weights.apply(cx, quantized(cx, &mut inputs, [0, 2])?, &mut inputs)
            })
        }
        "ConvInteger" => {
            let conv = IntConv::read(node, [1, 3])?;
            Kernel::new(move |cx, mut inputs| {
                conv.apply(cx, quantized(cx, &mut inputs, [0, 2])?, &mut inputs)
            })
        }
        "fanin.CastMul" => Kernel::binary(rescale),
        "QLinearMatMul" => {
            let weights = IntWeights::read(node, [3, 5], false)?;
            Kernel::new(move |cx, mut inputs| {
                let sums = weights.apply(cx, quantized(cx, &mut inputs, [0, 2])?, &mut inputs)?;
                let step = product_step(cx, inputs.array(1)?, inputs.array(4)?)?;
                requantize(cx, sums, step, Scale::read(cx, &mut inputs, 6, Type::U8)?)
            })
        }
        "QLinearConv" | "com.microsoft.QLinearConv" => {
            let (conv, layout) = (IntConv::read(node, [3, 5])?, Channels::read(node));
            Kernel::new(move |cx, mut inputs| {
                let x = quantized(cx, &mut inputs, [0, 2])?;
                let sums = conv.apply(
                    cx,
                    Quantized { values: layout.to_first(x.values), ..x },
                    &mut inputs,
                )?;
                // The sums lie in memory with their channels last.
                let sums = add_optional(cx, Channels::Last.to_own(sums), inputs.optional(8)?)?;
                let step = product_step(cx, inputs.array(1)?, inputs.array(4)?)?;
                let y = requantize(cx, sums, step, Scale::read(cx, &mut inputs, 6, Type::U8)?)?;
                Ok(layout.to_own(Channels::Last.to_first(y)))
            })
        }
        "com.microsoft.QGemm" => {
            let (alpha, flips_a) = (node.float("alpha").unwrap_or(1.0), node.flag("transA", false));
            let (weights, has_output_scale) =
                (IntWeights::read(node, [3, 5], node.flag("transB", false))?, node.has_input(7));
            Kernel::new(move |cx, mut inputs| {
                let a = quantized(cx, &mut inputs, [0, 2])?;
                let sums = weights.apply(
                    cx,
                    Quantized { values: transposed_if(flips_a, a.values), ..a },
                    &mut inputs,
                )?;
                let sums = add_optional(cx, sums, inputs.optional(6)?)?;
                let step = scaled(
                    cx,
                    product_step(cx, inputs.array(1)?, inputs.array(4)?)?,
                    alpha.into(),
                )?;
                if has_output_scale {
                    requantize(cx, sums, step, Scale::read(cx, &mut inputs, 7, Type::U8)?)
                } else {
                    rescale(cx, sums, step)
                }
            })
        }
        "com.microsoft.MatMulIntegerToFloat" => {
            let weights = IntWeights::read(node, [1, 5], false)?;
            Kernel::new(move |cx, mut inputs| {
                let (sums, a_step) = (
                    weights.apply(cx, quantized(cx, &mut inputs, [0, 4])?, &mut inputs)?,
                    inputs.array(2)?,
                );
                let (ty, b_step) = (a_step.ty(), inputs.array(3)?);
                // The steps are broadcast as by `Mul`, which ONNX Runtime has fused into this operator.
                let y = rescale(
                    cx,
                    sums,
                    mul(cx, as_scalar_if_single(cx, a_step)?, as_scalar_if_single(cx, b_step)?)?,
                )?;
                add_optional(cx, y.typed(ty), inputs.optional(6)?)
            })
        }
        "com.microsoft.DynamicQuantizeMatMul" => {
            let weights = IntWeights::read(node, [1, 3], false)?;
            Kernel::new(move |cx, mut inputs| {
                let (values, Scale { step, zero }) = quantize_dynamically(cx, inputs.array(0)?)?;
                let sums = weights.apply(cx, Quantized { values, zero }, &mut inputs)?;
                add_optional(
                    cx,
                    rescale(cx, sums, product_step(cx, step, inputs.array(2)?)?)?,
                    inputs.optional(4)?,
                )
            })
        }
        _ => {
            return in_floats(kind.strip_prefix("com.microsoft.QLinear").unwrap_or_default(), node);
        }
    }))
}

/// The operators whose inputs are each followed by a scale and a zero point, with the result's last.
fn in_floats(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    fn unary(
        compute: impl Fn(Context<'_>, Array) -> anyhow::Result<Array> + Send + Sync + 'static,
    ) -> Kernel {
        Kernel::new(move |cx, mut inputs| {
            let (x, ty) = dequantized(cx, &mut inputs, 0)?;
            Scale::read(cx, &mut inputs, 3, ty)?.quantize(cx, compute(cx, x)?)
        })
    }
    Ok(Some(match kind {
        "Add" | "Mul" => {
            let op = if kind == "Add" { Arithmetic::Add } else { Arithmetic::Mul };
            Kernel::new(move |cx, mut inputs| {
                let ((a, ty), (b, _)) =
                    (dequantized(cx, &mut inputs, 0)?, dequantized(cx, &mut inputs, 3)?);
                Scale::read(cx, &mut inputs, 6, ty)?.quantize(cx, arithmetic(cx, op, a, b)?)
            })
        }
        "Where" => Kernel::new(|cx, mut inputs| {
            let ((a, ty), (b, _)) =
                (dequantized(cx, &mut inputs, 1)?, dequantized(cx, &mut inputs, 4)?);
            Scale::read(cx, &mut inputs, 7, ty)?.quantize(cx, select(cx, inputs.array(0)?, a, b)?)
        }),
        "Concat" => {
            let axis = node.int("axis").unwrap_or(0);
            Kernel::new(move |cx, mut inputs| {
                let parts = (2..inputs.len())
                    .step_by(3)
                    .map(|index| Ok(dequantized(cx, &mut inputs, index)?.0));
                let joined = concat(cx, &parts.collect::<anyhow::Result<Vec<_>>>()?, axis)?;
                Scale::read(cx, &mut inputs, 0, Type::U8)?.quantize(cx, joined)
            })
        }
        "LeakyRelu" | "Sigmoid" => {
            return Ok(function(kind, &mut |name| node.float(name)).map(unary));
        }
        "Softmax" => {
            let (opset, axis) = (node.int("opset").unwrap_or(13), node.int("axis").unwrap_or(-1));
            unary(move |cx, x| as_in_opset(cx, x, opset, Some(axis), softmax))
        }
        "AveragePool" => {
            let (average, layout) = (Average::read(node)?, Channels::read(node));
            unary(move |cx, x| Ok(layout.to_own(average.apply(cx, layout.to_first(x))?)))
        }
        "GlobalAveragePool" => {
            let layout = Channels::read(node);
            unary(move |cx, x| {
                let axes: Shape = (2..x.rank()).collect();
                Ok(layout.to_own(mean(cx, layout.to_first(x), &axes)?))
            })
        }
        _ => return Ok(None),
    }))
}

/// Where an image has its channels.
#[derive(Clone, Copy)]
enum Channels {
    First,
    Last,
}

impl Channels {
    fn read(node: &Node<'_>) -> Self {
        if node.flag("channels_last", false) { Self::Last } else { Self::First }
    }

    fn to_first(self, x: Array) -> Array {
        match (self, x.rank()) {
            (Self::Last, rank @ 2..) => x.moved(rank - 1, 1),
            _ => x,
        }
    }

    fn to_own(self, x: Array) -> Array {
        match (self, x.rank()) {
            (Self::Last, rank @ 2..) => x.moved(1, rank - 1),
            _ => x,
        }
    }
}

pub(super) fn quantized(
    cx: Context<'_>,
    inputs: &mut Inputs<'_>,
    [values, zero]: [usize; 2],
) -> anyhow::Result<Quantized> {
    Quantized::new(cx, inputs.array(values)?, inputs.optional(zero)?)
}

/// The floats that the three inputs from `index` on stand for, and the type that they had.
fn dequantized(
    cx: Context<'_>,
    inputs: &mut Inputs<'_>,
    index: usize,
) -> anyhow::Result<(Array, Type)> {
    let x = inputs.array(index)?;
    let ty = x.ty();
    Ok((Scale::read(cx, inputs, index + 1, ty)?.dequantize(cx, x)?, ty))
}

/// What one unit of a product stands for. A vector has a step for each row of `a`, or for each column of `b`.
pub(super) fn product_step(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    let (a, b) = (as_scalar_if_single(cx, a)?, as_scalar_if_single(cx, b)?);
    mul(cx, if a.rank() == 1 { a.unsqueezed(1) } else { a }, b)
}

/// `sums` as `f32`, times `step`.
pub(super) fn rescale(cx: Context<'_>, sums: Array, step: Array) -> anyhow::Result<Array> {
    if sums.ty() != Type::I32 {
        return mul(cx, sums.cast(cx, Type::F32)?, step);
    }
    // In place: each float takes the bits of its integer.
    let floats = combine::<i32, f32>(cx, sums, step, &|sums, steps| {
        sums.iter_mut()
            .zip(steps)
            .for_each(|(sum, step)| *sum = (*sum as f32 * step).to_bits().cast_signed());
    });
    Ok(floats?.typed(Type::F32))
}

fn requantize(cx: Context<'_>, sums: Array, step: Array, output: Scale) -> anyhow::Result<Array> {
    ensure!(output.step.rank() == 0, "expected one scale for the result, got {}", output.step);
    let steps = rescale(cx, sums, div(cx, step, output.step)?)?;
    Scale { step: Array::scalar(cx, Type::F32, 1.0)?, ..output }.quantize(cx, steps)
}
