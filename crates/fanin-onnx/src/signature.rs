//! The inputs and outputs that a model declares.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use fanin::{Dim, Signature, Spec};

use crate::proto;

/// Names that exporters give to an extent that has none.
const PLACEHOLDERS: [&str; 4] = ["", "?", "None", "-1"];

pub(crate) fn declared(graph: &proto::Graph) -> anyhow::Result<Signature> {
    // Older exporters list every weight as an input too.
    let weights: HashSet<_> = graph.weights.iter().map(|weight| &weight.name).collect();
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
    let known = proto::ELEMENT_TYPES.iter().find(|(number, _)| *number == tensor.element_type);
    let (_, dtype) = known.with_context(|| {
        format!("has ONNX element type {}, which fanin does not support", tensor.element_type)
    })?;
    Ok(match &tensor.shape {
        Some(shape) => Spec::of(*dtype).shape(shape.dims.iter().map(dim)),
        None => Spec::of(*dtype),
    })
}

fn dim(dim: &proto::Dimension) -> Dim {
    match (dim.extent.map(usize::try_from), dim.name.as_deref()) {
        (Some(Ok(extent)), _) => Dim::Fixed(extent),
        (_, Some(name)) if !PLACEHOLDERS.contains(&name) => name.into(),
        _ => Dim::Free,
    }
}

/// Whether several extents have a name that does not mean that they are equal.
pub(crate) fn repeats_placeholders(graph: &proto::Graph) -> bool {
    let values = graph.inputs.iter().chain(&graph.outputs).chain(&graph.intermediates);
    let shapes = values.filter_map(|value| value.ty.as_ref()?.tensor.as_ref()?.shape.as_ref());
    let names = shapes.flat_map(|shape| &shape.dims).filter_map(|dim| dim.name.as_deref());
    names.filter(|name| PLACEHOLDERS.contains(name)).count() > 1
}
