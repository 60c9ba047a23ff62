//! Whether the answer for one row of a model's inputs can depend on the other rows.
//!
//! It can if an operator combines elements along the batch. Dynamic quantisation does, as it takes one scale from
//! the whole tensor, whether it is one operator or spelled out with `ReduceMin` and `ReduceMax`.
//!
//! The batch starts as the inputs' first axis. To follow it through transposes and reshapes, shapes are worked out
//! for a batch of a large prime, and the axis whose extent is a multiple of that has the rows. Where a shape is
//! unknown, the first axis is taken to have them. Taking independent rows for coupled ones only costs the
//! model its batching, so each rule errs that way.

use std::collections::HashSet;

use crate::analysis::Facts;
use crate::proto::{Graph, Model, Operator};

const BATCH: i64 = 10_007;

/// For a model whose functions are inlined, and whose operators are in order.
pub(crate) fn couples_rows(model: &Model) -> bool {
    let mut facts = Facts::for_batch(model, BATCH);
    let moves_rows = |facts: &Facts<'_>| {
        let mut outputs = model.main().outputs.iter();
        outputs.any(|output| batch_axes(facts, &output.name).any(|axis| axis > 0))
    };
    graph_couples_rows(model.main(), &mut facts, HashSet::new()) || moves_rows(&facts)
}

/// `data` has the values of outer graphs that follow from the inputs' elements, and not from weights
/// and shapes alone.
fn graph_couples_rows<'a>(
    graph: &'a Graph,
    facts: &mut Facts<'_>,
    mut data: HashSet<&'a str>,
) -> bool {
    data.extend(graph.inputs.iter().map(|input| input.name.as_str()));
    for weight in graph.all_weights() {
        data.remove(weight.name.as_str());
    }
    for operator in &graph.operators {
        let inside = |graph| graph_couples_rows(graph, &mut facts.inside(graph), data.clone());
        if operator.subgraphs().any(inside) {
            return true;
        }
        facts.learn(operator);
        let reads_data = operator.reads().iter().any(|name| data.contains(name));
        if !reads_data || matches!(operator.standard(), "Shape" | "Size") {
            continue;
        }
        if data.contains(operator.input(0)) && works_along_batch(operator, facts)
            || loses_or_pairs_rows(operator, facts)
        {
            return true;
        }
        data.extend(operator.results());
    }
    false
}

/// The axes of a value that are seen to grow with the batch.
fn batch_axes<'a>(facts: &'a Facts<'_>, name: &str) -> impl Iterator<Item = i64> + use<'a> {
    let extents = facts.get(name).shape.iter().flatten().zip(0..);
    extents
        .filter(|(it, _)| !it.is_certain && it.value > 0 && it.value % BATCH == 0)
        .map(|(_, axis)| axis)
}

/// Whether the operator works along the axis of its first input that has the rows.
fn works_along_batch(operator: &Operator, facts: &Facts<'_>) -> bool {
    let rank = facts.input(operator, 0).shape.as_ref().map(|shape| shape.len() as i64);
    let seen = batch_axes(facts, operator.input(0)).next();
    let batch = seen.unwrap_or(0);
    let is_batch = |axis: i64| axis == batch || rank.is_some_and(|rank| axis == batch - rank);
    let axis_or = |default| operator.int("axis").unwrap_or(default);
    let from_axis_on =
        |axis: i64| is_batch(axis) || rank.is_some_and(|rank| axis.rem_euclid(rank.max(1)) < batch);
    // Axes that are known only at run time may be any.
    let in_input = |index| match &facts.input(operator, index).numbers {
        Some(axes) => axes.iter().any(|axis| axis.known().is_none_or(is_batch)),
        None => true,
    };
    match operator.op_type.as_str() {
        "QAttention" | "NonZero" | "Unique" => true,
        kind if kind.starts_with("DynamicQuantize") => true,
        kind if kind.starts_with("Reduce") => {
            let has_no_axes = operator.input(1).is_empty()
                || facts.input(operator, 1).numbers.as_ref().is_some_and(Vec::is_empty);
            match operator.ints("axes") {
                Some(axes @ [_, ..]) => axes.iter().copied().any(is_batch),
                _ if has_no_axes => operator.int("noop_with_empty_axes").unwrap_or(0) == 0,
                _ => in_input(1),
            }
        }
        "ArgMax" | "ArgMin" => is_batch(axis_or(0)),
        "CumSum" | "CumProd" => in_input(1),
        "Hardmax" | "LogSoftmax" | "Softmax" if facts.opset < 13 => from_axis_on(axis_or(1)),
        "Hardmax" | "LogSoftmax" | "LpNormalization" | "Softmax" | "TopK" => is_batch(axis_or(-1)),
        "LayerNormalization" | "RMSNormalization" => from_axis_on(axis_or(-1)),
        "MeanVarianceNormalization" => {
            operator.ints("axes").is_none_or(|axes| axes.iter().copied().any(is_batch))
        }
        // In training it normalises by the batch's own mean, and only then has more outputs.
        "BatchNormalization" => {
            operator.int("training_mode").unwrap_or(0) != 0 || operator.results().count() > 1
        }
        "GRU" | "LSTM" | "RNN" => {
            let own = if operator.int("layout").unwrap_or(0) == 0 { 1 } else { 0 };
            seen.is_some_and(|axis| axis != own)
        }
        "Attention" | "GroupQueryAttention" | "MultiHeadAttention" | "InstanceNormalization" => {
            batch != 0
        }
        kind if kind.contains("Conv") || kind.ends_with("Pool") => batch != 0,
        _ => false,
    }
}

