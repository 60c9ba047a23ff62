//! Large weights stay on disk until a device loads them, so a model and its parts take little memory.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};

use crate::proto::{self, Entry, Stored, Weight, WeightFile};

/// Smaller weights are kept in memory, where shape inference can read them.
const SMALLEST_LEFT: u64 = 1024;

impl Weight {
    /// Brings its bytes into the message, if they were left on disk.
    pub(crate) fn inline(&mut self) -> anyhow::Result<()> {
        if let Some(stored) = self.stored.take() {
            self.raw_data = Some(stored.read()?.into());
        }
        Ok(())
    }

    /// What it takes if it is large and could not stay on disk, because it is a list of numbers or came from a pipe.
    pub(crate) fn bytes_in_memory(&self) -> u64 {
        let raw = self.raw_data.as_ref().map_or(0, |raw| raw.len());
        let bytes = (raw + self.unknown.len() + self.int64_data.len() * size_of::<i64>()) as u64;
        if bytes < SMALLEST_LEFT { 0 } else { bytes }
    }

    /// Makes it say that its bytes are in the file `location`.
    pub(crate) fn point_to(&mut self, location: &str, offset: u64, len: u64) {
        let entry = |key: &str, value| Entry { key: key.into(), value, unknown: vec![] };
        self.data_location = 1;
        self.external_data = vec![
            entry("location", location.into()),
            entry("offset", offset.to_string()),
            entry("length", len.to_string()),
        ];
    }
}

/// Replaces the large weights of `model` with references, and ends its use of `bytes`, which it was
/// decoded from. Without `own`, as for a pipe, the weights that were in those bytes stay in memory.
pub(crate) fn leave_on_disk(
    model: &mut proto::Model,
    path: &Path,
    own: Option<WeightFile>,
    bytes: &[u8],
) -> anyhow::Result<()> {
    let (own, mut files) = (own.map(Arc::new), HashMap::new());
    for weight in model.weights_mut() {
        if weight.data_location == 1 {
            let stored = find_external(weight, path, &mut files)?;
            let is_small = stored.len < SMALLEST_LEFT;
            (weight.stored, weight.raw_data) = (Some(stored), None);
            (weight.data_location, weight.external_data) = (0, Vec::new());
            if is_small {
                weight.inline()?;
            }
        } else if let Some(raw) = weight.raw_data.take() {
            let (name, has) = (&weight.name, raw.len() as u64);
            let needs = weight.declared_bytes().unwrap_or(0);
            ensure!(has >= needs, "weight {name:?} has {has} bytes, and its shape needs {needs}");
            let (offset, len) =
                (raw.as_ptr().addr().wrapping_sub(bytes.as_ptr().addr()), raw.len());
            match own.clone().filter(|_| len as u64 >= SMALLEST_LEFT && offset < bytes.len()) {
                Some(file) => {
                    let (offset, len) = (offset as u64, len as u64);
                    weight.stored = Some(Stored { file, offset, len, is_external: false });
                }
                None => weight.raw_data = Some(raw.to_vec().into()),
            }
        }
    }
    Ok(())
}

fn find_external(
    weight: &Weight,
    model: &Path,
    files: &mut HashMap<String, Arc<WeightFile>>,
) -> anyhow::Result<Stored> {
    let name = &weight.name;
    let entry =
        |key| weight.external_data.iter().find(|entry| entry.key == key).map(|own| &own.value);
    let number = |key| {
        let parse = |text: &String| {
            text.parse::<u64>()
                .ok()
                .with_context(|| format!("weight {name:?} has the {key} {text:?}"))
        };
        entry(key).map(parse).transpose()
    };
    let location = entry("location").with_context(|| format!("weight {name:?} names no file"))?;
    if !files.contains_key(location) {
        let path = resolve(model, location)?;
        let mut file = WeightFile::new(path.clone(), &path.metadata()?);
        file.link = Some(model.with_file_name("").join(location));
        files.insert(location.clone(), file.into());
    }
    let (file, offset) = (files[location].clone(), number("offset")?.unwrap_or(0));
    let len =
        number("length")?.or(weight.declared_bytes()).unwrap_or(file.len.saturating_sub(offset));
    ensure!(
        offset.checked_add(len).is_some_and(|end| end <= file.len),
        "weight {name:?} needs {len} bytes at offset {offset} of {location:?}, which has {}",
        file.len
    );
    Ok(Stored { file, offset, len, is_external: true })
}

/// Finds `location` beside `model`.
///
/// With links followed, it must lie under the folder that the model seems to be in or the one that it
/// really is in. That is ONNX Runtime's rule, which keeps a model from reading any other file. A link in
/// the model's folder may also lead elsewhere in the Hugging Face cache that the model is in, since that
/// cache spreads the files of one repository over several folders.
fn resolve(model: &Path, location: &str) -> anyhow::Result<PathBuf> {
    let folder_of =
        |file: PathBuf| -> io::Result<_> { file.parent().unwrap_or(&file).canonicalize() };
    let folders = [folder_of(std::path::absolute(model)?)?, folder_of(model.canonicalize()?)?];
    let cannot_find = |cause| anyhow!("cannot find its weights in {location:?}: {cause}");
    let link = folders[0].join(location);
    let path = link.canonicalize().map_err(cannot_find)?;

    let is_in_folder = folders.iter().any(|folder| path.starts_with(folder));
    let is_linked_from_folder = folder_of(link)?.starts_with(&folders[0]);
    let cache = path.parent().and_then(hub_cache_around);
    let shares_cache = cache.is_some() && cache == hub_cache_around(&folders[1]);
    ensure!(
        path.is_file() && (is_in_folder || is_linked_from_folder && shares_cache),
        "its weights in {location:?} are not a file in the model's folder"
    );
    Ok(path)
}

/// The root of the Hugging Face cache, if `folder` is in a repository's folder there, or is one of the
/// folders `blobs/XX` that all repositories share.
fn hub_cache_around(folder: &Path) -> Option<&Path> {
    fn name(folder: &Path) -> &str {
        folder.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }
    let parent = folder.parent()?;
    let is_hash_prefix =
        |name: &str| name.len() == 2 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    if name(parent) == "blobs" && is_hash_prefix(name(folder)) {
        return parent.parent();
    }
    folder.ancestors().find(|folder| name(folder).starts_with("models--"))?.parent()
}
