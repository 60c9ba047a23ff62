//! Whether two models are the same, so that a device loads only one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use prost::Message;
use xxhash_rust::xxh3::Xxh3Default;

use crate::proto::{self, Stored};

#[derive(Clone, PartialEq)]
pub(crate) enum Identity {
    /// A file's length and time do not tell it from another that was written in its place at once, or copied there with
    /// its time. Its bytes have been read anyway, so their hash does.
    File { path: PathBuf, hash: u128, weight_files: BTreeMap<PathBuf, Stamp> },
    /// Only its clones are the same, as for a part of a partition.
    Unique(u64),
}

/// Of a file of external weights, which is read only when a device loads them.
#[derive(Clone, PartialEq)]
pub(crate) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The inode and when it last changed, which no copy keeps.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Identity {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::Unique(NEXT.fetch_add(1, Relaxed))
    }

    /// For a model that was written in code, whose weights may be in any files.
    pub(crate) fn of_built(path: PathBuf, model: &mut proto::Model) -> std::io::Result<Self> {
        Self::new(path, &model.encode_to_vec(), model, |_| true)
    }

    /// `model` is what `bytes`, the file at the canonical `path`, have been read as.
    pub(crate) fn of_file(
        path: PathBuf,
        bytes: &[u8],
        model: &mut proto::Model,
    ) -> std::io::Result<Self> {
        Self::new(path, bytes, model, |stored| stored.is_external)
    }

    fn new(
        path: PathBuf,
        bytes: &[u8],
        model: &mut proto::Model,
        is_outside_bytes: fn(&Stored) -> bool,
    ) -> std::io::Result<Self> {
        let (mut hash, mut weight_files) = (Xxh3Default::new(), BTreeMap::new());
        hash.update(bytes);
        for weight in model.weights_mut() {
            // A small external weight is in the message by now.
            hash.update(weight.raw_data.as_deref().unwrap_or_default());
            if let Some(stored) = &weight.stored
                && is_outside_bytes(stored)
                && !weight_files.contains_key(stored.path())
            {
                weight_files.insert(stored.path().to_owned(), Stamp::of(stored.path())?);
            }
        }
        Ok(Self::File { path, hash: hash.digest128(), weight_files })
    }
}

impl Stamp {
    fn of(file: &Path) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: {
                use std::os::unix::fs::MetadataExt;
                (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
            },
        })
    }
}
