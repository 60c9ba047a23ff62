//! Between floats and the small integers that stand for them.

use anyhow::ensure;
use rayon::prelude::*;
use rten_simd::SimdOp;
use rten_vecmath as vecmath;

use super::binary::{add, div, mul, sub};
use super::gather::take;
use super::node::Node;
use super::unary::{apply, clip_to};
use crate::embedded::array::{Array, Shape, Type, map};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::value::{Inputs, Kernel, outputs};

/// Added to a small number, it leaves that rounded in the lowest bits of the sum.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let layout = || {
        anyhow::Ok((
            node.int("axis").unwrap_or(1),
            usize::try_from(node.int("block_size").unwrap_or(0))?,
        ))
    };
    Ok(Some(match kind {
        "QuantizeLinear" | "com.microsoft.QuantizeLinear" => {
            // The first concerns only 8-bit floats.
            node.ignore(&["saturate"]);
            node.require_default("precision", 0)?;
            let ((axis, block), ty) = (layout()?, node.ty("output_dtype")?.unwrap_or(Type::U8));
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                Scale::read(cx, &mut inputs, 1, ty)?.spread(cx, &x, axis, block)?.quantize(cx, x)
            })
        }
        "DequantizeLinear" | "com.microsoft.DequantizeLinear" => {
            let ((axis, block), ty) = (layout()?, node.ty("output_dtype")?);
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let scale = Scale::read(cx, &mut inputs, 1, x.ty())?.spread(cx, &x, axis, block)?;
                let ty = ty.unwrap_or(scale.step.ty());
                scale.dequantize(cx, x)?.cast(cx, ty)
            })
        }
        "DynamicQuantizeLinear" => Kernel::with_outputs(3, |cx, mut inputs| {
            let (quantized, Scale { step, zero }) = quantize_dynamically(cx, inputs.array(0)?)?;
            Ok(outputs([quantized, step, zero]))
        }),
        "com.microsoft.GatherBlockQuantized" => gather_blocks(node)?,
        _ => return Ok(None),
    }))
}

/// An integer stands for `step` times its distance from `zero`. Both are broadcast.
#[derive(Clone)]
pub(super) struct Scale {
    pub(super) step: Array,
    pub(super) zero: Array,
}

impl Scale {
    /// From the input at `index` and the next. A zero point that is left out is 0 of type `ty`.
    pub(super) fn read(
        cx: Context<'_>,
        inputs: &mut Inputs<'_>,
        index: usize,
        ty: Type,
    ) -> anyhow::Result<Self> {
        let (step, zero) = (inputs.array(index)?, inputs.optional(index + 1)?);
        let zero = zero.map_or_else(|| Array::scalar(cx, ty, 0.0), Ok)?;
        Ok(Self { step: as_scalar_if_single(cx, step)?, zero: as_scalar_if_single(cx, zero)? })
    }

    /// Shapes those that are for each index of `axis`, or for each `block` of them, to be broadcast over `x`.
    pub(super) fn spread(
        self,
        cx: Context<'_>,
        x: &Array,
        axis: i64,
        block: usize,
    ) -> anyhow::Result<Self> {
        let spread = |term: Array| {
            if term.rank() == 0 {
                return Ok(term);
            }
            let axis = x.axis(axis)?;
            let extent = x.shape()[axis];
            if block == 0 {
                ensure!(term.shape() == [extent], "{term} does not fit axis {axis} of {x}");
                return Ok(term.with_trailing_axes(x.rank() - axis));
            }
            ensure!(term.rank() == x.rank(), "{term} does not fit {x}");
            take(cx, term, axis, Array::from_fn(cx, &[extent], |at| (at / block) as i64)?)
        };
        Ok(Self { step: spread(self.step)?, zero: spread(self.zero)? })
    }

    /// The `f32`s that `x` stands for.
    pub(super) fn dequantize(self, cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
        let [x, zero, step] = [x, self.zero, self.step].map(|own| own.converted_to(cx, Type::F32));
        mul(cx, sub(cx, x?, zero?)?, step?)
    }

