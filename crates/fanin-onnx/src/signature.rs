//! The inputs and outputs that a model declares.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use fanin::{Dim, Signature, Spec};
use prost::Message;
use prost::bytes::Bytes;

use crate::proto;

pub(crate) fn parse(file: Bytes) -> anyhow::Result<Signature> {
    let model = match proto::Model::decode(file) {
        Ok(model) => model,
        Err(cause) => bail!("not an ONNX model, or a truncated one ({cause})"),
    };
    let graph = model.graph.context("not an ONNX model: it has no graph")?;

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

/// Exporters write an unknown extent as nothing, as -1, or as a name that stands for no name.
fn dim(dim: &proto::Dimension) -> Dim {
    match (dim.extent.map(usize::try_from), dim.name.as_deref()) {
        (Some(Ok(extent)), _) => Dim::Fixed(extent),
        (_, None | Some("" | "?" | "None" | "-1")) => Dim::Free,
        (_, Some(name)) => name.into(),
    }
}
