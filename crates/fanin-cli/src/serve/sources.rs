//! Which models the targets of `fanin serve` stand for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use fanin_models::{HUB_PREFIX, is_repository};

/// The files by which a folder is one model by name.
const OF_MODELS_BY_NAME: [&str; 2] = ["config.json", "modules.json"];
/// Those by which one inside a folder of models is a model too, the first outranking the second.
const OF_OTHER_MODELS: [&str; 2] = ["pipeline.toml", "model.onnx"];

/// Where one model is read from.
#[derive(Clone, PartialEq)]
pub struct Source {
    pub name: String,
    pub target: PathBuf,
    /// The target, or the folder that it has to itself.
    pub root: PathBuf,
    pub is_by_name: bool,
}

/// A folder of models.
#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    /// What the names of its models start with.
    prefix: String,
}

/// Each argument is a target, or `NAME=TARGET`. This blocks.
pub fn parse(arguments: &[PathBuf]) -> anyhow::Result<(Vec<Source>, Vec<Folder>)> {
    let (mut sources, mut folders) = (Vec::new(), Vec::new());
    for (name, path) in arguments.iter().map(|argument| named(argument)) {
        if path.is_dir() && !has_model_by_name(path) {
            let prefix = name.map(|name| format!("{name}/")).unwrap_or_default();
            folders.push(Folder { path: path.into(), prefix });
        } else {
            let name = name.map_or_else(|| own_name(path), |name| Ok(name.into()))?;
            sources.push(Source {
                name,
                target: path.into(),
                root: path.into(),
                is_by_name: is_repository(path),
            });
        }
    }
    Ok((sources, folders))
}

/// A target with the name that it is given, if any. A file may have `=` in its own name.
fn named(argument: &Path) -> (Option<&str>, &Path) {
    match argument.to_str().and_then(|text| text.split_once('=')) {
        Some((name, target)) if !argument.exists() && !name.starts_with(HUB_PREFIX) => {
            (Some(name), target.as_ref())
        }
        _ => (None, argument),
    }
}

fn own_name(path: &Path) -> anyhow::Result<String> {
    let name = match path.to_str().and_then(|text| text.strip_prefix(HUB_PREFIX)) {
        _ if !is_repository(path) => path.file_stem().map(Into::into),
        Some(remote) => remote.split('@').next().map(Into::into),
        None if path.file_name().is_none() => path.canonicalize()?.file_name().map(Into::into),
        None => path.file_name().map(Into::into),
    };
    Ok(name.unwrap_or_else(PathBuf::new).to_string_lossy().into())
}

fn has_model_by_name(folder: &Path) -> bool {
    OF_MODELS_BY_NAME.iter().any(|file| folder.join(file).exists())
}

pub fn is_hidden(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

impl Folder {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its models now, by name. Of those that would have one name, a pipeline file outranks a folder, and that an ONNX
    /// file, since the one is likely to use the other. This blocks.
    pub fn list(&self) -> anyhow::Result<Vec<Source>> {
        let cannot_read = || format!("cannot read {}", self.path.display());
        let mut ranked = Vec::new();
        for entry in self.path.read_dir().with_context(cannot_read)? {
            let entry = entry.with_context(cannot_read)?;
            ranked.extend(self.source(entry.path()).filter(|_| !is_hidden(&entry.file_name())));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let by_name: BTreeMap<_, _> =
            ranked.into_iter().map(|(_, it)| (it.name.clone(), it)).collect();
        Ok(by_name.into_values().collect())
    }

    fn source(&self, root: PathBuf) -> Option<(u8, Source)> {
        let is_by_name = has_model_by_name(&root);
        let (rank, name, target) = match root.extension().map(|it| it.to_ascii_lowercase()) {
            _ if is_by_name => (1, root.file_name(), root.clone()),
            _ if root.is_dir() => (
                1,
                root.file_name(),
                OF_OTHER_MODELS.iter().map(|it| root.join(it)).find(|it| it.exists())?,
            ),
            Some(extension) if extension == "toml" => (2, root.file_stem(), root.clone()),
            Some(extension) if extension == "onnx" => (0, root.file_stem(), root.clone()),
            _ => return None,
        };
        let name = format!("{}{}", self.prefix, name?.to_string_lossy());
        Some((rank, Source { name, target, root, is_by_name }))
    }
}
