//! A partition as files.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fanin_onnx::Partition;
use indexmap::IndexMap;
use toml::Spanned;

use super::Engine;
use super::devices::Device;
use super::format::{File, Input, Names, Node, VERSION};

/// Marks a folder's files as ones that a later partition may replace.
const FIRST_LINE: &str =
    "# Written by fanin's partitioner, which replaces this file and the parts if run again.";

/// Writes each part into `folder` as `partN.onnx`, and a `pipeline.toml` that joins them, whose path it
/// returns. `devices` gives the engine of each device that the parts are placed on. This blocks.
///
/// # Errors
/// If a part is on none of `devices`, a file cannot be written, or it would replace the model or a
/// file that an earlier partition did not write.
pub fn write_partition(
    partition: &Partition,
    devices: &[(&str, Engine)],
    folder: impl AsRef<Path>,
) -> anyhow::Result<PathBuf> {
    let (folder, parts) = (folder.as_ref(), partition.parts());
    let text = format!("{FIRST_LINE}\n{}", toml::to_string(&describe(partition, devices)?)?);
    let pipeline = folder.join("pipeline.toml");
    let files_of =
        |number| ["onnx", "onnx.data"].map(|end| folder.join(format!("part{number}.{end}")));

    let is_ours = fs::read_to_string(&pipeline).is_ok_and(|old| old.starts_with(FIRST_LINE));
    let stale = (parts.len()..).map(files_of).take_while(|[model, _]| is_ours && model.exists());
    let stale: Vec<_> = stale.flatten().filter(|path| path.exists()).collect();
    let model = partition.model().path().canonicalize().ok();
    for path in (0..parts.len()).flat_map(files_of).chain([pipeline.clone()]).chain(stale.clone()) {
        if let Ok(existing) = path.canonicalize() {
            let is_free = is_ours && Some(existing) != model;
            ensure!(is_free, "{} is in the way; choose another folder", path.display());
        }
    }

    // Drafted apart, so that a failure leaves what was there.
    let write = || {
        fs::create_dir_all(folder)?;
        let draft = tempfile::tempdir_in(folder)?;
        for part in parts {
            part.model.write(draft.path().join(format!("{}.onnx", part.name)))?;
        }
        fs::write(draft.path().join("pipeline.toml"), text)?;
        for entry in fs::read_dir(&draft)?.collect::<Result<Vec<_>, _>>()? {
            fs::rename(entry.path(), folder.join(entry.file_name()))?;
        }
        anyhow::Ok(stale.iter().try_for_each(fs::remove_file)?)
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(pipeline)
}

fn describe(partition: &Partition, devices: &[(&str, Engine)]) -> anyhow::Result<File> {
    fn unplaced<T>(value: T) -> Spanned<T> {
        Spanned::new(0..0, value)
    }
    let (whole, mut nodes) = (partition.model(), IndexMap::new());
    let inputs = whole.signature().inputs();
    let mut values: HashMap<_, _> =
        inputs.iter().map(|port| (port.name(), port.name().to_owned())).collect();
    let mut used = IndexMap::new();
    for part in partition.parts() {
        for name in &part.devices {
            let found = devices.iter().find(|(known, _)| known == name);
            let (_, engine) =
                found.with_context(|| format!("no engine is given for device {name:?}"))?;
            used.insert(name.clone(), unplaced(Device::new(*engine)));
        }
        let device = match part.devices.as_slice() {
            [] => bail!("the parts are on no device; place them with `Partition::on`"),
            [only] => Names::One(only.clone()),
            several => Names::Many(several.into()),
        };
        let signature = part.model.signature();
        let wires = signature
            .inputs()
            .iter()
            .map(|port| (port.name().into(), unplaced(values[port.name()].clone())));
        let (model, inputs) = (unplaced(format!("{}.onnx", part.name)), wires.collect());
        nodes.insert(
            part.name.clone(),
            unplaced(Node { model, device: unplaced(device), copies: None, inputs }),
        );
        for port in signature.outputs() {
            values.entry(port.name()).or_insert_with(|| format!("{}.{}", part.name, port.name()));
        }
    }
    let input =
        |port: &fanin::Port| Some((port.name().into(), unplaced(Input::new(port.ty().spec()?))));
    let outputs = whole.signature().outputs().iter();
    Ok(File {
        format: VERSION,
        name: whole.path().file_stem().map(|stem| stem.to_string_lossy().into()),
        static_assignment: None,
        devices: used,
        inputs: inputs.iter().filter_map(input).collect(),
        nodes,
        outputs: outputs
            .map(|port| (port.name().into(), unplaced(values[port.name()].clone())))
            .collect(),
    })
}
