//! Forms of operators that rten gets wrong without an error. Each is rewritten exactly, or refused.

mod emit;
mod fusions;
mod rewrites;
mod suppression;

use emit::Emitter;
use rewrites::{rewrite, rounded_values};

use crate::analysis::{Facts, FreshNames};
use crate::proto::element::{BOOL, F32, I8, I32, I64, U8};
use crate::proto::{self, Attribute, Graph, Operator};

/// The model's operators must be in order. The error says which is refused, and why.
pub(super) fn model(model: &mut proto::Model) -> Result<(), String> {
    let (facts, mut names) = (Facts::before(model), FreshNames::new(model.main()));
    graph(model.main_mut(), facts, &mut names)
}

/// Appends what stands for `operator` to `graph`, which has only its inputs and outputs.
pub(super) fn alone(
    operator: &Operator,
    facts: &Facts<'_>,
    graph: &mut Graph,
) -> Result<(), String> {
    let mut names = FreshNames::new(graph);
    graph.operators = replace(operator.clone(), false, facts, &mut names)?;
    Ok(())
}

fn graph(graph: &mut Graph, mut facts: Facts<'_>, names: &mut FreshNames) -> Result<(), String> {
    let rounded = rounded_values(graph);
    for operator in std::mem::take(&mut graph.operators) {
        facts.learn(&operator);
        let is_rounded = operator.results().any(|name| rounded.contains(name));
        graph.operators.extend(replace(operator, is_rounded, &facts, names)?);
    }
    match graph.outputs.iter().find(|output| is_wide(&output.name, &facts)) {
        Some(output) => Err(format!(
            "the embedded device computes i64 in 32 bits, too few for {:?}",
            output.name
        )),
        None => Ok(()),
    }
}

fn replace(
    mut operator: Operator,
    is_rounded: bool,
    facts: &Facts<'_>,
    names: &mut FreshNames,
) -> Result<Vec<Operator>, String> {
    if let Some(form) = wrong_form(&operator, facts) {
        return Err(format!("the embedded device computes {operator} wrongly {form}"));
    }
    for subgraph in operator.subgraphs_mut() {
        graph(subgraph, facts.inside(subgraph), names)?;
    }
    let mut emitter = Emitter::new(names);
    spell_out_defaults(&mut operator, facts);
    if operator.name.is_empty() {
        // For rten's errors, which show nothing else of it.
        operator.name = format!("{} giving {}", operator.op_type, operator.outputs.join(", "));
    }
    rewrites::guard_lengths(&mut operator, &mut emitter);
    if let Some(output) = operator.results().next()
        && (rewrite(&operator, is_rounded, facts, &mut emitter))
            .or_else(|| fusions::prevent(&operator, facts, &mut emitter))
            .is_some()
    {
        return Ok(emitter.finish_as(output));
    }
    emitter.operators.push(operator);
    Ok(emitter.operators)
}

/// rten fails on a window whose strides, dilations or pads are left to their defaults.
fn spell_out_defaults(operator: &mut Operator, facts: &Facts<'_>) {
    let defaults: &[_] = match operator.standard() {
        "Conv" | "ConvInteger" | "ConvTranspose" => {
            &[("strides", 1, 1), ("dilations", 1, 1), ("pads", 0, 2)]
        }
        "AveragePool" | "MaxPool" => &[("strides", 1, 1)],
        _ => return,
    };
    let Some(axes) = window_axes(operator, facts) else { return };
    let pads_itself = operator.text("auto_pad").is_some_and(|mode| mode != "NOTSET");
    for &(name, value, per_axis) in defaults {
        if operator.attribute(name).is_none() && !(name == "pads" && pads_itself) {
            operator.attributes.push(Attribute::ints(name, &vec![value; axes * per_axis]));
        }
    }
}

/// How many axes a convolution or a pooling slides along.
pub(super) fn window_axes(operator: &Operator, facts: &Facts<'_>) -> Option<usize> {
    let of_input = |index| facts.input(operator, index).shape.as_ref()?.len().checked_sub(2);
    operator.ints("kernel_shape").map(<[_]>::len).or_else(|| of_input(1)).or_else(|| of_input(0))
}

fn is_wide(name: &str, facts: &Facts<'_>) -> bool {
    facts.get(name).wide.is_any()
}

fn wrong_form(operator: &Operator, facts: &Facts<'_>) -> Option<&'static str> {
    let is_native = |element: Option<i32>| matches!(element, Some(F32 | I32 | I8 | U8));
    let to = operator.int("to").map(|to| to as i32);
    let has_wide_input = || operator.inputs.iter().any(|name| is_wide(name, facts));
    match operator.standard() {
        "Resize" if operator.text("mode") == Some("cubic") => Some("in cubic mode"),
        "BitCast" if !is_native(to) || !is_native(facts.input(operator, 0).element) => {
            Some("for types but f32, i32, i8 and u8")
        }
        // As a bound of a slice or a comparison, such a constant does no harm by saturating.
        "Add" | "Div" | "Mod" | "Mul" | "Neg" | "Pow" | "Range" | "Sub" if has_wide_input() => {
            Some("with a constant beyond 32 bits")
        }
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceSumSquare"
            if operator.int("noop_with_empty_axes").unwrap_or(0) != 0
                && facts.input(operator, 1).len == 0.0 =>
        {
            Some("over no axes")
        }
        "Cast" if !matches!(to, Some(I64 | BOOL)) && has_wide_input() => {
            Some("with a constant beyond 32 bits")
        }
        _ => None,
    }
}
