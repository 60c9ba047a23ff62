//! The operators that are left to rten whole, each with a bound on the memory that it takes.

use anyhow::Context as _;

use super::delegate::Delegate;
use super::gather::resolve_indices;
use super::node::Node;
use crate::embedded::array::Array;
use crate::embedded::context::Context;
use crate::embedded::error::{invalid_input, unsupported};
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "RotaryEmbedding" => rotary_embedding(node, 3, 1)?,
        "com.microsoft.RotaryEmbedding" => rotary_embedding(node, 1, 2)?,
        "GridSample" => {
            if node.input_rank(0).is_some_and(|rank| rank != 4) {
                unsupported!("over other than two axes");
            }
            delegate(node, |_, inputs| {
                let channels = input(inputs, 0)?.shape().get(1).copied().unwrap_or(0);
                Ok(input(inputs, 1)?.len() as f64 * channels as f64)
            })?
        }
        _ => return Ok(None),
    }))
}

/// `prepare` checks the inputs, and returns how many floats rten may allocate for them.
fn delegate(
    node: &Node<'_>,
    prepare: impl Fn(Context<'_>, &[Option<Array>]) -> anyhow::Result<f64> + Send + Sync + 'static,
) -> anyhow::Result<Kernel> {
    node.require_f32(0)?;
    let delegate = Delegate::load(node, 1, &[], &[])?;
    Ok(Kernel::new(move |cx, mut inputs| {
        let inputs = inputs.all_optional()?;
        Ok(delegate.run(cx, &inputs, prepare(cx, &inputs)?)?.remove(0))
    }))
}

fn input(inputs: &[Option<Array>], index: usize) -> anyhow::Result<&Array> {
    inputs.get(index).and_then(Option::as_ref).with_context(|| format!("input {index} is missing"))
}

/// The input at `positions` picks rows of the one at `table`.
fn rotary_embedding(node: &Node<'_>, positions: usize, table: usize) -> anyhow::Result<Kernel> {
    delegate(node, move |cx, inputs| {
        let x = input(inputs, 0)?;
        if let Ok(positions) = input(inputs, positions) {
            let [rows, _] = input(inputs, table)?.dims()?;
            resolve_indices(cx, positions.clone(), rows)?;
            // A lone number is the position of the first token.
            if let (&[1], &[.., tokens, _]) = (positions.shape(), x.shape())
                && positions.to_int()? + tokens as i64 > rows as i64
            {
                return Err(invalid_input(format!("its tokens go past its {rows} positions")));
            }
        }
        Ok(4.0 * x.len() as f64)
    })
}
