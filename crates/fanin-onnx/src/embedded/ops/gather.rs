//! Operators that pick elements by their indices.

use anyhow::ensure;

use super::node::Node;
use crate::embedded::array::{Array, Shape, Stored, Type, in_parallel, update, with_word};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Gather" => {
            let axis = node.int("axis").unwrap_or(0);
            Kernel::binary(move |cx, x, indices| {
                let axis = x.axis(axis)?;
                take(cx, x, axis, indices)
            })
        }
        "GatherElements" => {
            let axis = node.int("axis").unwrap_or(0);
            Kernel::binary(move |cx, x, indices| {
                let axis = x.axis(axis)?;
                take_along(cx, x, axis, indices)
            })
        }
        "GatherND" => {
            let batch_axes = usize::try_from(node.int("batch_dims").unwrap_or(0))?;
            Kernel::binary(move |cx, x, indices| {
                let (positions, indexed) = tuple_positions(cx, &x, indices, batch_axes)?;
                let (rows, rest) = x.shape().split_at(indexed);
                let shape = [&[rows.iter().product()], rest].concat();
                take(cx, x.reshaped(cx, &shape)?, 0, positions)
            })
        }
        "Compress" => {
            let axis = node.int("axis");
            Kernel::binary(move |cx, x, condition| {
                let (axis, len) = (axis.map(|axis| x.axis(axis)).transpose()?, x.len());
                let x = if axis.is_some() { x } else { x.reshaped(cx, &[len])? };
                let (axis, [given]) = (axis.unwrap_or(0), condition.dims()?);
                let kept = non_zero(cx, condition.narrowed(0, 0, given.min(x.shape()[axis])))?;
                take(cx, x, axis, kept.at(0, 0))
            })
        }
        "NonZero" => Kernel::unary(non_zero),
        "ReverseSequence" => {
            let (batch, time) =
                (node.int("batch_axis").unwrap_or(1), node.int("time_axis").unwrap_or(0));
            ensure!(matches!((batch, time), (0, 1) | (1, 0)), "its axes must be 0 and 1");
            Kernel::binary(move |cx, x, lengths| {
                ensure!(x.rank() >= 2, "expected at least 2 axes, got {x}");
                Ok(reverse_sequences(cx, x.moved(batch as usize, 0), lengths)?
                    .moved(0, batch as usize))
            })
        }
        _ => return Ok(None),
    }))
}

/// An index that may count from the end.
pub(super) fn resolve_index(index: i64, extent: usize) -> anyhow::Result<usize> {
    let resolved = if index < 0 { index + extent as i64 } else { index };
    match usize::try_from(resolved) {
        Ok(resolved) if resolved < extent => Ok(resolved),
        _ => Err(invalid_input(format!("the index {index} is out of range for {extent} elements"))),
    }
}

/// Contiguous `i64`s from zero up to `extent`.
pub(super) fn resolve_indices(
    cx: Context<'_>,
    indices: Array,
    extent: usize,
) -> anyhow::Result<Array> {
    let mut indices = indices.converted_to(cx, Type::I64)?.writable(cx)?;
    for index in indices.elements_mut::<i64>()? {
        *index = resolve_index(*index, extent)? as i64;
    }
    Ok(indices)
}

/// Replaces `axis` of `x` with the axes of `indices`.
pub(super) fn take(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    indices: Array,
) -> anyhow::Result<Array> {
    let (ty, extent) = (x.ty(), x.shape()[axis]);
    if indices.rank() == 0 {
        return Ok(x.at(axis, resolve_index(indices.to_int()?, extent)?));
    }
    let indices = resolve_indices(cx, indices, extent)?;
    let (outer, inner) = (&x.shape()[..axis], &x.shape()[axis + 1..]);
    let width = inner.iter().product();
    let mut y = Array::new(cx, ty.word(), &[outer, indices.shape(), inner].concat())?;
    if !y.is_empty() {
        let x = x.contiguous(cx)?.into_words();
        with_word!(ty, W => copy_rows::<W>(x.elements()?, [extent, width], indices.elements()?, y.elements_mut()?));
    }
    Ok(y.typed(ty))
}

/// From each table of `extent` rows of `width` elements, copies the rows at `indices`.
fn copy_rows<W: Stored>(tables: &[W], [extent, width]: [usize; 2], indices: &[i64], out: &mut [W]) {
    in_parallel(out, width, &|start, block| {
        let (mut table, mut at) = (start / width / indices.len(), start / width % indices.len());
        for row in block.chunks_mut(width) {
            let source = &tables[(table * extent + indices[at] as usize) * width..];
            match row {
                [only] => *only = source[0],
                _ => row.copy_from_slice(&source[..width]),
            }
            (table, at) = if at + 1 == indices.len() { (table + 1, 0) } else { (table, at + 1) };
        }
    });
}

