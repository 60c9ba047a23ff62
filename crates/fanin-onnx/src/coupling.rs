//! Whether the answer for one row of a model's inputs can depend on the other rows.
//!
//! It can if an operator combines the elements of a tensor along its first axis, which is taken to be
//! the batch. Dynamic quantisation does, as it takes one scale from the whole tensor, whether it is one
//! operator or spelled out with `ReduceMin` and `ReduceMax`. Where the first axis is something else,
//! the model only loses its batching.

use std::collections::HashSet;

use crate::analysis::Facts;
use crate::proto::{Graph, Model, Operator};

/// For a model whose functions are inlined, and whose operators are in order.
pub(crate) fn couples_rows(model: &Model) -> bool {
    graph_couples_rows(model.main(), Facts::before(model), HashSet::new())
}

/// `data` has the values of outer graphs that follow from the inputs' elements, and not from weights
/// and shapes alone.
fn graph_couples_rows<'a>(
    graph: &'a Graph,
    mut facts: Facts<'_>,
    mut data: HashSet<&'a str>,
) -> bool {
    data.extend(graph.inputs.iter().map(|input| input.name.as_str()));
    for weight in graph.all_weights() {
        data.remove(weight.name.as_str());
    }
    for operator in &graph.operators {
        let inside = |graph| graph_couples_rows(graph, facts.inside(graph), data.clone());
        if operator.subgraphs().any(inside)
            || (data.contains(operator.input(0)) && spans_first_axis(operator, &facts))
        {
            return true;
        }
        let reads_data = operator.reads().iter().any(|name| data.contains(name));
        if reads_data && !matches!(operator.standard(), "Shape" | "Size") {
            data.extend(operator.results());
        }
        facts.learn(operator);
    }
    false
}

fn spans_first_axis(operator: &Operator, facts: &Facts<'_>) -> bool {
    let rank = facts.input(operator, 0).shape.as_ref().map(|shape| shape.len() as i64);
    let is_first = |axis: i64| axis == 0 || Some(-axis) == rank;
    let axis_or = |default| is_first(operator.int("axis").unwrap_or(default));
    // Axes that are known only at run time may be any.
    let in_input = |index| match &facts.input(operator, index).numbers {
        Some(axes) => axes.iter().any(|axis| axis.known().is_none_or(is_first)),
        None => true,
    };
    match operator.op_type.as_str() {
        "QAttention" | "NonZero" | "Unique" => true,
        kind if kind.starts_with("DynamicQuantize") => true,
        kind if kind.starts_with("Reduce") => {
            let has_no_axes = operator.input(1).is_empty()
                || facts.input(operator, 1).numbers.as_ref().is_some_and(Vec::is_empty);
            match operator.ints("axes") {
                Some(axes @ [_, ..]) => axes.iter().copied().any(is_first),
                _ if has_no_axes => operator.int("noop_with_empty_axes").unwrap_or(0) == 0,
                _ => in_input(1),
            }
        }
        "ArgMax" | "ArgMin" => axis_or(0),
        "CumSum" | "CumProd" => in_input(1),
        "Hardmax" | "LayerNormalization" | "LogSoftmax" | "LpNormalization"
        | "RMSNormalization" | "Softmax" | "TopK" => axis_or(-1),
        "MeanVarianceNormalization" => {
            operator.ints("axes").is_none_or(|axes| axes.iter().copied().any(is_first))
        }
        // In training it normalises by the batch's own mean, and only then has more outputs.
        "BatchNormalization" => {
            operator.int("training_mode").unwrap_or(0) != 0 || operator.results().count() > 1
        }
        _ => false,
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