    /// The nearest integers, with ties to the even one, that the type of the zero point has.
    pub(super) fn quantize(self, cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
        let ty = self.zero.ty();
        let [low, high] = match ty {
            Type::I4 => [-8.0, 7.0],
            Type::U4 => [0.0, 15.0],
            Type::I8 => [-128.0, 127.0],
            Type::U8 => [0.0, 255.0],
            Type::I16 => [-32768.0, 32767.0],
            Type::U16 => [0.0, 65535.0],
            _ => unsupported!("to {ty}"),
        };
        let [x, zero, step] = [x, self.zero, self.step].map(|own| own.converted_to(cx, Type::F32));
        let (x, zero, step) = (x?, zero?, step?);
        if ty.size() == 1 && zero.rank() + step.rank() == 0 {
            let (step, zero) = (step.item()?, zero.item()?);
            return Ok(map(cx, &x, &|x, bytes| {
                ToBytes { x, bytes, step, zero, bounds: [low, high] }.dispatch()
            })?
            .typed(ty));
        }
        let whole = add(cx, apply(cx, "Round", div(cx, x, step)?)?, zero)?;
        clip_to(cx, whole, [low, high])?.converted_to(cx, ty)
    }
}

pub(super) fn as_scalar_if_single(cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
    if x.len() == 1 { x.reshaped(cx, &[]) } else { Ok(x) }
}

/// Quantises by one scale. It is plain Rust that rten's dispatch compiles for each instruction set.
struct ToBytes<'a> {
    x: &'a [f32],
    bytes: &'a mut [u8],
    step: f32,
    zero: f32,
    bounds: [f32; 2],
}

impl SimdOp for ToBytes<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: rten_simd::Isa>(self, _: I) {
        let ([low, high], zero) =
            (self.bounds.map(|bound| bound - self.zero), self.zero as i32 as u32);
        for (byte, x) in self.bytes.iter_mut().zip(self.x) {
            let steps = (x / self.step).max(low).min(high);
            *byte = (steps + ROUNDER).to_bits().wrapping_add(zero) as u8;
        }
    }
}

/// To `u8`, by the scale that just covers `x` and zero.
pub(super) fn quantize_dynamically(cx: Context<'_>, x: Array) -> anyhow::Result<(Array, Scale)> {
    let x = x.contiguous(cx)?;
    let bounds =
        x.elements::<f32>()?.par_chunks(32 << 10).map(|part| vecmath::MinMax::new(part).dispatch());
    let (least, most) = bounds.reduce(|| (0.0, 0.0), |a, b| (a.0.min(b.0), a.1.max(b.1)));
    let (least, most) = (least.min(0.0), most.max(0.0));
    let step = if least == most { 1.0 } else { (most - least) / 255.0 };
    let zero = (-least / step).round_ties_even() as u8;
    let scale = Scale {
        step: Array::from_slice(cx, &[], &[step])?,
        zero: Array::from_slice(cx, &[], &[zero])?,
    };
    Ok((scale.clone().quantize(cx, x)?, scale))
}

/// A `Gather` from a table that is quantised in blocks.
fn gather_blocks(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let (gather_axis, block_axis) =
        (node.int("gather_axis").unwrap_or(0), node.int("quantize_axis").unwrap_or(1));
    let block = node.count_or("block_size", 128)?;
    let bits @ (2 | 4 | 8) = node.int("bits").unwrap_or(4) as usize else {
        unsupported!("with that many bits")
    };
    Ok(Kernel::new(move |cx, mut inputs| {
        let (table, indices, step, zero) =
            (inputs.array(0)?, inputs.array(1)?, inputs.array(2)?, inputs.optional(3)?);
        let (axis, ty, is_packed) = (table.axis(gather_axis)?, step.ty(), table.ty() == Type::U8);
        ensure!(
            step.rank() == table.rank()
                && zero.as_ref().is_none_or(|zero| zero.rank() == table.rank()),
            "{step} does not fit {table}"
        );
        let dequantize = |values: Array, step: Array, zero: Option<Array>| {
            let unpack = |x: Array| if is_packed { x.unpacked(cx, bits) } else { Ok(x) };
            let middle = if is_packed { 1 << (bits - 1) } else { 0 };
            let (values, zero) = (
                unpack(values)?,
                zero.map_or_else(|| Array::scalar(cx, Type::U8, middle.into()), unpack)?,
            );
            Scale { step, zero }
                .spread(cx, &values, block_axis, block)?
                .dequantize(cx, values)?
                .cast(cx, ty)
        };
        if table.axis(block_axis)? == axis {
            return take(cx, dequantize(table, step, zero)?, axis, indices);
        }
        let flat = indices.clone().reshaped(cx, &[indices.len()])?;
        let pick = |x: Array| take(cx, x, axis, flat.clone());
        let rows = dequantize(pick(table)?, pick(step)?, zero.map(pick).transpose()?)?;
        let shape: Shape =
            [&rows.shape()[..axis], indices.shape(), &rows.shape()[axis + 1..]].concat().into();
        rows.reshaped(cx, &shape)
    }))
}
