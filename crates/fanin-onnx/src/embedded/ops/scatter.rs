//! Operators that write elements at their indices.

use anyhow::ensure;

use super::binary::{Arithmetic, check_same_type};
use super::gather::{element_positions, tuple_positions};
use super::node::Node;
use crate::embedded::array::{Array, with_number};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    use Arithmetic::{Add, Max, Min, Mul};
    let reductions = [
        ("none", None),
        ("add", Some(Add)),
        ("mul", Some(Mul)),
        ("max", Some(Max)),
        ("min", Some(Min)),
    ];
    Ok(Some(match kind {
        "Scatter" | "ScatterElements" => {
            let (axis, reduction) =
                (node.int("axis").unwrap_or(0), node.choice("reduction", &reductions)?);
            Kernel::new(move |cx, mut inputs| {
                let (x, indices, updates) = (inputs.array(0)?, inputs.array(1)?, inputs.array(2)?);
                ensure!(
                    updates.shape() == indices.shape(),
                    "the updates {updates} do not fit the indices {indices}"
                );
                let positions = element_positions(cx, &x, x.axis(axis)?, indices)?;
                scatter(cx, x, &positions, updates, reduction)
            })
        }
        "ScatterND" => {
            let reduction = node.choice("reduction", &reductions)?;
            Kernel::new(move |cx, mut inputs| {
                let (x, updates) = (inputs.array(0)?, inputs.array(2)?);
                let (positions, indexed) = tuple_positions(cx, &x, inputs.array(1)?, 0)?;
                let expected = [positions.shape(), &x.shape()[indexed..]].concat();
                ensure!(
                    updates.shape() == expected,
                    "expected updates of shape {expected:?}, got {updates}"
                );
                scatter(cx, x, &positions, updates, reduction)
            })
        }
        _ => return Ok(None),
    }))
}

/// `updates` has a row for each position, and `x` is taken as rows of the same width.
fn scatter(
    cx: Context<'_>,
    x: Array,
    positions: &Array,
    updates: Array,
    reduction: Option<Arithmetic>,
) -> anyhow::Result<Array> {
    check_same_type(&x, &updates)?;
    if updates.is_empty() {
        return Ok(x);
    }
    let (ty, width) = (x.ty(), updates.len() / positions.len());
    let (mut x, updates) = (x.widened(cx)?.writable(cx)?, updates.widened(cx)?.contiguous(cx)?);
    with_number!(ty, T => {
        let (rows, write) = (x.elements_mut::<T>()?, reduction.map_or(<[T]>::copy_from_slice as fn(&mut _, &_), Arithmetic::kernel));
        for (&position, update) in positions.elements::<i64>()?.iter().zip(updates.elements()?.chunks(width)) {
            write(&mut rows[position as usize * width..][..width], update);
        }
    });
    x.converted_to(cx, ty)
}
