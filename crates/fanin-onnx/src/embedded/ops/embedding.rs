//! The first layer of BERT and its relatives, as ONNX Runtime's optimiser fuses it.

use super::binary::{Comparison, add, comparison};
use super::gather::take;
use super::generate::counting;
use super::node::Node;
use super::normalize::Norm;
use super::reduce::sum;
use crate::embedded::array::{Array, Type};
use crate::embedded::value::{Kernel, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok((kind == "com.microsoft.EmbedLayerNormalization").then(|| embed(node)))
}

/// The sum of the embeddings of words, positions and segments, normalised. Then each text's length, and that sum.
fn embed(node: &Node<'_>) -> Kernel {
    node.ignore(&["mask_index_type"]);
    let (norm, wants_sum) =
        (Norm { is_centred: true, epsilon: node.float("epsilon").unwrap_or(1e-12) }, node.wants(2));
    Kernel::with_outputs(3, move |cx, mut inputs| {
        let words = inputs.array(0)?;
        let [batch, tokens] = words.dims()?;
        let positions = inputs.optional(8)?.map_or_else(|| counting(cx, tokens), Ok)?;
        let look_up = |table: Array, ids| table.dims::<2>().and_then(|_| take(cx, table, 0, ids));
        let mut total =
            add(cx, look_up(inputs.array(2)?, words)?, look_up(inputs.array(3)?, positions)?)?;
        if let Some(segments) = inputs.optional(1)? {
            total = add(cx, total, look_up(inputs.array(4)?, segments)?)?;
        }
        let lengths = match inputs.optional(7)? {
            Some(mask) => {
                let is_token = comparison(
                    cx,
                    Comparison::Equal,
                    Array::scalar(cx, mask.ty(), 1.0)?,
                    mask.broadcast(&[batch, tokens])?,
                )?;
                sum(cx, is_token.cast(cx, Type::I32)?, &[1])?.squeezed(1)
            }
            None => Array::full(cx, Type::I32, &[batch], 0.0)?,
        };
        let kept = wants_sum.then(|| total.clone());
        let y = norm.apply(cx, total, &[2], inputs.optional(5)?, inputs.optional(6)?)?;
        Ok(outputs([y, lengths].into_iter().chain(kept)))
    })
}
