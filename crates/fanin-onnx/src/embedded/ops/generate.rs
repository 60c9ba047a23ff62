//! Operators that make a tensor from a few numbers.

use std::f64::consts::TAU;

use anyhow::{Context as _, ensure};

use super::binary::{Comparison, comparison, select};
use super::layout::{extents, resolve_axes};
use super::node::Node;
use crate::embedded::array::{Array, Number, Type, update, with_number};
use crate::embedded::context::Context;
use crate::embedded::error::{invalid_input, unsupported};
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Constant" => {
            let value = constant(node)?;
            Kernel::new(move |_, _| Ok(value.clone()))
        }
        "ConstantOfShape" => {
            let value = match node.attribute("value").and_then(|value| value.tensor.as_ref()) {
                Some(value) => Array::from_weight(node.cx, value)?.reshaped(node.cx, &[])?,
                None => Array::scalar(node.cx, Type::F32, 0.0)?,
            };
            Kernel::unary(move |_, shape| value.clone().broadcast(&extents(&shape.to_ints()?)?))
        }
        "Range" => {
            node.ignore(&["stash_type"]);
            Kernel::new(|cx, mut inputs| {
                range(cx, [inputs.array(0)?, inputs.array(1)?, inputs.array(2)?])
            })
        }
        "EyeLike" => {
            let (ty, shift) = (node.ty("dtype")?, node.int("k").unwrap_or(0));
            Kernel::unary(move |cx, like| {
                matrix_mask(cx, like.dims()?, |above| above == shift)?
                    .cast(cx, ty.unwrap_or(like.ty()))
            })
        }
        "Trilu" => {
            let is_upper = node.flag("upper", true);
            Kernel::new(move |cx, mut inputs| {
                let (x, shift) =
                    (inputs.array(0)?, inputs.optional(1)?.map_or(Ok(0), |k| k.to_int())?);
                let &shape = x
                    .shape()
                    .last_chunk()
                    .with_context(|| format!("expected matrices, got {x}"))?;
                let kept =
                    matrix_mask(
                        cx,
                        shape,
                        |above| if is_upper { above >= shift } else { above <= shift },
                    )?;
                let zero = Array::scalar(cx, x.ty(), 0.0)?;
                select(cx, kept, x, zero)
            })
        }
        "OneHot" => {
            let axis = node.int("axis").unwrap_or(-1);
            Kernel::new(move |cx, mut inputs| {
                let (indices, depth, values) =
                    (inputs.array(0)?, inputs.array(1)?.to_int()?, inputs.array(2)?);
                ensure!(
                    depth > 0 && values.shape() == [2],
                    "expected a depth above zero, and two values"
                );
                let axis = resolve_axes(&[axis], indices.rank() + 1)?[0];
                select(
                    cx,
                    one_hot(cx, indices, axis, depth as usize)?,
                    values.at(0, 1),
                    values.at(0, 0),
                )
            })
        }
        "HannWindow" => window(node, [0.5, 0.5, 0.0])?,
        "BlackmanWindow" => window(node, [0.42, 0.5, 0.08])?,
        "HammingWindow" => {
            let [alpha, beta] =
                if node.opset() < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
            window(
                node,
                [
                    node.float("alpha").map_or(alpha, f64::from),
                    node.float("beta").map_or(beta, f64::from),
                    0.0,
                ],
            )?
        }
        _ => return Ok(None),
    }))
}

fn constant(node: &Node<'_>) -> anyhow::Result<Array> {
    let cx = node.cx;
    if let Some(value) = node.attribute("value").and_then(|value| value.tensor.as_ref()) {
        Array::from_weight(cx, value)
    } else if let Some(value) = node.int("value_int") {
        Array::from_slice(cx, &[], &[value])
    } else if let Some(value) = node.float("value_float") {
        Array::from_slice(cx, &[], &[value])
    } else if let Some(values) = node.ints("value_ints") {
        Array::from_slice(cx, &[values.len()], &values)
    } else if let Some(values) = node.floats("value_floats") {
        Array::from_slice(cx, &[values.len()], &values)
    } else {
        unsupported!("with a value that is a string or sparse")
    }
}

/// The `i64`s from zero up to `len`.
pub(super) fn counting(cx: Context<'_>, len: usize) -> anyhow::Result<Array> {
    Array::from_fn(cx, &[len], |at| at as i64)
}

#[allow(clippy::unnecessary_cast, reason = "it is compiled for several types")]
fn range(cx: Context<'_>, [start, limit, step]: [Array; 3]) -> anyhow::Result<Array> {
    let ty = start.ty();
    if step.to_float()? == 0.0 {
        return Err(invalid_input("its step is zero"));
    }
    let len = if ty.is_float() {
        ((limit.to_float()? - start.to_float()?) / step.to_float()?).ceil() as usize
    } else {
        let (span, step) =
            (i128::from(limit.to_int()?) - i128::from(start.to_int()?), i128::from(step.to_int()?));
        usize::try_from(((span + step - step.signum()) / step).max(0))?
    };
    let numbers = with_number!(ty, T => {
        let (start, step): (T, T) = (start.widened(cx)?.item()?, step.widened(cx)?.item()?);
        Array::from_fn(cx, &[len], |at| start.plus((at as T).times(step)))
    });
    numbers?.converted_to(cx, ty)
}

/// Says of each element of a matrix whether `holds` for how far it is above the diagonal.
pub(super) fn matrix_mask(
    cx: Context<'_>,
    shape: [usize; 2],
    holds: impl Fn(i64) -> bool + Sync,
) -> anyhow::Result<Array> {
    let columns = shape[1];
    update::<u8>(cx, Array::new(cx, Type::Bool, &shape)?, columns, &|start, rows| {
        for (row, flags) in (start / columns..).zip(rows.chunks_mut(columns)) {
            (-(row as i64)..).zip(flags).for_each(|(above, flag)| *flag = holds(above).into());
        }
    })
}

/// Inserts an `axis` of `depth` truth values, of which the one at each index is true.
pub(super) fn one_hot(
    cx: Context<'_>,
    indices: Array,
    axis: usize,
    depth: usize,
) -> anyhow::Result<Array> {
    let indices = update::<i64>(cx, indices.converted_to(cx, Type::I64)?, 1, &|_, indices| {
        indices.iter_mut().filter(|index| **index < 0).for_each(|index| *index += depth as i64);
    })?;
    let classes = counting(cx, depth)?.with_trailing_axes(indices.rank() + 1 - axis);
    comparison(cx, Comparison::Equal, indices.unsqueezed(axis), classes)
}

/// A sum of cosines with these weights and alternating signs.
fn window(node: &Node<'_>, [a, b, c]: [f64; 3]) -> anyhow::Result<Kernel> {
    let (ty, is_periodic) =
        (node.ty("output_datatype")?.unwrap_or(Type::F32), node.flag("periodic", true));
    Ok(Kernel::unary(move |cx, size| {
        let size = extents(&[size.to_int()?])?[0];
        let step = TAU / (size as f64 - if is_periodic { 0.0 } else { 1.0 });
        let weights = Array::from_fn(cx, &[size], |at| {
            a - b * (step * at as f64).cos() + c * (2.0 * step * at as f64).cos()
        });
        weights?.cast(cx, ty)
    }))
}
