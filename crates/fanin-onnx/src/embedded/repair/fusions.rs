//! Neighbouring operators that rten fuses into something else than they compute. An `Expand` between
//! them changes no element, and keeps them apart.

use super::emit::Emitter;
use crate::analysis::{Fact, Facts};
use crate::proto::Operator;

/// As `rewrite`.
pub(super) fn prevent(
    operator: &Operator,
    facts: &Facts<'_>,
    emit: &mut Emitter<'_>,
) -> Option<String> {
    let (index, rank) = match operator.standard() {
        // It is taken for part of a normalisation, which keeps the axis.
        "ReduceMean" if operator.int("keepdims") == Some(0) => {
            let mean = emit.add(operator.clone());
            return Some(to_rank(&mean, 0, emit));
        }
        // It is taken to repeat each element, even where it repeats the whole.
        "Reshape" if facts.input(operator, 0).producer == "Expand" => (0, 0),
        kind @ ("Add" | "Div" | "Mul" | "Sub") => (0..2).find_map(|index| {
            let (other, constant) =
                (facts.input(operator, index), facts.input(operator, 1 - index));
            Some((index, beside_constant(kind, other, constant)?))
        })?,
        _ => return None,
    };
    let mut operator = operator.clone();
    *operator.inputs.get_mut(index)? = to_rank(operator.input(index), rank, emit);
    Some(emit.add(operator))
}

/// The rank that `other` must be given first, if it must be kept apart.
fn beside_constant(kind: &str, other: &Fact, constant: &Fact) -> Option<usize> {
    let shape = constant.shape.as_ref().filter(|_| constant.is_constant && !other.is_constant)?;
    // One number is taken for a scalar, and its axes are lost.
    if constant.len == 1.0 && other.shape.as_ref().map_or(0, Vec::len) < shape.len() {
        return Some(shape.len());
    }
    let width = other.shape.as_ref().and_then(|own| own.last()?.known());
    let is_misfit = match (kind, other.producer.as_str()) {
        // Any vector is taken for a bias with a number for each column.
        ("Add", "MatMul") => shape.len() == 1 && width != Some(constant.len as i64),
        // Any constant is taken for a normalisation's scale or bias.
        ("Add" | "Mul", "Div" | "Mul" | "Reciprocal") => shape.len() > 1,
        _ => false,
    };
    is_misfit.then_some(0)
}

fn to_rank(x: &str, rank: usize, emit: &mut Emitter<'_>) -> String {
    let ones = emit.ints(&vec![1; rank]);
    emit.op("Expand", &[x, &ones])
}
