//! Inputs in place of those that are not given.

use anyhow::{Context, ensure};
use fanin::{DType, Dim, Graph, Port, Tensor};

use super::Named;

const MOST_ELEMENTS: usize = 1 << 28;

/// `given`, and made-up inputs for the rest, which agree with them and with `extents` on named dimensions.
pub fn complete(graph: &Graph, given: Named, extents: &[(String, usize)]) -> anyhow::Result<Named> {
    let (mut inputs, mut extents) = (given, extents.to_vec());
    let dims =
        |port: &'_ Port| port.ty().spec().and_then(|spec| spec.dims()).unwrap_or_default().to_vec();
    for (name, _) in &extents {
        let is_known = graph.inputs().flat_map(dims).any(|dim| dim == name.as_str().into());
        ensure!(is_known, "no input has a dimension {name:?}; `fanin inspect` lists them");
    }
    let is_named = |dim: &Dim| matches!(dim, Dim::Named(_));
    let mut missing = Vec::new();
    for port in graph.inputs().filter(|port| !port.is_optional()) {
        let Some((_, given)) = inputs.iter().find(|(name, _)| name == port.name()) else {
            missing.push(port);
            continue;
        };
        let named = dims(port).into_iter().zip(given.shape()).filter(|(dim, _)| is_named(dim));
        extents.extend(named.map(|(dim, &extent)| (dim.to_string(), extent)));
    }
    // The first entry for a name counts, and one that leads any input is a batch.
    let leading = missing.iter().filter_map(|port| dims(port).into_iter().next()).filter(is_named);
    extents.extend(leading.map(|dim| (dim.to_string(), 1)));
    for port in missing {
        inputs.push(made_up(port, &extents)?);
    }
    Ok(inputs)
}

/// Floats spread over -1 to 1, zeros and ones in turn for integers, which suit masks and indices, and a
/// sentence for strings. An open extent that `extents` does not name is 1 on the first axis, and else 32.
fn made_up(port: &Port, extents: &[(String, usize)]) -> anyhow::Result<(String, Tensor)> {
    let (name, spec) = (port.name(), port.ty().spec());
    let (dtype, dims) =
        (spec.and_then(|spec| spec.dtype().zip(spec.dims()))).with_context(|| {
            format!("input {name:?} has no declared type or rank, so give it with --input")
        })?;
    let extent = |(axis, dim): (usize, &Dim)| match dim {
        Dim::Fixed(extent) => *extent,
        Dim::Named(name) if let Some((_, given)) = extents.iter().find(|it| it.0 == **name) => {
            *given
        }
        _ if axis == 0 => 1,
        _ => 32,
    };
    let shape: Vec<_> = dims.iter().enumerate().map(extent).collect();
    let len = shape.iter().fold(1_usize, |len, &extent| len.saturating_mul(extent));
    ensure!(
        len <= MOST_ELEMENTS,
        "input {name:?} of shape {shape:?} is too large to make up: the most is {MOST_ELEMENTS} elements"
    );
    let elements: Tensor = match dtype {
        DType::Bytes => vec!["The quick brown fox jumps over the lazy dog."; len].into(),
        _ if dtype.is_float() => {
            (0..len).map(|index| (index as f32 * 12.9898).sin()).collect::<Vec<_>>().into()
        }
        _ => (0..len).map(|index| index.is_multiple_of(2)).collect::<Vec<_>>().into(),
    };
    let tensor = elements.cast(dtype)?.reshape(shape)?;
    crate::output::note(format_args!("input {name:?} is a made-up {tensor}"));
    Ok((name.into(), tensor))
}
