//! Where a weight's bytes are, while they are not in its message.

use std::fs::{File, Metadata};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{anyhow, ensure};

/// A weight's bytes in a file: the model's own, or one that it names.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) file: Arc<WeightFile>,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) is_external: bool,
}

/// Not held open, as some models have a file for each of thousands of weights.
#[derive(Debug)]
pub(crate) struct WeightFile {
    path: PathBuf,
    /// The name that its model has for it, which may be a link.
    pub(crate) link: Option<PathBuf>,
    pub(crate) len: u64,
    modified: Option<SystemTime>,
}

impl WeightFile {
    pub(crate) fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self { path, link: None, len: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl Stored {
    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(crate) fn reader(&self) -> anyhow::Result<impl Read> {
        let path = &self.file.path;
        let cannot_read = |cause| anyhow!("cannot read weights from {}: {cause}", path.display());
        let mut file = File::open(path).map_err(cannot_read)?;
        let now = file.metadata()?;
        let is_same = (now.len(), now.modified().ok()) == (self.file.len, self.file.modified);
        ensure!(is_same, "{} has changed since the model was read", path.display());
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.len))
    }

    pub(crate) fn read(&self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len.try_into()?)?;
        self.reader()?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
