//! Operators that pick the greatest or least elements.

use std::cmp::Ordering;

use anyhow::{Context as _, ensure};

use super::gather::take_along;
use super::generate::one_hot;
use super::node::Node;
use super::softmax::along_axis;
use crate::embedded::array::{Array, Number, Shape, Type, in_parallel, with_number};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::{Kernel, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "ArgMax" | "ArgMin" => {
            let (axis, keeps_axis) = (node.int("axis").unwrap_or(0), node.flag("keepdims", true));
            let (wanted, takes_last) = (
                if kind == "ArgMax" { Ordering::Greater } else { Ordering::Less },
                node.flag("select_last_index", false),
            );
            Kernel::unary(move |cx, x| {
                let axis = x.axis(axis)?;
                let indices = arg_extreme(cx, x, axis, wanted, takes_last)?;
                Ok(if keeps_axis { indices.unsqueezed(axis) } else { indices })
            })
        }
        "Hardmax" => along_axis(node, |cx, x, axis| {
            if x.is_empty() {
                return Ok(x);
            }
            let (ty, extent) = (x.ty(), x.shape()[axis]);
            one_hot(cx, arg_extreme(cx, x, axis, Ordering::Greater, false)?, axis, extent)?
                .cast(cx, ty)
        }),
        "TopK" => {
            // Any order may be returned where none is asked for.
            node.ignore(&["sorted"]);
            let (axis, listed, is_largest) =
                (node.int("axis").unwrap_or(-1), node.int("k"), node.flag("largest", true));
            Kernel::with_outputs(2, move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let k = inputs
                    .optional(1)?
                    .map(|k| k.to_int())
                    .transpose()?
                    .or(listed)
                    .context("it has no k")?;
                let axis = x.axis(axis)?;
                let Some(k) = usize::try_from(k).ok().filter(|&k| k <= x.shape()[axis]) else {
                    return Err(invalid_input(format!(
                        "axis {axis} of {x} does not have {k} elements"
                    )));
                };
                let indices = top_indices(cx, x.clone(), axis, k, is_largest)?;
                Ok(outputs([take_along(cx, x, axis, indices.clone())?, indices]))
            })
        }
        "NonMaxSuppression" => {
            let are_centred = node.flag("center_point_box", false);
            Kernel::new(move |cx, mut inputs| {
                let most = inputs.optional(2)?.map_or(Ok(0), |most| most.to_int())?.max(0) as usize;
                let overlap = inputs.optional(3)?.map_or(Ok(0.0), |overlap| overlap.item())?;
                let least_score = inputs.optional(4)?.map(|score| score.item()).transpose()?;
                let suppression = Suppression { are_centred, most, overlap, least_score };
                suppression.apply(
                    cx,
                    inputs.array(0)?.contiguous(cx)?,
                    inputs.array(1)?.contiguous(cx)?,
                )
            })
        }
        _ => return Ok(None),
    }))
}

/// Contiguous numbers with `axis` last.
fn rows_along(cx: Context<'_>, x: Array, axis: usize) -> anyhow::Result<Array> {
    let last = x.rank() - 1;
    x.moved(axis, last).widened(cx)?.contiguous(cx)
}

/// The index of the element that compares as `wanted` with the others, without `axis`. NaN beats any number.
fn arg_extreme(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    wanted: Ordering,
    takes_last: bool,
) -> anyhow::Result<Array> {
    fn find<T: Number>(row: &[T], wanted: Ordering, takes_last: bool) -> usize {
        (1..row.len()).fold(0, |best, at| {
            let is_better = match row[at].partial_cmp(&row[best]) {
                Some(Ordering::Equal) => takes_last,
                Some(order) => order == wanted,
                None => row[at].is_nan() && (takes_last || !row[best].is_nan()),
            };
            if is_better { at } else { best }
        })
    }
    let (len, x) = (x.shape()[axis], rows_along(cx, x, axis)?);
    let mut indices = Array::new(cx, Type::I64, &x.shape()[..x.rank() - 1])?;
    ensure!(len > 0 || indices.is_empty(), "axis {axis} is empty");
    with_number!(x.ty(), T => {
        let rows = x.elements::<T>()?;
        in_parallel(indices.elements_mut::<i64>()?, 1, &|start, block| {
            for (index, row) in block.iter_mut().zip(rows[start * len..].chunks(len)) {
                *index = find(row, wanted, takes_last) as i64;
            }
        });
    });
    Ok(indices)
}

