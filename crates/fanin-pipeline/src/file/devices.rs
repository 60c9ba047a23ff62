use std::path::{Path, PathBuf};

use anyhow::ensure;
use fanin::ExecutorBuilder;
use fanin_onnx::Embedded;
use serde::{Deserialize, Serialize};

/// What runs an ONNX model: the `kind` of a device in a pipeline file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Engine {
    /// [`fanin_onnx::Embedded`].
    Embedded,
    /// `fanin_onnx::Ort`, which needs the feature `ort`.
    Ort,
}

impl Engine {
    /// Adds a device of this kind, with default options.
    ///
    /// # Errors
    /// If this program was built without it.
    pub fn add_to(self, builder: ExecutorBuilder, name: &str) -> anyhow::Result<ExecutorBuilder> {
        Device::new(self).add_to(builder, name, Path::new(""))
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Device {
    kind: Engine,
    threads: Option<usize>,
    slots: Option<usize>,
    memory: Option<u64>,
    library: Option<PathBuf>,
    flush_to_zero: Option<bool>,
}

impl Device {
    pub(super) fn new(kind: Engine) -> Self {
        Self { kind, threads: None, slots: None, memory: None, library: None, flush_to_zero: None }
    }

    pub(super) fn set_engine(&mut self, kind: Engine) {
        if kind != self.kind {
            (self.kind, self.library, self.flush_to_zero) = (kind, None, None);
        }
    }

    pub(super) fn add_to(
        &self,
        builder: ExecutorBuilder,
        name: &str,
        folder: &Path,
    ) -> anyhow::Result<ExecutorBuilder> {
        ensure!(self.threads != Some(0), "`threads` must be at least 1");
        ensure!(self.slots != Some(0), "`slots` must be at least 1");
        match self.kind {
            Engine::Embedded => {
                let is_plain = self.library.is_none() && self.flush_to_zero.is_none();
                ensure!(is_plain, "`library` and `flush_to_zero` are options of the kind \"ort\"");
                let device = self.threads.into_iter().fold(Embedded::new(), Embedded::threads);
                let device = self.slots.into_iter().fold(device, Embedded::slots);
                Ok(builder.device(name, self.memory.into_iter().fold(device, Embedded::memory)))
            }
            Engine::Ort => self.add_ort(builder, name, folder),
        }
    }

    #[cfg(feature = "ort")]
    fn add_ort(
        &self,
        builder: ExecutorBuilder,
        name: &str,
        folder: &Path,
    ) -> anyhow::Result<ExecutorBuilder> {
        use fanin_onnx::Ort;
        let device = Ort::new().flush_to_zero(self.flush_to_zero.unwrap_or(false));
        let device = self.library.iter().map(|path| folder.join(path)).fold(device, Ort::library);
        let device = self.threads.into_iter().fold(device, Ort::threads);
        let device = self.slots.into_iter().fold(device, Ort::slots);
        Ok(builder.device(name, self.memory.into_iter().fold(device, Ort::memory)))
    }

    #[cfg(not(feature = "ort"))]
    fn add_ort(&self, _: ExecutorBuilder, _: &str, _: &Path) -> anyhow::Result<ExecutorBuilder> {
        anyhow::bail!("this program was built without the feature `ort`")
    }
}