/// An array of the shape of `indices`, each of which stands for the element's own index along `axis`.
pub(super) fn take_along(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    indices: Array,
) -> anyhow::Result<Array> {
    let (positions, len) = (element_positions(cx, &x, axis, indices)?, x.len());
    take(cx, x.reshaped(cx, &[len])?, 0, positions)
}

/// The position in `x`, in row-major order, of each element that [`take_along`] would pick.
pub(super) fn element_positions(
    cx: Context<'_>,
    x: &Array,
    axis: usize,
    indices: Array,
) -> anyhow::Result<Array> {
    let (shape, own) = (x.shape(), Shape::from(indices.shape()));
    let fits =
        own.len() == shape.len() && (0..own.len()).all(|at| at == axis || own[at] <= shape[at]);
    ensure!(fits, "the indices {indices} do not fit {x}");
    update::<i64>(cx, resolve_indices(cx, indices, shape[axis])?, 1, &|start, indices| {
        for (at, index) in (start..).zip(indices) {
            let (mut rest, mut position, mut stride) = (at, 0, 1);
            for other in (0..own.len()).rev() {
                position +=
                    stride * if other == axis { *index as usize } else { rest % own[other] };
                (rest, stride) = (rest / own[other], stride * shape[other]);
            }
            *index = position as i64;
        }
    })
}

/// The last axis of `indices` holds indices into the axes of `x` that follow the batch's. Returns their
/// positions in row-major order over all those axes, and how many axes that is.
pub(super) fn tuple_positions(
    cx: Context<'_>,
    x: &Array,
    indices: Array,
    batch_axes: usize,
) -> anyhow::Result<(Array, usize)> {
    let indices = indices.converted_to(cx, Type::I64)?.contiguous(cx)?;
    let (&depth, shape) = indices.shape().split_last().unwrap_or((&usize::MAX, &[]));
    let indexed = batch_axes.saturating_add(depth);
    let fits = indexed <= x.rank() && shape.get(..batch_axes) == x.shape().get(..batch_axes);
    ensure!(fits, "the indices {indices} do not fit {x}");

    let mut positions = Array::new(cx, Type::I64, shape)?;
    let (tuples, per_batch) =
        (indices.elements::<i64>()?, shape[batch_axes..].iter().product::<usize>());
    for (at, position) in positions.elements_mut::<i64>()?.iter_mut().enumerate() {
        let mut tuple = tuples[at * depth..][..depth].iter().zip(&x.shape()[batch_axes..]);
        let descend =
            |outer, (&index, &extent)| anyhow::Ok(outer * extent + resolve_index(index, extent)?);
        *position = tuple.try_fold(at / per_batch, descend)? as i64;
    }
    Ok((positions, indexed))
}

/// The indices of the elements that are not zero, with a row for each axis.
fn non_zero(cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
    let x = x.cast(cx, Type::Bool)?.with_trailing_axes(1).contiguous(cx)?;
    let positions =
        x.elements::<u8>()?.iter().enumerate().filter(|&(_, &flag)| flag != 0).map(|(at, _)| at);
    let mut indices = Array::new(cx, Type::I64, &[positions.clone().count(), x.rank()])?;
    for (tuple, mut rest) in indices.elements_mut::<i64>()?.chunks_mut(x.rank()).zip(positions) {
        for (index, &extent) in tuple.iter_mut().zip(x.shape()).rev() {
            (*index, rest) = ((rest % extent) as i64, rest / extent);
        }
    }
    Ok(indices.transposed())
}

/// Reverses the first `lengths` steps of each row of `x`, whose axes begin with the batch and the time.
fn reverse_sequences(cx: Context<'_>, x: Array, lengths: Array) -> anyhow::Result<Array> {
    let (shape, lengths) =
        (Shape::from(x.shape()), lengths.converted_to(cx, Type::I64)?.contiguous(cx)?);
    let (batch, time, lengths) = (shape[0], shape[1], lengths.elements::<i64>()?);
    ensure!(lengths.len() == batch, "it has {} lengths for {batch} sequences", lengths.len());
    if let Some(length) = lengths.iter().find(|&&length| !(0..=time as i64).contains(&length)) {
        return Err(invalid_input(format!("the length {length} is out of range for {time} steps")));
    }
    let sources = Array::from_fn(cx, &[batch, time], |at| {
        let (step, length) = ((at % time) as i64, lengths[at / time]);
        at as i64 - step + if step < length { length - 1 - step } else { step }
    });
    take(cx, x.reshaped(cx, &[&[batch * time], &shape[2..]].concat())?, 0, sources?)
}
