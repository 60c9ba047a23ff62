//! A partition as files.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fanin::Port;
use fanin_onnx::Partition;
use indexmap::IndexMap;
use serde::Serialize;
use tempfile::TempDir;

use super::types::Written;
use crate::Engine;

/// Starts the pipeline file. The names of the parts' files follow on the same line.
const OWNED: &str = "# Written by fanin's partitioner. If run again, it replaces this file and:";
/// A partition needs nothing of later formats, so every fanin can read it.
const FORMAT: i64 = 1;
const PIPELINE: &str = "pipeline.toml";

/// Writes each part into `folder` as `partN.onnx`, and a `pipeline.toml` that joins them, whose path it
/// returns. `devices` gives the engine of each device that the parts are placed on. This blocks.
///
/// # Errors
/// If a part is on none of `devices`, a file cannot be written, or it would replace the model, its weights or a
/// file that an earlier partition did not write.
pub fn write_partition(
    partition: &Partition,
    devices: &[(&str, Engine)],
    folder: impl AsRef<Path>,
) -> anyhow::Result<PathBuf> {
    let (folder, text) = (folder.as_ref(), toml::to_string(&describe(partition, devices)?)?);
    let cannot_write = || format!("cannot write to {}", folder.display());
    // Drafted apart, so that a failure leaves what was there.
    let (draft, names) = draft(partition, &text, folder).with_context(cannot_write)?;

    let old = fs::read_to_string(folder.join(PIPELINE)).unwrap_or_default();
    let listed = old.lines().next().and_then(|line| line.strip_prefix(OWNED));
    let owned = listed.into_iter().flat_map(|names| names.split_whitespace().chain([PIPELINE]));
    let owned: Vec<_> = owned.filter(|name| !name.contains(['/', '\\'])).collect();
    let stale = owned.iter().copied().filter(|&name| names.iter().all(|new| new != name));
    let stale: Vec<_> = stale.filter(|name| folder.join(name).exists()).collect();
    for name in names.iter().map(String::as_str).chain(stale.iter().copied()) {
        let path = folder.join(name);
        let is_free = !path.exists() || owned.contains(&name) && !partition.model().reads(&path);
        ensure!(is_free, "{} is in the way; choose another folder", path.display());
    }

    let replace = || {
        names.iter().try_for_each(|name| fs::rename(draft.path().join(name), folder.join(name)))?;
        stale.iter().try_for_each(|name| fs::remove_file(folder.join(name)))
    };
    replace().with_context(cannot_write)?;
    Ok(folder.join(PIPELINE))
}

/// Writes everything into a temporary folder inside `folder`, and returns the files' names.
fn draft(
    partition: &Partition,
    text: &str,
    folder: &Path,
) -> anyhow::Result<(TempDir, Vec<String>)> {
    fs::create_dir_all(folder)?;
    let draft = tempfile::tempdir_in(folder)?;
    for part in partition.parts() {
        part.model.write(draft.path().join(format!("{}.onnx", part.name)))?;
    }
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut names = fs::read_dir(&draft)?.map(|it| it.map(name)).collect::<Result<Vec<_>, _>>()?;
    names.sort();
    fs::write(draft.path().join(PIPELINE), format!("{OWNED} {}\n{text}", names.join(" ")))?;
    names.push(PIPELINE.into());
    Ok((draft, names))
}

#[derive(Serialize)]
struct File<'a> {
    format: i64,
    name: Option<String>,
    devices: IndexMap<&'a str, Device>,
    inputs: IndexMap<&'a str, Written>,
    nodes: IndexMap<&'a str, Node<'a>>,
    outputs: IndexMap<&'a str, String>,
}

#[derive(Serialize)]
struct Device {
    kind: String,
}

#[derive(Serialize)]
struct Node<'a> {
    model: String,
    device: toml::Value,
    inputs: IndexMap<&'a str, String>,
}

fn describe<'a>(partition: &'a Partition, engines: &[(&str, Engine)]) -> anyhow::Result<File<'a>> {
    let (whole, mut devices, mut nodes) = (partition.model(), IndexMap::new(), IndexMap::new());
    let inputs = whole.signature().inputs();
    let mut values: HashMap<_, _> =
        inputs.iter().map(|port| (port.name(), port.name().to_owned())).collect();
    let wire = |ports: &'a [Port], values: &HashMap<&str, String>| {
        ports.iter().map(|port| (port.name(), values[port.name()].clone())).collect()
    };
    for part in partition.parts() {
        for name in &part.devices {
            let found = engines.iter().find(|(known, _)| known == name);
            let (_, engine) =
                found.with_context(|| format!("no engine is given for device {name:?}"))?;
            devices.insert(name.as_str(), Device { kind: engine.to_string() });
        }
        let device = match part.devices.as_slice() {
            [] => bail!("the parts are on no device; place them with `Partition::on`"),
            [only] => only.as_str().into(),
            several => several.to_vec().into(),
        };
        let (model, signature) = (format!("{}.onnx", part.name), part.model.signature());
        nodes.insert(
            part.name.as_str(),
            Node { model, device, inputs: wire(signature.inputs(), &values) },
        );
        for port in signature.outputs() {
            values.entry(port.name()).or_insert_with(|| format!("{}.{}", part.name, port.name()));
        }
    }
    Ok(File {
        format: FORMAT,
        name: whole.path().file_stem().map(|stem| stem.to_string_lossy().into()),
        devices,
        inputs: inputs
            .iter()
            .filter_map(|port| Some((port.name(), port.checked_ty().spec()?.into())))
            .collect(),
        nodes,
        outputs: wire(whole.signature().outputs(), &values),
    })
}
