//! Tensor types, as a file writes them.

use fanin::{DType, Dim, Signature, Spec};
use serde::{Deserialize, Serialize};

use super::Settings;

/// In a shape, an extent that may be anything.
const FREE: &str = "?";

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "an extent is a whole number, a name, or \"?\" for any")]
enum Extent {
    Fixed(usize),
    Named(String),
}

/// The keys `type` and `shape`.
#[derive(Serialize)]
pub(super) struct Written {
    r#type: Option<String>,
    shape: Option<Vec<Extent>>,
}

impl From<&Spec> for Written {
    fn from(spec: &Spec) -> Self {
        let extent = |dim: &Dim| match dim {
            Dim::Fixed(extent) => Extent::Fixed(*extent),
            Dim::Named(name) => Extent::Named(name.to_string()),
            _ => Extent::Named(FREE.into()),
        };
        let shape = spec.dims().map(|dims| dims.iter().map(extent).collect());
        Self { r#type: spec.dtype().map(|dtype| dtype.to_string()), shape }
    }
}

pub(super) fn is_optional(table: &mut Settings<'_>) -> anyhow::Result<bool> {
    Ok(table.get("optional")?.unwrap_or(false))
}

/// Takes the last keys of `table`.
pub(super) fn spec(table: &mut Settings<'_>) -> anyhow::Result<Spec> {
    let dtype = table.get::<String>("type")?.map(|name| name.parse::<DType>()).transpose();
    let spec =
        dtype.map_err(|cause| table.error_at("type", cause))?.map_or_else(Spec::any, Spec::of);
    let dim = |extent| match extent {
        Extent::Fixed(extent) => Dim::Fixed(extent),
        Extent::Named(name) if name == FREE => Dim::Free,
        Extent::Named(name) => name.as_str().into(),
    };
    let shape = table.get::<Vec<Extent>>("shape")?;
    table.finish()?;
    Ok(shape.into_iter().fold(spec, |spec, shape| spec.shape(shape.into_iter().map(dim))))
}

pub(super) fn signature(mut table: Settings<'_>) -> anyhow::Result<Signature> {
    let mut signature = Signature::new();
    for (name, mut port) in table.tables("inputs", "input")? {
        let add =
            if is_optional(&mut port)? { Signature::optional_input } else { Signature::input };
        signature = add(signature, name, spec(&mut port)?);
    }
    for (name, mut port) in table.tables("outputs", "output")? {
        let add =
            if is_optional(&mut port)? { Signature::optional_output } else { Signature::output };
        signature = add(signature, name, spec(&mut port)?);
    }
    table.finish().map(|()| signature)
}
