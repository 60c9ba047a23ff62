//! The operators that are left to rten whole, each with a bound on the memory that it takes.

use super::delegate::Delegate;
use super::node::Node;
use crate::embedded::array::Array;
use crate::embedded::error::unsupported;
use crate::embedded::value::{Kernel, outputs};

/// An operator's inputs, for working out sizes. They are floats so that no product overflows.
struct Sizes<'a>(&'a [Option<Array>]);

impl Sizes<'_> {
    fn get(&self, index: usize) -> Option<&Array> {
        self.0.get(index)?.as_ref()
    }

    fn len(&self, index: usize) -> f64 {
        self.get(index).map_or(0.0, |x| x.len() as f64)
    }

    fn total(&self) -> f64 {
        (0..self.0.len()).map(|index| self.len(index)).sum()
    }

    /// The extent of an axis that may count from the end.
    fn extent(&self, index: usize, axis: i64) -> f64 {
        self.get(index).and_then(|x| Some(x.shape()[x.axis(axis).ok()?] as f64)).unwrap_or(0.0)
    }

    /// Copies of the inputs, the result twice, and on each thread the scores of one head.
    fn of_attention(&self) -> f64 {
        let (queries, past) = (self.extent(0, -2), self.extent(3, -2));
        let scores = rayon::current_num_threads() as f64 * queries * (queries + past);
        3.0 * self.total() + 2.0 * self.len(0) + scores
    }
}

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let (most_outputs, bound): (usize, fn(Sizes<'_>) -> f64) = match kind {
        "com.microsoft.GroupQueryAttention" => {
            // rten would load these, and fail on every call.
            (11..node.operator.inputs.len())
                .try_for_each(|index| node.refuse_input(index, node.operator.input(index)))?;
            node.require_default("smooth_softmax", 0)?;
            (3, |sizes| sizes.of_attention())
        }
        "RotaryEmbedding" | "com.microsoft.RotaryEmbedding" => (1, |sizes| 4.0 * sizes.len(0)),
        "GridSample" => {
            if node.input_rank(0).is_some_and(|rank| rank != 4) {
                unsupported!("over other than two axes");
            }
            (1, |sizes| sizes.len(1) * sizes.extent(0, 1))
        }
        _ => return Ok(None),
    };
    node.require_f32(0)?;
    let count = (0..most_outputs).rfind(|&output| node.wants(output)).map_or(1, |last| last + 1);
    let delegate = Delegate::load(node, count, &[], &[])?;
    Ok(Some(Kernel::with_outputs(count, move |cx, mut inputs| {
        let inputs = inputs.all_optional()?;
        Ok(outputs(delegate.run(cx, &inputs, bound(Sizes(&inputs)))?))
    })))
}
