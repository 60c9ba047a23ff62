//! Operators that give a tensor another shape or order. Most only make a view.

use anyhow::{Context as _, bail, ensure};

use super::node::Node;
use crate::embedded::array::{Array, Shape, broadcast_shapes};
use crate::embedded::context::Context;
use crate::embedded::value::{Kernel, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Identity" => Kernel::new(|_, mut inputs| inputs.value(0)),
        "Shape" => {
            let (start, end) =
                (node.int("start").unwrap_or(0), node.int("end").unwrap_or(i64::MAX));
            Kernel::unary(move |cx, x| {
                let [start, end] =
                    [start, end].map(|bound| clamp_bound(bound, x.rank(), 0, 0) as usize);
                let extents = x.shape().get(start..end).unwrap_or_default();
                Array::from_fn(cx, &[extents.len()], |axis| extents[axis] as i64)
            })
        }
        "Size" => Kernel::unary(|cx, x| Array::from_slice(cx, &[], &[x.len() as i64])),
        "Reshape" => {
            let (listed, allows_zero) = (node.ints("shape"), node.flag("allowzero", false));
            Kernel::new(move |cx, mut inputs| {
                let (x, wanted) =
                    (inputs.array(0)?, inputs.ints_or(1, &listed)?.context("it has no shape")?);
                let shape = resolve_shape(&x, &wanted, allows_zero)?;
                x.reshaped(cx, &shape)
            })
        }
        "Flatten" => {
            let axis = node.int("axis").unwrap_or(1);
            Kernel::unary(move |cx, x| flatten(cx, x, axis))
        }
        "Squeeze" => {
            let listed = node.ints("axes");
            Kernel::new(move |_, mut inputs| {
                squeeze(inputs.array(0)?, inputs.ints_or(1, &listed)?.as_deref())
            })
        }
        "Unsqueeze" => {
            let listed = node.ints("axes");
            Kernel::new(move |_, mut inputs| {
                let (x, axes) =
                    (inputs.array(0)?, inputs.ints_or(1, &listed)?.context("it has no axes")?);
                let mut axes = resolve_axes(&axes, x.rank() + axes.len())?;
                axes.sort_unstable();
                Ok(axes.into_iter().fold(x, Array::unsqueezed))
            })
        }
        "Transpose" => {
            let listed = node.ints("perm");
            Kernel::unary(move |_, x| {
                let order = match &listed {
                    Some(order) => resolve_axes(order, x.rank())?,
                    None => (0..x.rank()).rev().collect(),
                };
                ensure!(order.len() == x.rank(), "{order:?} is no order for the axes of {x}");
                Ok(x.permuted(&order))
            })
        }
        "Expand" => Kernel::binary(|_, x, shape| {
            let shape = broadcast_shapes(x.shape(), &extents(&shape.to_ints()?)?)?;
            x.broadcast(&shape)
        }),
        "Tile" => Kernel::binary(|cx, x, repeats| tile(cx, x, &extents(&repeats.to_ints()?)?)),
        "Slice" => {
            let listed = ["starts", "ends", "axes"].map(|name| node.ints(name));
            Kernel::new(move |_, mut inputs| {
                let starts = inputs.ints_or(1, &listed[0])?.context("it has no starts")?;
                let ends = inputs.ints_or(2, &listed[1])?.context("it has no ends")?;
                let axes = inputs
                    .ints_or(3, &listed[2])?
                    .unwrap_or_else(|| (0..starts.len() as i64).collect());
                let steps =
                    inputs.ints_or(4, &None)?.unwrap_or_else(|| starts.iter().map(|_| 1).collect());
                slice(inputs.array(0)?, [&starts, &ends, &axes, &steps])
            })
        }
        "Split" => {
            node.ignore(&["num_outputs"]);
            let (axis, listed, count) =
                (node.int("axis").unwrap_or(0), node.ints("split"), node.operator.outputs.len());
            Kernel::with_outputs(count, move |_, mut inputs| {
                let x = inputs.array(0)?;
                let axis = x.axis(axis)?;
                let sizes = match inputs.ints_or(1, &listed)? {
                    Some(sizes) if !sizes.is_empty() => extents(&sizes)?,
                    _ => even_sizes(x.shape()[axis], count),
                };
                ensure!(sizes.len() == count, "it has {} sizes for {count} outputs", sizes.len());
                Ok(outputs(split(&x, axis, &sizes)?))
            })
        }
        "DepthToSpace" | "SpaceToDepth" => {
            let (block, to_space) = (node.count("blocksize")?, kind == "DepthToSpace");
            let is_depth_first = node.choice("mode", &[("DCR", true), ("CRD", false)])?;
            let rearrange = if to_space { depth_to_space } else { space_to_depth };
            Kernel::unary(move |cx, x| rearrange(cx, x, block, is_depth_first))
        }
        _ => return Ok(None),
    }))
}

