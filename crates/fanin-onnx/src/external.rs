//! Which files a model's external weights are in.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, ensure};
use prost::Message;
use prost::bytes::Bytes;

use crate::proto;

/// The files that hold the external weights of the model at `path`, sorted and without repeats. This blocks.
///
/// Each is given as the model names it, relative to the model's folder. It need not exist, and is not checked:
/// a model can name a file outside its folder, which [`Model::read`](crate::Model::read) refuses.
///
/// # Errors
/// If the file cannot be read or is not an ONNX model. The error names the file.
pub fn external_files(path: impl AsRef<Path>) -> anyhow::Result<Vec<String>> {
    let path = path.as_ref();
    let mut model =
        decode(path).with_context(|| format!("cannot read {} as ONNX", path.display()))?;
    let locations: BTreeSet<_> = (model.weights_mut().into_iter())
        .filter(|weight| weight.data_location == 1)
        .filter_map(|weight| weight.external_data.iter().find(|entry| entry.key == "location"))
        .map(|entry| entry.value.clone())
        .collect();
    Ok(locations.into_iter().collect())
}

fn decode(path: &Path) -> anyhow::Result<proto::Model> {
    ensure!(path.metadata()?.len() <= 2 << 30, "it is over the 2 GiB that an ONNX file can be");
    Ok(proto::Model::decode(Bytes::from(std::fs::read(path)?))?)
}