/// The indices of the first `k` in order. Of equal elements the earlier comes first, and NaN is the greatest.
fn top_indices(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    k: usize,
    is_largest: bool,
) -> anyhow::Result<Array> {
    fn pick<T: Number>(row: &[T], is_largest: bool, order: &mut [i64], top: &mut [i64]) {
        let compare = |a: &i64, b: &i64| {
            let (x, y) = (row[*a as usize], row[*b as usize]);
            let rising = x.partial_cmp(&y).unwrap_or_else(|| x.is_nan().cmp(&y.is_nan()));
            (if is_largest { rising.reverse() } else { rising }).then(a.cmp(b))
        };
        order.iter_mut().zip(0..).for_each(|(index, at)| *index = at);
        order.select_nth_unstable_by(top.len() - 1, compare);
        top.copy_from_slice(&order[..top.len()]);
        top.sort_unstable_by(compare);
    }
    let (len, x) = (x.shape()[axis], rows_along(cx, x, axis)?);
    let mut shape = Shape::from(x.shape());
    shape[x.rank() - 1] = k;
    let mut indices = Array::new(cx, Type::I64, &shape)?;
    if !indices.is_empty() {
        let mut order = Array::new(cx, Type::I64, &[len])?;
        with_number!(x.ty(), T => {
            for (row, top) in x.elements::<T>()?.chunks(len).zip(indices.elements_mut()?.chunks_mut(k)) {
                pick(row, is_largest, order.elements_mut()?, top);
            }
        });
    }
    Ok(indices.moved(x.rank() - 1, axis))
}

/// The settings of `NonMaxSuppression`.
struct Suppression {
    are_centred: bool,
    /// For each class of each image.
    most: usize,
    overlap: f32,
    least_score: Option<f32>,
}

impl Suppression {
    /// A row for each box that is kept: its image, its class and its index.
    fn apply(&self, cx: Context<'_>, boxes: Array, scores: Array) -> anyhow::Result<Array> {
        let [batch, classes, count] = scores.dims()?;
        ensure!(
            boxes.shape() == [batch, count, 4],
            "the boxes {boxes} do not fit the scores {scores}"
        );
        let room = if scores.is_empty() { 0 } else { batch * classes * self.most.min(count) };
        let (mut table, mut found) = (Array::new(cx, Type::I64, &[room, 3])?, 0);
        let (rows, _) = table.elements_mut::<i64>()?.as_chunks_mut::<3>();
        let (boxes, _) = boxes.elements::<f32>()?.as_chunks();
        let _candidates = cx.arena.charge((count * size_of::<usize>()) as u64)?;

        for (at, scores) in scores.elements::<f32>()?.chunks(count.max(1)).enumerate() {
            let (boxes, first) = (&boxes[at / classes * count..], found);
            let is_candidate =
                |&index: &usize| self.least_score.is_none_or(|least| scores[index] > least);
            let mut candidates: Vec<_> = (0..count).filter(is_candidate).collect();
            candidates.sort_unstable_by(|&a, &b| {
                (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b))
            });
            for index in candidates {
                if found - first == self.most {
                    break;
                }
                cx.check_cancelled()?;
                if !rows[first..found]
                    .iter()
                    .any(|&[.., kept]| self.overlaps(boxes[index], boxes[kept as usize]))
                {
                    rows[found] = [at / classes, at % classes, index].map(|number| number as i64);
                    found += 1;
                }
            }
        }
        Ok(table.narrowed(0, 0, found))
    }

    fn overlaps(&self, a: [f32; 4], b: [f32; 4]) -> bool {
        let edges = |own: [f32; 4], axis: usize| match (own[axis], own[axis + 2]) {
            (centre, size) if self.are_centred => (centre - size / 2.0, centre + size / 2.0),
            (one, other) => (one.min(other), one.max(other)),
        };
        let (mut area_a, mut area_b, mut shared) = (1.0, 1.0, 1.0);
        for axis in 0..2 {
            let ((low_a, high_a), (low_b, high_b)) = (edges(a, axis), edges(b, axis));
            area_a *= high_a - low_a;
            area_b *= high_b - low_b;
            shared *= (high_a.min(high_b) - low_a.max(low_b)).max(0.0);
        }
        shared > 0.0 && shared / (area_a + area_b - shared) > self.overlap
    }
}