/// Whether the operator picks or sums over rows, so that its result has none, or sets rows against rows.
fn loses_or_pairs_rows(operator: &Operator, facts: &Facts<'_>) -> bool {
    let Some(result) = operator.results().next().filter(|it| facts.get(it).shape.is_some()) else {
        return false;
    };
    let has_rows = |name: &String| batch_axes(facts, name).next().is_some();
    match (batch_axes(facts, result).count(), operator.standard()) {
        (0, "Gather" | "Gemm" | "MatMul" | "MatMulInteger" | "Slice") => {
            operator.inputs.iter().any(has_rows)
        }
        (count, _) => count > 1,
    }
}

#[cfg(test)]
mod tests {
    use fanin::Spec;
    use prost::Message;

    use super::*;
    use crate::analysis::inline_functions;
    use crate::test::ModelBuilder;

    fn start() -> ModelBuilder {
        ModelBuilder::new().input("x", Spec::f32().dim("batch").dim(4))
    }

    fn couples(model: ModelBuilder) -> bool {
        let mut model = Model::decode(&*model.output("y", Spec::f32()).to_bytes()).unwrap();
        inline_functions(&mut model).unwrap();
        couples_rows(&model)
    }

    fn flattened() -> ModelBuilder {
        start().int_weight("shape", [2], &[1, -1]).operator("Reshape", ["x", "shape"], "flat")
    }

    fn transposed() -> ModelBuilder {
        start().operator("Transpose", ["x"], "t")
    }

    /// With a new axis at `axis`. The steps are the first, so at 1 they are the rows.
    fn recurrent(axis: i64) -> ModelBuilder {
        let model = start().int_weight("axis", [1], &[axis]).int_weight("front", [2], &[0, 1]);
        let model = model.weight("w", [1, 1, 4], &[1.0; 4]).weight("r", [1, 1, 1], &[1.0]);
        let model = model.operator("Unsqueeze", ["x", "axis"], "steps");
        model.operator("RNN", ["steps", "w", "r"], "all").operator("Squeeze", ["all", "front"], "y")
    }

    fn summed(axes: &[i64]) -> ModelBuilder {
        let model = start().int_weight("axes", [axes.len() as i64], axes);
        model.operator("ReduceSum", ["x", "axes"], "y")
    }

    #[test]
    fn what_spans_the_batch_is_found_wherever_it_is() {
        let quantize = |start: ModelBuilder, output| {
            start.operator("DynamicQuantizeLinear", ["x"], output).output(output, Spec::u8())
        };
        let branch = || quantize(ModelBuilder::new(), "q");
        let branching = start().input("c", Spec::bool()).operator("If", ["c"], "y");
        let models = [
            start().operator("DynamicQuantizeLinear", ["x"], "y"),
            start().operator("com.microsoft.DynamicQuantizeMatMul", ["x", "x"], "y"),
            start().operator("com.microsoft.QAttention", ["x"], "y"),
            start().operator("ReduceMax", ["x"], "most").operator("Div", ["x", "most"], "y"),
            start().operator("Softmax", ["x"], "y").int("axis", 0),
            summed(&[-2]),
            summed(&[]),
            flattened().operator("ReduceMax", ["flat"], "most").ints("axes", &[1]).operator(
                "Div",
                ["x", "most"],
                "y",
            ),
            transposed().operator("Softmax", ["t"], "u").operator("Transpose", ["u"], "y"),
            transposed().operator("MatMul", ["x", "t"], "u").operator("MatMul", ["u", "x"], "y"),
            start()
                .int_weight("first", [1], &[0])
                .operator("Gather", ["x", "first"], "u")
                .operator("Sub", ["x", "u"], "y"),
            start().operator("Transpose", ["x"], "y"),
            recurrent(1),
            branching.subgraph("then_branch", branch()).subgraph("else_branch", branch()),
            start().function("Q", quantize(start(), "q")).operator("local.Q", ["x"], "y"),
        ];
        for (index, model) in models.into_iter().enumerate() {
            assert!(couples(model), "model {index}");
        }
    }

    #[test]
    fn work_within_rows_or_on_weights_and_shapes_couples_nothing() {
        let models = [
            summed(&[-1]),
            transposed().operator("Softmax", ["t"], "u").int("axis", 0).operator(
                "Transpose",
                ["u"],
                "y",
            ),
            recurrent(0),
            start().operator("ReduceMean", ["x"], "y").ints("axes", &[1]),
            start().operator("Softmax", ["x"], "y"),
            start().operator("Shape", ["x"], "shape").operator("ReduceProd", ["shape"], "y"),
            start().weight("w", [1], &[1.0]).operator("DynamicQuantizeLinear", ["w"], "y"),
        ];
        for (index, model) in models.into_iter().enumerate() {
            assert!(!couples(model), "model {index}");
        }
    }
}
