//! Weights that a model keeps in other files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};

use crate::proto;

/// The files that `graph` and its subgraphs name, relative to the model's folder.
pub(crate) fn locations(graph: &proto::Graph) -> BTreeSet<&str> {
    let mut locations = BTreeSet::new();
    let mut graphs = vec![graph];
    while let Some(graph) = graphs.pop() {
        let attributes = graph.operators.iter().flat_map(|operator| &operator.attributes);
        graphs.extend(attributes.clone().filter_map(|attribute| attribute.graph.as_ref()));
        let weights = graph
            .weights
            .iter()
            .chain(attributes.filter_map(|attribute| attribute.tensor.as_ref()));
        let entries = weights.flat_map(|weight| &weight.external_data);
        locations.extend(
            entries.filter(|entry| entry.key == "location").map(|entry| entry.value.as_str()),
        );
    }
    locations
}

/// Finds `location` beside `model`.
///
/// With links followed, it must lie under the folder that the model seems to be in or the one that it
/// really is in. That is ONNX Runtime's rule: it admits the Hugging Face cache, where both files are
/// links, and keeps a model from reading any other file.
pub(crate) fn resolve(model: &Path, location: &str) -> anyhow::Result<PathBuf> {
    let folder_of = |file: PathBuf| file.parent().unwrap_or(&file).canonicalize();
    let folders = [folder_of(std::path::absolute(model)?)?, folder_of(model.canonicalize()?)?];
    let path = folders[0].join(location).canonicalize();
    let path = path.map_err(|cause| anyhow!("cannot find its weights in {location:?}: {cause}"))?;
    ensure!(
        folders.iter().any(|folder| path.starts_with(folder)) && path.is_file(),
        "its weights in {location:?} are not a file in the model's folder"
    );
    Ok(path)
}
