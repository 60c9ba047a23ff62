//! Where each weight lies in a model's safetensors files.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use fanin::{DType, bf16, f16};
use fanin_onnx::build::{Builder, Edge};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub(crate) struct Weights(HashMap<String, Entry>);

struct Entry {
    file: Arc<Path>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// A weight of floats whose shape has been checked.
pub(super) struct Weight<'a> {
    name: &'a str,
    entry: &'a Entry,
    dtype: DType,
}

impl Weights {
    /// Reads only the files' headers.
    pub(crate) fn read(files: &[PathBuf]) -> anyhow::Result<Self> {
        let mut entries = HashMap::new();
        for path in files {
            let (start, header) =
                read_header(path).with_context(|| format!("cannot read {}", path.display()))?;
            let file = Arc::<Path>::from(&**path);
            for (name, info) in header.tensors() {
                // The names that TensorFlow gave to the scale and the shift of a normalisation.
                let name =
                    name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias");
                let (offset, shape) = (start + info.data_offsets.0 as u64, info.shape.clone());
                entries
                    .insert(name, Entry { file: file.clone(), offset, dtype: info.dtype, shape });
            }
        }
        Ok(Self(entries))
    }

    /// Lets the weights whose names start with `prefix` and a dot go by the rest of those.
    pub(super) fn without_prefix(self, prefix: &str) -> Self {
        let prefix = format!("{prefix}.");
        let shorten = |name: String| name.strip_prefix(&prefix).map(String::from).unwrap_or(name);
        Self(self.0.into_iter().map(|(name, entry)| (shorten(name), entry)).collect())
    }

    /// The extent of its first axis.
    pub(super) fn rows(&self, name: &str) -> anyhow::Result<usize> {
        Ok(self.entry(name)?.1.shape.first().copied().unwrap_or(0))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn get(&self, name: &str, shape: &[usize]) -> anyhow::Result<Weight<'_>> {
        let (name, entry) = self.entry(name)?;
        let own = &entry.shape;
        ensure!(
            own == shape,
            "weight {name:?} has the shape {own:?}, but config.json calls for {shape:?}"
        );
        let dtype = match entry.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("weight {name:?} is of type {other}, and not F32, F16 or BF16"),
        };
        Ok(Weight { name, entry, dtype })
    }

    fn entry(&self, name: &str) -> anyhow::Result<(&String, &Entry)> {
        self.0.get_key_value(name).with_context(|| format!("the model has no weight {name:?}"))
    }
}

impl Weight<'_> {
    /// As `f32`, which a device reads from the file when it loads the model.
    pub(super) fn add_to(&self, model: &Builder) -> anyhow::Result<Edge> {
        let stored = self.stored(model)?;
        Ok(if self.dtype == DType::F32 { stored } else { model.cast(stored, DType::F32) })
    }

    /// In the type that it has in its file.
    pub(super) fn stored(&self, model: &Builder) -> anyhow::Result<Edge> {
        let Entry { file, offset, shape, .. } = self.entry;
        model.stored(self.name, (file, *offset), self.dtype, shape)
    }

    pub(super) fn read(&self) -> anyhow::Result<Vec<f32>> {
        let Entry { file, offset, shape, dtype } = self.entry;
        let (mut file, mut bytes) =
            (File::open(file)?, vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8]);
        file.seek(SeekFrom::Start(*offset))?;
        file.read_exact(&mut bytes)?;
        let halves = bytes.as_chunks().0.iter();
        Ok(match self.dtype {
            DType::F16 => halves.map(|&it| f16::from_le_bytes(it).into()).collect(),
            DType::BF16 => halves.map(|&it| bf16::from_le_bytes(it).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect(),
        })
    }
}

/// With the offset at which the elements start.
fn read_header(path: &Path) -> anyhow::Result<(u64, Metadata)> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    let size = file.metadata()?.len();
    file.read_exact(&mut length).context("it is not a safetensors file")?;
    ensure!(&length != b"version ", "it is a Git LFS pointer: fetch the file with `git lfs pull`");
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= LONGEST_HEADER.min(size - 8),
        "it is not a safetensors file, or a truncated one"
    );
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header).context("its header is malformed")?;
    let (start, needed) = (8 + length, header.data_len() as u64);
    ensure!(
        needed <= size - start,
        "it is truncated: its weights need {needed} bytes, and it has {}",
        size - start
    );
    Ok((start, header))
}
