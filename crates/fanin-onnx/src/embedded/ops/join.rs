//! Operators that join tensors, or pad one.

use anyhow::{Context as _, bail, ensure};

use super::binary::check_same_type;
use super::gather::take;
use super::layout::{extents, resolve_axes};
use super::node::Node;
use crate::embedded::array::{Array, Reader, Shape, Stored, in_parallel, with_word};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Concat" => {
            let axis = node.int("axis").unwrap_or(1);
            Kernel::new(move |cx, mut inputs| concat(cx, &inputs.all()?, axis))
        }
        "Pad" => {
            let modes = [
                ("constant", None),
                ("reflect", Some(Border::Reflect)),
                ("edge", Some(Border::Edge)),
                ("wrap", Some(Border::Wrap)),
            ];
            let (border, listed, value) =
                (node.choice("mode", &modes)?, node.ints("pads"), node.float("value"));
            Kernel::new(move |cx, mut inputs| {
                let (mut x, pads) =
                    (inputs.array(0)?, inputs.ints_or(1, &listed)?.context("it has no pads")?);
                let filler = match inputs.optional(2)?.filter(|given| !given.is_empty()) {
                    Some(given) => given.reshaped(cx, &[])?,
                    None => Array::scalar(cx, x.ty(), value.unwrap_or(0.0).into())?,
                };
                let axes = match inputs.ints_or(3, &None)? {
                    Some(axes) => resolve_axes(&axes, x.rank())?,
                    None => (0..x.rank()).collect(),
                };
                ensure!(
                    pads.len() == 2 * axes.len(),
                    "it has {} pads for {} axes",
                    pads.len(),
                    axes.len()
                );
                for (at, &axis) in axes.iter().enumerate() {
                    let sides = [pads[at], pads[axes.len() + at]];
                    x = match border {
                        Some(border) => extend(cx, x, axis, sides, border)?,
                        None => pad(cx, x, axis, sides, &filler)?,
                    };
                }
                Ok(x)
            })
        }
        "CenterCropPad" => {
            let listed = node.ints("axes");
            Kernel::binary(move |cx, mut x, shape| {
                let (shape, zero) = (extents(&shape.to_ints()?)?, Array::scalar(cx, x.ty(), 0.0)?);
                let axes = match &listed {
                    Some(axes) => resolve_axes(axes, x.rank())?,
                    None => (0..x.rank()).collect(),
                };
                ensure!(
                    shape.len() == axes.len(),
                    "it has {} sizes for {} axes",
                    shape.len(),
                    axes.len()
                );
                for (axis, wanted) in axes.into_iter().zip(shape) {
                    let more = wanted as i64 - x.shape()[axis] as i64;
                    x = pad(cx, x, axis, [more / 2, more - more / 2], &zero)?;
                }
                Ok(x)
            })
        }
        _ => return Ok(None),
    }))
}

pub(super) fn concat(cx: Context<'_>, parts: &[Array], axis: i64) -> anyhow::Result<Array> {
    let first = parts.first().context("there is nothing to join")?;
    // An empty part may be of any shape, as an empty cache often is.
    let model = parts.iter().find(|part| !part.is_empty()).unwrap_or(first);
    let (axis, mut shape, mut extent) = (model.axis(axis)?, Shape::from(model.shape()), 0_usize);
    if parts.len() == 1 {
        return Ok(first.clone());
    }
    for part in parts {
        check_same_type(first, part)?;
        let mut others = part.shape().iter().zip(&shape).enumerate();
        let fits = part.rank() == model.rank()
            && others.all(|(at, (own, wanted))| at == axis || own == wanted);
        ensure!(
            fits || part.is_empty() && !model.is_empty(),
            "cannot join {model} and {part} along axis {axis}"
        );
        extent = extent.saturating_add(if fits { part.shape()[axis] } else { 0 });
    }
    shape[axis] = extent;

    let mut joined = Array::new(cx, first.ty().word(), &shape)?;
    if !joined.is_empty() {
        let rows = shape[..axis].iter().product();
        with_word!(first.ty(), W => interleave::<W>(parts, rows, joined.elements_mut()?));
    }
    Ok(joined.typed(first.ty()))
}

