//! `MatMulNBits`: a product with weights of a few bits, quantised in blocks along the depth.

use anyhow::ensure;

use super::binary::{add, add_optional, mul, sub};
use super::delegate::Delegate;
use super::matmul::{in_pieces, matmul, rows_per_piece};
use super::node::Node;
use super::reduce::sum;
use crate::embedded::array::{Array, Shape, Type};
use crate::embedded::error::unsupported;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if kind != "com.microsoft.MatMulNBits" {
        return Ok(None);
    }
    node.refuse_input(4, "g_idx").and(node.require_f32(0))?;
    // It allows 8-bit arithmetic, which rten uses only for a single row. A row's result would depend on its batch.
    node.ignore(&["accuracy_level"]);
    let (depth, columns, block) = (node.count("K")?, node.count("N")?, node.count("block_size")?);
    let bits @ (2 | 4 | 8) = node.int("bits").unwrap_or(4) as usize else {
        unsupported!("with that many bits")
    };
    let blocks = depth.div_ceil(block);
    // rten takes whole blocks of 4 bits, whose zero point is the middle of their range.
    let delegate = (bits == 4 && depth.is_multiple_of(block))
        .then(|| Delegate::load(node, 1, &[3, 4, 5], &["accuracy_level"]));
    let delegate = delegate.transpose()?;

    Ok(Some(Kernel::new(move |cx, mut inputs| {
        let (a, weights) = (
            inputs.array(0)?,
            inputs.array(1)?.reshaped(cx, &[columns, blocks, block * bits / 8])?,
        );
        ensure!(a.shape().last() == Some(&depth), "cannot multiply {a} by [{depth}, {columns}]");
        let (ty, mut shape, rows) = (a.ty(), Shape::from(a.shape()), a.len() / depth);
        shape[a.rank() - 1] = columns;
        let (a, steps) =
            (a.reshaped(cx, &[rows, depth])?, inputs.array(2)?.reshaped(cx, &[columns, blocks])?);
        let middle = Array::scalar(cx, ty, f64::from(1 << (bits - 1)))?;
        let zeros = match inputs.optional(3)? {
            Some(packed) if packed.ty() == Type::U8 => {
                let zeros = packed
                    .reshaped(cx, &[columns, (blocks * bits).div_ceil(8)])?
                    .unpacked(cx, bits)?;
                Some(zeros.narrowed(1, 0, blocks).converted_to(cx, ty)?)
            }
            floats => floats.map(|zeros| zeros.reshaped(cx, &[columns, blocks])).transpose()?,
        };

        let y = if let Some(delegate) = delegate.as_ref().filter(|_| rows > 0) {
            let y = in_pieces(cx, a.clone(), rows_per_piece(depth, columns), |a| {
                let floats = a.shape()[0] as f64 * columns as f64;
                let given = [a, weights.clone(), steps.clone()].map(Some);
                Ok(delegate.run(cx, &given, floats)?.remove(0))
            })?;
            match zeros {
                // Another zero point moves all the weights of its block alike.
                Some(zeros) => {
                    let totals =
                        sum(cx, a.reshaped(cx, &[rows, blocks, block])?, &[2])?.squeezed(2);
                    add(
                        cx,
                        y,
                        matmul(cx, totals, mul(cx, sub(cx, middle, zeros)?, steps)?.transposed())?,
                    )?
                }
                None => y,
            }
        } else {
            let zeros = zeros.unwrap_or(middle).with_trailing_axes(3);
            let weights = mul(
                cx,
                sub(cx, weights.unpacked(cx, bits)?.converted_to(cx, ty)?, zeros)?,
                steps.unsqueezed(2),
            )?;
            matmul(
                cx,
                a,
                weights
                    .reshaped(cx, &[columns, blocks * block])?
                    .narrowed(1, 0, depth)
                    .transposed(),
            )?
        };
        add_optional(cx, y, inputs.optional(5)?)?.reshaped(cx, &shape)
    })))
}