pub(super) fn extents(numbers: &[i64]) -> anyhow::Result<Shape> {
    let extents: Result<_, _> = numbers.iter().map(|&extent| usize::try_from(extent)).collect();
    extents.ok().with_context(|| format!("{numbers:?} has a negative size"))
}

/// Axes that may count from the end, none of them twice.
pub(super) fn resolve_axes(axes: &[i64], rank: usize) -> anyhow::Result<Shape> {
    let (rank, mut resolved) = (rank as i64, Shape::new());
    for &axis in axes {
        ensure!((-rank..rank).contains(&axis), "a tensor of {rank} axes has no axis {axis}");
        let axis = axis.rem_euclid(rank) as usize;
        ensure!(!resolved.contains(&axis), "{axes:?} names an axis twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// A bound that may count from the end, kept within `least..=len - short`.
fn clamp_bound(bound: i64, len: usize, least: i64, short: i64) -> i64 {
    let len = len as i64;
    (if bound < 0 { bound.saturating_add(len) } else { bound }).max(least).min(len - short)
}

/// Fills in the extents that are to be copied (0) or worked out (-1).
fn resolve_shape(x: &Array, wanted: &[i64], allows_zero: bool) -> anyhow::Result<Shape> {
    let (mut shape, mut open) = (Shape::new(), None);
    for (axis, &extent) in wanted.iter().enumerate() {
        shape.push(match extent {
            -1 if open.replace(axis).is_none() => 1,
            0 if !allows_zero && axis < x.rank() => x.shape()[axis],
            0 if allows_zero => 0,
            1.. => extent as usize,
            _ => bail!("cannot reshape {x} to {wanted:?}"),
        });
    }
    if let Some(open) = open {
        let known = |shape: &[usize]| {
            shape.iter().fold(1_usize, |product, &own| product.saturating_mul(own.max(1)))
        };
        // Beside an empty axis any extent would do. ONNX Runtime takes it from the other axes, so that an empty
        // batch gets the shape that a full one would.
        let len = if shape.contains(&0) { known(x.shape()) } else { x.len() };
        shape[open] = len / known(&shape);
    }
    Ok(shape)
}

/// A matrix whose rows are the axes before `axis`.
pub(super) fn flatten(cx: Context<'_>, x: Array, axis: i64) -> anyhow::Result<Array> {
    let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? };
    let (outer, inner) = x.shape().split_at(axis);
    let shape = [outer.iter().product(), inner.iter().product()];
    x.reshaped(cx, &shape)
}

fn squeeze(x: Array, axes: Option<&[i64]>) -> anyhow::Result<Array> {
    let mut axes: Shape = match axes {
        None | Some([]) => (0..x.rank()).filter(|&axis| x.shape()[axis] == 1).collect(),
        Some(axes) => axes.iter().map(|&axis| x.axis(axis)).collect::<Result<_, _>>()?,
    };
    axes.sort_unstable();
    axes.dedup();
    ensure!(axes.iter().all(|&axis| x.shape()[axis] == 1), "cannot drop the axes {axes:?} of {x}");
    Ok(axes.into_iter().rev().fold(x, Array::squeezed))
}

fn tile(cx: Context<'_>, x: Array, repeats: &[usize]) -> anyhow::Result<Array> {
    ensure!(repeats.len() == x.rank(), "it has {} repeats for {x}", repeats.len());
    let pairs: Shape =
        repeats.iter().zip(x.shape()).flat_map(|(&times, &extent)| [times, extent]).collect();
    let repeated = (0..x.rank()).fold(x, |x, axis| x.unsqueezed(2 * axis)).broadcast(&pairs)?;
    repeated.reshaped(cx, &pairs.chunks(2).map(|pair| pair[0] * pair[1]).collect::<Shape>())
}

fn slice(mut x: Array, [starts, ends, axes, steps]: [&[i64]; 4]) -> anyhow::Result<Array> {
    ensure!(
        [ends, axes, steps].iter().all(|own| own.len() == starts.len()),
        "its lists differ in length"
    );
    for (at, axis) in resolve_axes(axes, x.rank())?.into_iter().enumerate() {
        let (extent, step) = (x.shape()[axis], steps[at]);
        let (start, span) = match step {
            0 => bail!("a step is zero"),
            1.. => {
                let start = clamp_bound(starts[at], extent, 0, 0);
                (start, clamp_bound(ends[at], extent, 0, 0) - start)
            }
            _ => {
                let start = clamp_bound(starts[at], extent, 0, 1);
                (start, start - clamp_bound(ends[at], extent, -1, 1))
            }
        };
        let len = span.max(0).unsigned_abs().div_ceil(step.unsigned_abs());
        x = x.stepped(axis, start.max(0) as usize, len as usize, step as isize);
    }
    Ok(x)
}

/// `count` sizes that add up to `extent`, of which the last may be smaller.
fn even_sizes(extent: usize, count: usize) -> Shape {
    let size = extent.div_ceil(count.max(1));
    (0..count).map(|part| size.min(extent.saturating_sub(part * size))).collect()
}

pub(super) fn split<'a>(
    x: &'a Array,
    axis: usize,
    sizes: &'a [usize],
) -> anyhow::Result<impl Iterator<Item = Array> + 'a> {
    let total = sizes.iter().fold(0_usize, |total, &size| total.saturating_add(size));
    ensure!(total == x.shape()[axis], "cannot split axis {axis} of {x} into {sizes:?}");
    Ok(sizes.iter().scan(0, move |end, &size| {
        *end += size;
        Some(x.clone().narrowed(axis, *end - size, size))
    }))
}

fn depth_to_space(
    cx: Context<'_>,
    x: Array,
    block: usize,
    is_depth_first: bool,
) -> anyhow::Result<Array> {
    let [batch, depth, height, width] = x.dims()?;
    let channels = depth / block / block;
    let blocks = if is_depth_first {
        x.reshaped(cx, &[batch, block, block, channels, height, width])?
            .permuted(&[0, 3, 4, 1, 5, 2])
    } else {
        x.reshaped(cx, &[batch, channels, block, block, height, width])?
            .permuted(&[0, 1, 4, 2, 5, 3])
    };
    blocks.reshaped(cx, &[batch, channels, height * block, width * block])
}

fn space_to_depth(
    cx: Context<'_>,
    x: Array,
    block: usize,
    is_depth_first: bool,
) -> anyhow::Result<Array> {
    let [batch, channels, height, width] = x.dims()?;
    let blocks = x.reshaped(cx, &[batch, channels, height / block, block, width / block, block])?;
    let order = if is_depth_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    blocks
        .permuted(&order)
        .reshaped(cx, &[batch, channels * block * block, height / block, width / block])
}