/// Each of the `rows` of `out` is that row of every part in turn.
fn interleave<W: Stored>(parts: &[Array], rows: usize, out: &mut [W]) {
    let width = out.len() / rows;
    in_parallel(out, width, &|start, block| {
        let mut column = 0;
        for part in parts {
            let own = part.len() / rows;
            let mut reader = Reader::new(part, start / width * own);
            block.chunks_mut(width).for_each(|row| reader.fill(&mut row[column..column + own]));
            column += own;
        }
    });
}

/// Joins along a new axis.
pub(crate) fn stack(cx: Context<'_>, parts: &[Array], axis: i64) -> anyhow::Result<Array> {
    let first = parts.first().context("there is nothing to join")?;
    let axis = resolve_axes(&[axis], first.rank() + 1)?[0];
    if let Some(other) = parts.iter().find(|part| part.shape() != first.shape()) {
        bail!("cannot stack {first} and {other}");
    }
    let _views = cx.arena.charge(size_of_val(parts) as u64)?;
    let parts: Vec<_> = parts.iter().map(|part| part.clone().unsqueezed(axis)).collect();
    concat(cx, &parts, axis as i64)
}

/// Removes what negative pads ask for. Returns the rest, and what is left to add on each side.
fn crop(x: Array, axis: usize, sides: [i64; 2]) -> anyhow::Result<(Array, [usize; 2])> {
    let [before, after] = sides.map(|side| side.min(0).unsigned_abs() as usize);
    let (extent, removed) = (x.shape()[axis], before.saturating_add(after));
    // What the tensor does not have is taken from the other side's padding.
    let (added, excess) = (sides.map(|side| side.max(0) as usize), removed.saturating_sub(extent));
    ensure!(
        excess <= added[0] + added[1],
        "the pads {sides:?} remove more than axis {axis} of {x} has"
    );
    let rest = x.narrowed(axis, before, extent.saturating_sub(removed));
    Ok((rest, added.map(|side| side.saturating_sub(excess))))
}

/// Adds copies of the scalar `filler` before and after along `axis`. A negative amount removes elements.
pub(super) fn pad(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    sides: [i64; 2],
    filler: &Array,
) -> anyhow::Result<Array> {
    let (x, sides) = crop(x, axis, sides)?;
    if sides == [0, 0] {
        return Ok(x);
    }
    let [before, after] = sides.map(|extent| {
        let mut shape = Shape::from(x.shape());
        shape[axis] = extent;
        filler.clone().broadcast(&shape)
    });
    let ty = x.ty();
    Ok(concat(cx, &[before?, x, after?], axis as i64)?.typed(ty))
}

/// Where the elements beyond a tensor's border come from.
#[derive(Clone, Copy)]
enum Border {
    Reflect,
    Edge,
    Wrap,
}

fn extend(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    sides: [i64; 2],
    border: Border,
) -> anyhow::Result<Array> {
    let (x, [before, after]) = crop(x, axis, sides)?;
    if [before, after] == [0, 0] {
        return Ok(x);
    }
    let extent = x.shape()[axis] as i64;
    ensure!(extent > 0, "axis {axis} of {x} has no elements to repeat");
    let len = before.saturating_add(after).saturating_add(extent as usize);
    let sources = Array::from_fn(cx, &[len], |at| {
        let at = at as i64 - before as i64;
        match border {
            Border::Edge => at.clamp(0, extent - 1),
            Border::Wrap => at.rem_euclid(extent),
            Border::Reflect => {
                extent - 1 - (at.rem_euclid((2 * extent - 2).max(1)) - (extent - 1)).abs()
            }
        }
    });
    take(cx, x, axis, sources?)
}
