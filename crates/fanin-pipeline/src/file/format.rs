//! The file's tables, as they are read and written.

use fanin::{DType, Dim, Spec};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::devices::Device;
use super::source::Source;

/// The version that is written. Every earlier one is read too.
pub(super) const VERSION: i64 = 1;
/// In a shape, an extent that may be anything.
const FREE: &str = "?";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) format: i64,
    pub(super) name: Option<String>,
    pub(super) static_assignment: Option<bool>,
    #[serde(default)]
    pub(super) devices: IndexMap<String, Spanned<Device>>,
    #[serde(default)]
    pub(super) inputs: IndexMap<String, Spanned<Input>>,
    #[serde(default)]
    pub(super) nodes: IndexMap<String, Spanned<Node>>,
    pub(super) outputs: IndexMap<String, Spanned<String>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    #[serde(rename = "type")]
    dtype: Option<String>,
    shape: Option<Vec<Extent>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "an extent is a whole number, a name, or \"?\" for any")]
enum Extent {
    Fixed(usize),
    Named(String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) model: Spanned<String>,
    pub(super) device: Spanned<Names>,
    pub(super) copies: Option<usize>,
    /// From the model's name for an input to the value that it reads.
    #[serde(default)]
    pub(super) inputs: IndexMap<String, Spanned<String>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a name or a list of names")]
pub(super) enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    pub(super) fn as_slice(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }
}

impl Input {
    pub(super) fn new(spec: &Spec) -> Self {
        let extent = |dim: &Dim| match dim {
            Dim::Fixed(extent) => Extent::Fixed(*extent),
            Dim::Named(name) => Extent::Named(name.to_string()),
            _ => Extent::Named(FREE.into()),
        };
        let shape = spec.dims().map(|dims| dims.iter().map(extent).collect());
        Self { dtype: spec.dtype().map(|dtype| dtype.to_string()), shape }
    }

    pub(super) fn spec(&self) -> Result<Spec, fanin::TensorError> {
        let dim = |extent: &Extent| match extent {
            Extent::Fixed(extent) => Dim::Fixed(*extent),
            Extent::Named(name) if name == FREE => Dim::Free,
            Extent::Named(name) => name.as_str().into(),
        };
        let spec = self
            .dtype
            .as_deref()
            .map(str::parse::<DType>)
            .transpose()?
            .map_or_else(Spec::any, Spec::of);
        Ok(self.shape.iter().fold(spec, |spec, shape| spec.shape(shape.iter().map(dim))))
    }
}

pub(super) fn parse(source: &Source) -> anyhow::Result<File> {
    /// Read first, so that a newer file is called newer and not malformed.
    #[derive(Deserialize)]
    struct Header {
        format: Option<Spanned<i64>>,
    }
    match read::<Header>(source)?.format {
        Some(format) if (1..=VERSION).contains(format.get_ref()) => read(source),
        Some(format) => Err(source.error(
            &format,
            format_args!("format {format} is unknown: this fanin reads up to format {VERSION}"),
        )),
        None => Err(source.whole_error(format_args!(
            "not a pipeline file: it does not begin with `format = {VERSION}`"
        ))),
    }
}

fn read<T: DeserializeOwned>(source: &Source) -> anyhow::Result<T> {
    toml::from_str(&source.text)
        .map_err(|error| source.error_at(error.span().unwrap_or_default().start, error.message()))
}
