//! About how much work an operator is, in floating-point operations.

use super::Facts;
use crate::proto::Operator;

/// What it costs to read and write one element, in operations of a matrix product.
const ELEMENT: f64 = 16.0;

/// Whether it does much arithmetic for each element, so that engines build their fusions around it.
pub(crate) fn is_heavy(operator: &Operator) -> bool {
    const STEMS: [&str; 8] =
        ["Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"];
    STEMS.iter().any(|stem| operator.op_type.contains(stem))
}

/// `facts` must know the operator's outputs. A loop counts as one pass.
pub(crate) fn cost(operator: &Operator, facts: &Facts<'_>) -> f64 {
    let written: f64 = operator.results().map(|name| facts.get(name).len).sum();
    let (first, second) = (facts.input(operator, 0), facts.input(operator, 1));
    let extent = |fact: &super::facts::Fact, back: usize| {
        let shape = fact.shape.as_ref()?;
        Some(shape[shape.len().checked_sub(back)?].value.max(1) as f64)
    };
    let leading = |fact: &super::facts::Fact| extent(fact, fact.shape.as_ref()?.len().max(1));
    let products = match operator.standard() {
        "Shape" | "Size" | "Reshape" | "Squeeze" | "Unsqueeze" | "Flatten" | "Identity" => {
            return 1.0;
        }
        "MatMul" | "MatMulInteger" => {
            written * extent(first, 1).or(extent(second, 2)).unwrap_or(1.0)
        }
        "Conv" | "ConvInteger" => written * second.len / leading(second).unwrap_or(1.0),
        "ConvTranspose" => first.len * second.len / leading(second).unwrap_or(1.0),
        // Each row of the first input meets every weight.
        _ if is_heavy(operator) => {
            let weights: f64 = operator.inputs.iter().skip(1).map(|name| facts.get(name).len).sum();
            weights * (first.len / extent(first, 1).unwrap_or(first.len.max(1.0))).max(1.0)
        }
        _ => 0.0,
    };
    let nested = operator.subgraphs().map(|graph| {
        let inner = facts.through(graph);
        graph.operators.iter().map(|operator| cost(operator, &inner)).sum::<f64>()
    });
    1.0 + ELEMENT * written + 2.0 * products + nested.sum::<f64>()
}
