//! The inputs and outputs that a model declares.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use fanin::{Call, Dim, Port, Signature, Spec};

use crate::analysis::Flow;
use crate::proto::{self, element};

/// Names that exporters give to an extent that has none.
const PLACEHOLDERS: [&str; 4] = ["", "?", "None", "-1"];

/// With its shapes as hints, as a file's are.
pub(crate) fn declared(graph: &proto::Graph) -> anyhow::Result<Signature> {
    exact(graph).map(Signature::hinted)
}

pub(crate) fn exact(graph: &proto::Graph) -> anyhow::Result<Signature> {
    // Older exporters list every weight as an input too.
    let weights: HashSet<_> = graph.all_weights().map(|weight| &weight.name).collect();
    let inputs = graph.inputs.iter().filter(|input| !weights.contains(&input.name));

    let mut signature = Signature::new();
    for (name, spec) in ports("input", inputs)? {
        signature = signature.input(name, spec);
    }
    for (name, spec) in ports("output", graph.outputs.iter())? {
        signature = signature.output(name, spec);
    }
    Ok(signature)
}

pub(crate) fn dims(port: &Port) -> Option<&[Dim]> {
    port.ty().spec()?.dims()
}

/// Takes out the outputs that are maps, sequences or the like, with the operators that only they need,
/// and returns their names.
pub(crate) fn omit_non_tensors(graph: &mut proto::Graph) -> anyhow::Result<Vec<String>> {
    let is_other = |output: &mut proto::ValueInfo| output.ty.is_some() && output.tensor().is_none();
    let omitted: Vec<_> = graph.outputs.extract_if(.., is_other).map(|it| it.name).collect();
    let Some(first) = omitted.first() else { return Ok(omitted) };
    ensure!(
        !graph.outputs.is_empty(),
        "output {first:?} is not a tensor, and no other is: export the model with tensors as outputs, \
         such as a classifier without its ZipMap"
    );
    let needed = Flow::new(graph)?.order;
    graph.operators =
        needed.into_iter().map(|index| std::mem::take(&mut graph.operators[index])).collect();
    Ok(omitted)
}

/// Says which input of `call` disagrees with an earlier one on a named dimension, if any does. A model
/// may well take that, but if it fails then this is the likely cause. An empty input, such as a cache
/// before the first step, often disagrees and is rarely the cause.
pub(crate) fn disagreement(signature: &Signature, call: &Call) -> Option<String> {
    let mut seen: Vec<(&Dim, usize, &Port)> = Vec::new();
    for (index, port) in signature.inputs().iter().enumerate() {
        let Some(tensor) = call.input(index).ok().filter(|it| !it.is_empty()) else { continue };
        let extents = dims(port).unwrap_or_default().iter().zip(tensor.shape());
        for (dim, &extent) in extents.filter(|(dim, _)| matches!(dim, Dim::Named(_))) {
            match seen.iter().find(|(known, ..)| *known == dim) {
                None => seen.push((dim, extent, port)),
                Some(&(_, known, _)) if known == extent => {}
                Some((_, known, first)) => {
                    let (name, ty, first) = (port.name(), port.ty(), first.name());
                    return Some(format!(
                        "input {name:?}: expected {ty} with {dim} = {known} as in {first:?}, got {tensor}"
                    ));
                }
            }
        }
    }
    None
}

fn ports<'a>(
    side: &str,
    values: impl Iterator<Item = &'a proto::ValueInfo>,
) -> anyhow::Result<Vec<(&'a str, Spec)>> {
    let mut seen = HashSet::new();
    let port = |value: &'a proto::ValueInfo| {
        let name = value.name.as_str();
        ensure!(!name.is_empty(), "an {side} has no name");
        ensure!(seen.insert(name), "two {side}s are named {name:?}");
        match spec(value.ty.as_ref()) {
            Ok(spec) => Ok((name, spec)),
            Err(problem) => bail!("{side} {name:?} {problem}"),
        }
    };
    values.map(port).collect()
}

fn spec(ty: Option<&proto::Type>) -> anyhow::Result<Spec> {
    let tensor = ty.context("has no declared type")?.tensor.as_ref().context("is not a tensor")?;
    let dtype = element::dtype(tensor.element_type).with_context(|| {
        format!("has ONNX element type {}, which fanin does not support", tensor.element_type)
    })?;
    Ok(match &tensor.shape {
        Some(shape) => Spec::of(dtype).shape(shape.dims.iter().map(dim)),
        None => Spec::of(dtype),
    })
}

fn dim(dim: &proto::Dimension) -> Dim {
    match (dim.extent.map(usize::try_from), dim.name.as_deref()) {
        (Some(Ok(extent)), _) => Dim::Fixed(extent),
        (_, Some(name)) if !PLACEHOLDERS.contains(&name) => name.into(),
        _ => Dim::Free,
    }
}

/// Some exports list an output twice.
pub(crate) fn without_repeats(mut values: Vec<proto::ValueInfo>) -> Vec<proto::ValueInfo> {
    let mut seen = HashSet::new();
    values.retain(|value| seen.insert(value.name.clone()));
    values
}

/// Drops the names of extents that do not mean that those are equal, as optimisers would assume.
#[cfg(any(feature = "ort", feature = "tract"))]
pub(crate) fn forget_placeholders(graph: &mut proto::Graph) {
    let values = graph.inputs.iter_mut().chain(&mut graph.outputs).chain(&mut graph.intermediates);
    let shapes = values.filter_map(|value| value.shape_mut()?.as_mut());
    for dim in shapes.flat_map(|shape| &mut shape.dims) {
        dim.name.take_if(|name| PLACEHOLDERS.contains(&name.as_str()));
    }
    graph
        .operators
        .iter_mut()
        .flat_map(proto::Operator::subgraphs_mut)
        .for_each(forget_placeholders);
}

/// Makes `graph` declare the shapes of `given` in its order, and no others, which may be as wrong as those were.
pub(crate) fn correct(graph: &mut proto::Graph, given: &Signature) -> anyhow::Result<()> {
    let declared = declared(graph)?;
    let replace = |side, values: &mut [proto::ValueInfo], ports: &[Port], declared: &[Port]| {
        for port in ports {
            let (name, spec) = (port.name(), port.ty().spec());
            let own = declared
                .iter()
                .find(|own| own.name() == name)
                .and_then(|own| own.ty().spec()?.dtype());
            let own = own.with_context(|| format!("the model has no {side} {name:?}"))?;
            let Some(spec) = spec.filter(|spec| spec.dtype() == Some(own)) else {
                bail!("{side} {name:?} is of type {own}, not {}", port.ty());
            };
            let values = values.iter_mut().filter(|value| value.name == name);
            values.for_each(|value| *value = proto::ValueInfo::new(name, spec));
        }
        let place = |name: &str| ports.iter().position(|port| port.name() == name);
        values.sort_by_cached_key(|value| place(&value.name).unwrap_or(usize::MAX));
        Ok(())
    };
    replace("input", &mut graph.inputs, given.inputs(), declared.inputs())?;
    replace("output", &mut graph.outputs, given.outputs(), declared.outputs())?;
    graph.outputs.retain(|output| given.outputs().iter().any(|port| port.name() == output.name));
    graph.intermediates.clear();
    Ok(())
}
