//! Which operators the embedded device runs correctly.

use std::collections::HashSet;

use fanin::Spec;
use prost::Message;
use rten::ModelOptions;

use super::{Embedded, convert, repair};
use crate::analysis::Facts;
use crate::proto::element::{F16, F32, F64, I8, I32, I64, U8};
use crate::proto::{self, Operator, ValueInfo};
use crate::{Model, Support};

impl Support for Embedded {
    fn refusals(&self, model: &Model) -> Vec<Option<String>> {
        refusals(model.proto()).collect()
    }
}

pub(super) fn advise(refusal: &str) -> String {
    format!("{refusal}; ONNX Runtime may run it (`--device ort`)")
}

/// Says why a model did not load, if one of its operators is the cause.
pub(super) fn first_refusal(model: &Model) -> Option<String> {
    refusals(&model.flattened().ok()?).flatten().next()
}

fn refusals(model: &proto::Model) -> impl Iterator<Item = Option<String>> {
    let facts = Facts::of(model);
    model.main().operators.iter().map(move |operator| check(model, operator, &facts).err())
}

fn check(model: &proto::Model, operator: &Operator, facts: &Facts<'_>) -> Result<(), String> {
    let reads: HashSet<_> = operator.reads().into_iter().collect();
    for name in reads.iter().copied().chain(operator.results()) {
        if facts.get(name).element.is_some() && !facts.dtype(name).is_some_and(convert::supports) {
            return Err(format!(
                "the embedded device cannot compute the type of {name:?} in {operator}"
            ));
        }
    }
    if let Some(form) = failing_form(operator, facts) {
        return Err(format!("the embedded device cannot run {operator} {form}"));
    }
    // rten has no list of what it supports, so it is asked to load the operator alone.
    let declare = |name| ValueInfo::new(name, &Spec::any());
    let mut graph = proto::Graph {
        inputs: reads.into_iter().map(declare).collect(),
        outputs: operator.results().map(declare).collect(),
        ..Default::default()
    };
    repair::alone(operator, facts, &mut graph)?;
    let opsets = model.opsets.clone();
    let mut alone = proto::Model {
        ir_version: model.ir_version,
        graph: Some(graph),
        opsets,
        ..Default::default()
    };
    for weight in alone.weights_mut().into_iter().filter(|weight| weight.stored.is_some()) {
        weight.dims = vec![0];
    }
    let loaded =
        ModelOptions::with_all_ops().enable_optimization(false).load(alone.encode_to_vec());
    loaded.map(drop).map_err(|cause| format!("the embedded device cannot run {operator}: {cause}"))
}

/// Forms that rten loads, and then fails on with an error. They are not refused at load, as a model may
/// never reach them.
fn failing_form(operator: &Operator, facts: &Facts<'_>) -> Option<&'static str> {
    let has_type = |index, types: &[i32]| {
        facts.input(operator, index).element.is_some_and(|own| types.contains(&own))
    };
    let is_float = |index| has_type(index, &[F16, F32, F64]);
    let has_outputs_from =
        |first| operator.outputs.iter().skip(first).any(|name: &String| !name.is_empty());
    let has_three_axes = || repair::window_axes(operator, facts).is_some_and(|axes| axes > 2);
    let rank = facts.input(operator, 0).shape.as_ref().map(Vec::len);
    // A small constant is copied into each part, where it may saturate as a bound.
    let is_wide = |name: &str| {
        let fact = facts.get(name);
        fact.wide.is_any() && (!fact.is_constant || fact.numbers.is_none())
    };
    Some(match operator.standard() {
        _ if operator.reads().into_iter().chain(operator.results()).any(is_wide) => {
            "on integers beyond 32 bits"
        }
        "GRU" | "LSTM" if !operator.input(4).is_empty() => "with the sequences' lengths",
        "ReduceMean" if has_type(0, &[I32, I64]) => "on integers",
        "Add" | "Clip" | "Div" | "Equal" | "Greater" | "GreaterOrEqual" | "Less"
        | "LessOrEqual" | "Max" | "MaxPool" | "Min" | "Mod" | "Mul" | "Sub"
            if has_type(0, &[I8, U8]) =>
        {
            "on 8-bit integers"
        }
        "Where" if has_type(1, &[I8, U8]) => "on 8-bit integers",
        "AveragePool" | "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool"
            if has_three_axes() =>
        {
            "over three axes"
        }
        "GridSample" if rank.is_some_and(|rank| rank != 4) => "over three axes",
        "LayerNormalization" | "MaxPool" if has_outputs_from(1) => "with more than one output",
        "Attention" if has_outputs_from(3) => "with its fourth output",
        "GRU" if operator.int("linear_before_reset").unwrap_or(0) == 0 => {
            "without linear_before_reset"
        }
        "OneHot" if is_float(0) || is_float(1) => "with indices or a depth that are floats",
        "Pad" if !operator.input(3).is_empty() => "with axes",
        "Pow" if is_float(0) && !is_float(1) => "of floats to an integer power",
        _ => return None,
    })
}
