//! Operators on lists of tensors.

use std::sync::Arc;

use anyhow::ensure;

use super::gather::resolve_index;
use super::join::{concat, stack};
use super::layout::{extents, split};
use super::node::Node;
use crate::embedded::array::Array;
use crate::embedded::context::Context;
use crate::embedded::value::{Kernel, Sequence};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "SequenceEmpty" => {
            node.ty("dtype")?;
            Kernel::new(|cx, _| Sequence::new(cx))
        }
        "SequenceConstruct" => Kernel::new(|cx, mut inputs| Sequence::collect(cx, inputs.all()?)),
        "SequenceLength" => Kernel::new(|cx, mut inputs| {
            Array::from_slice(cx, &[], &[inputs.sequence(0)?.items().len() as i64])
        }),
        "SequenceAt" => Kernel::new(|_, mut inputs| {
            let (sequence, at) = (inputs.sequence(0)?, inputs.array(1)?.to_int()?);
            Ok(sequence.items()[resolve_index(at, sequence.items().len())?].clone())
        }),
        "SequenceInsert" => Kernel::new(|cx, mut inputs| {
            let mut sequence = owned(cx, inputs.sequence(0)?)?;
            let len = sequence.items().len();
            let at = match inputs.optional(2)?.map(|at| at.to_int()).transpose()? {
                Some(at) if at != len as i64 => resolve_index(at, len)?,
                _ => len,
            };
            sequence.insert(at, inputs.array(1)?.compacted(cx)?).map(|()| sequence)
        }),
        "SequenceErase" => Kernel::new(|cx, mut inputs| {
            let (mut sequence, at) = (
                owned(cx, inputs.sequence(0)?)?,
                inputs.optional(1)?.map_or(Ok(-1), |at| at.to_int())?,
            );
            sequence.remove(resolve_index(at, sequence.items().len())?);
            Ok(sequence)
        }),
        "ConcatFromSequence" => {
            let (axis, join) = (
                node.int("axis").unwrap_or(0),
                if node.flag("new_axis", false) { stack } else { concat },
            );
            Kernel::new(move |cx, mut inputs| join(cx, inputs.sequence(0)?.items(), axis))
        }
        "SplitToSequence" => {
            let (axis, keeps_axis) = (node.int("axis").unwrap_or(0), node.flag("keepdims", true));
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let axis = x.axis(axis)?;
                let extent = x.shape()[axis];
                let size = match inputs.optional(1)? {
                    Some(sizes) if sizes.rank() > 0 => {
                        return Sequence::collect(
                            cx,
                            split(&x, axis, &extents(&sizes.to_ints()?)?)?,
                        );
                    }
                    Some(size) => extents(&[size.to_int()?])?[0],
                    None => 1,
                };
                // The standard ignores `keepdims` when a size is given, but PyTorch exports `unbind` so.
                if size == 1 && !keeps_axis {
                    return Sequence::collect(cx, (0..extent).map(|at| x.at(axis, at)));
                }
                ensure!(size > 0, "it splits into parts of no elements");
                let part = |start| x.clone().narrowed(axis, start, size.min(extent - start));
                Sequence::collect(cx, (0..extent).step_by(size).map(part))
            })
        }
        _ => return Ok(None),
    }))
}

/// The list itself if nothing else reads it, so that a loop that appends takes linear time.
fn owned(cx: Context<'_>, sequence: Arc<Sequence>) -> anyhow::Result<Sequence> {
    Arc::try_unwrap(sequence)
        .or_else(|shared| Sequence::collect(cx, shared.items().iter().cloned()))
}
