//! Reading and writing ONNX files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use prost::Message;
use prost::bytes::Bytes;

use crate::identity::Identity;
use crate::proto::WeightFile;
use crate::weights;
use crate::{analysis, proto, signature};

/// Protobuf's limit on a message.
const MOST_BYTES: u64 = 2 << 30;

pub(crate) fn read(path: &Path) -> anyhow::Result<(proto::Model, Identity)> {
    let file = File::open(path)?;
    let (metadata, mut bytes) = (file.metadata()?, Vec::new());
    let too_large =
        "it is over the 2 GiB that an ONNX file can be: export it with external weights";
    ensure!(metadata.len() <= MOST_BYTES, too_large);
    bytes.try_reserve_exact(metadata.len().try_into()?)?;
    // A pipe has no length.
    ensure!(file.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MOST_BYTES, too_large);
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer, not a model: fetch the file with `git lfs pull`"
    );
    let bytes = Bytes::from(bytes);
    let mut model = proto::Model::decode(bytes.clone())
        .map_err(|cause| anyhow!("not an ONNX model, or a truncated one ({cause})"))?;
    ensure!(model.graph.is_some(), "not an ONNX model: it has no graph");
    // They follow the graph, so a file that is cut just there still decodes.
    ensure!(!model.opsets.is_empty(), "not an ONNX model, or a truncated one (it names no opset)");

    let own = path.canonicalize().ok().filter(|_| metadata.is_file());
    weights::leave_on_disk(
        &mut model,
        path,
        own.clone().map(|own| WeightFile::new(own, &metadata)),
        &bytes,
    )?;
    let identity =
        own.map_or(Ok(Identity::unique()), |own| Identity::of_file(own, &bytes, &mut model))?;
    // So that no attribute keeps the whole file in memory.
    analysis::for_each_operator(&mut model, &mut |operator| {
        let strings = operator
            .attributes
            .iter_mut()
            .flat_map(|own| own.string.iter_mut().chain(&mut own.strings));
        strings.for_each(|string| *string = Bytes::copy_from_slice(string));
    });
    let graph = model.main_mut();
    graph.outputs = signature::without_repeats(std::mem::take(&mut graph.outputs));
    Ok((model, identity))
}

/// A file that is written under another name, and removed unless it has been put in its place.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

/// Both files are drafts first, as they may replace those that the weights are in.
pub(crate) fn write(mut model: proto::Model, path: &Path) -> anyhow::Result<()> {
    /// Lets an engine map each weight.
    const PAGE: u64 = 4096;
    let name = path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?;
    let location = format!("{name}.data");
    let [draft, data_draft] =
        [name, &location].map(|name| Draft(path.with_file_name(format!(".{name}.partial"))));

    let mut data: Option<BufWriter<File>> = None;
    for weight in model.weights_mut() {
        let Some(stored) = weight.stored.take_if(|stored| stored.is_external) else {
            weight.inline()?;
            continue;
        };
        let data = match &mut data {
            Some(data) => data,
            none => none.insert(BufWriter::new(File::create(&data_draft.0)?)),
        };
        let offset = data.stream_position()?.next_multiple_of(PAGE);
        data.seek(SeekFrom::Start(offset))?;
        io::copy(&mut stored.reader()?, data)?;
        weight.point_to(&location, offset, stored.len);
    }
    std::fs::write(&draft.0, model.encode_to_vec())?;
    if let Some(mut data) = data {
        data.flush()?;
        std::fs::rename(&data_draft.0, path.with_file_name(&location))?;
    }
    Ok(std::fs::rename(&draft.0, path)?)
}
