//! A repository's files, in a folder or on the Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::cache_path::is_plain;
use crate::{HUB_PREFIX, json};

pub(super) struct Files {
    place: Place,
    /// `OWNER/REPO`, or the folder's name.
    pub(super) name: String,
    /// All that have been found.
    pub(super) found: Vec<PathBuf>,
}

enum Place {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Box<crate::hub::Repository>),
}

impl Files {
    pub(super) async fn open(source: &Path) -> anyhow::Result<Self> {
        let (place, name) = match source.to_str().and_then(|it| it.strip_prefix(HUB_PREFIX)) {
            #[cfg(feature = "hub")]
            Some(name) => {
                let mut repository = crate::hub::Hub::from_env()?.repository(name)?;
                // This settles the commit, so that any other file can be told to be absent.
                repository.fetch(crate::names::MODEL_CONFIG).await?;
                (Place::Hub(repository.into()), name.split('@').next().unwrap_or(name).to_owned())
            }
            #[cfg(not(feature = "hub"))]
            Some(_) => bail!("it needs the feature `hub`, which this program was built without"),
            None => {
                let folder = source.to_owned();
                let name = blocking(move || folder_name(&folder)).await?;
                (Place::Folder(source.into()), name)
            }
        };
        Ok(Self { place, name, found: Vec::new() })
    }

    pub(super) fn commit(&self) -> Option<String> {
        match &self.place {
            Place::Folder(_) => None,
            #[cfg(feature = "hub")]
            Place::Hub(repository) => repository.commit().map(String::from),
        }
    }

    /// The local path of `file`, if there is one. Its name may come from another of the repository's files.
    pub(super) async fn find(&mut self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        ensure!(is_plain(file), "{file:?} is not a file inside the repository");
        let path = match &mut self.place {
            Place::Folder(folder) => {
                let path = folder.join(file);
                blocking(move || Ok(path.try_exists()?.then_some(path))).await?
            }
            #[cfg(feature = "hub")]
            Place::Hub(repository) => repository.find(file).await?,
        };
        self.found.extend(path.clone());
        Ok(path)
    }

    /// The first of `files` that there is in `folder`, which is empty or ends with a slash.
    pub(super) async fn find_any(
        &mut self,
        folder: &str,
        files: &[&str],
    ) -> anyhow::Result<Option<PathBuf>> {
        for file in files {
            if let Some(path) = self.find(&format!("{folder}{file}")).await? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    pub(super) async fn require(&mut self, file: &str) -> anyhow::Result<PathBuf> {
        self.find(file).await?.with_context(|| format!("it has no {file}"))
    }

    /// Null if there is no such file.
    pub(super) async fn json(&mut self, file: &str) -> anyhow::Result<Value> {
        let Some(path) = self.find(file).await? else { return Ok(Value::Null) };
        blocking(move || json::read(&path)).await
    }

    pub(super) async fn require_json(&mut self, file: &str) -> anyhow::Result<Value> {
        let value = self.json(file).await?;
        ensure!(!value.is_null(), "it has no {file}");
        ensure!(value.is_object(), "its {file} is not a JSON object");
        Ok(value)
    }

    /// The safetensors files in `folder`: one, the shards that an index names, or none.
    pub(super) async fn weights(&mut self, folder: &str) -> anyhow::Result<Vec<PathBuf>> {
        if let Some(only) = self.find(&format!("{folder}model.safetensors")).await? {
            return Ok(vec![only]);
        }
        let index = self.json(&format!("{folder}model.safetensors.index.json")).await?;
        let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let mut names: Vec<_> = names.filter_map(Value::as_str).collect();
        names.sort_unstable();
        names.dedup();
        let mut shards = Vec::new();
        for name in names {
            shards.push(self.require(&format!("{folder}{name}")).await?);
        }
        Ok(shards)
    }
}

fn folder_name(folder: &Path) -> anyhow::Result<String> {
    if !folder.is_dir() {
        bail!("there is no such folder, and a model on the Hub is named as {HUB_PREFIX}OWNER/REPO");
    }
    let named = if folder.file_name().is_some() { folder.into() } else { folder.canonicalize()? };
    Ok(named.file_name().unwrap_or("model".as_ref()).to_string_lossy().into())
}

/// Keeps `work` on files off the runtime's workers.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
