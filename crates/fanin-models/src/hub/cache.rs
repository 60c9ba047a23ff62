//! One repository's part of the cache, laid out and locked as by Python's `huggingface_hub`.
//!
//! ```text
//! .locks/models--OWNER--REPO/ETAG.lock   held by whoever writes that blob
//! models--OWNER--REPO/
//!     blobs/ETAG                         a file's content, always whole
//!     blobs/ETAG.fanin.incomplete        the start of it, during and between downloads
//!     refs/REVISION                      the commit that a branch or a tag stands for
//!     snapshots/COMMIT/FILE              a link to a blob
//!     .no_exist/COMMIT/FILE              empty: the commit has no such file
//!     .unconfirmed/COMMIT/FILE           empty, and only fanin's: a server did not find the file, and gave no reason
//!     trees/COMMIT.json                  a list of all the commit's files, which only Python writes
//! ```
//!
//! Everything here blocks.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use sha2::{Digest, Sha256};

const CONFIRMED: &str = ".no_exist";
const UNCONFIRMED: &str = ".unconfirmed";

#[derive(Clone, Debug)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// What the cache knows of one file of one commit.
pub(super) enum Entry {
    Present(PathBuf),
    /// The commit has no such file.
    Absent,
    /// A server did not find it, but did not say that the commit lacks it.
    Unconfirmed,
    Unknown,
}

impl Cache {
    pub(super) fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The commit that `revision` stands for, if that is known.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.ref_path(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    /// Records that `revision` stands for `commit`, unless another process has just recorded a commit.
    /// Returns the one to use.
    pub(super) fn pin(&self, revision: &str, commit: &str) -> anyhow::Result<String> {
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let path = self.ref_path(revision);
        let write = || {
            let mut draft = draft_beside(&path, |draft| File::create_new(draft))?;
            draft.write_all(commit.as_bytes())?;
            let Err(refused) = draft.persist_noclobber(&path) else { return Ok(commit.into()) };
            match self.commit(revision) {
                Some(earlier) => Ok(earlier),
                None => refused.file.persist(&path).map(|_| commit.into()).map_err(io::Error::from),
            }
        };
        write().with_context(|| cannot_write(&path))
    }

    pub(super) fn entry(&self, commit: &str, file: &str) -> Entry {
        let path = self.snapshot_path(commit, file);
        if path.is_file() {
            Entry::Present(path)
        } else if self.absence_path(CONFIRMED, commit, file).is_file()
            || self.is_unlisted(commit, file)
        {
            Entry::Absent
        } else if self.absence_path(UNCONFIRMED, commit, file).is_file() {
            Entry::Unconfirmed
        } else {
            Entry::Unknown
        }
    }

    /// Whether there is a list of the commit's files, and `file` is not on it.
    fn is_unlisted(&self, commit: &str, file: &str) -> bool {
        let text = fs::read(self.folder.join("trees").join(format!("{commit}.json")));
        let tree: serde_json::Value =
            serde_json::from_slice(&text.unwrap_or_default()).unwrap_or_default();
        tree["format_version"] == 1
            && tree["files"].as_object().is_some_and(|files| !files.contains_key(file))
    }

    pub(super) fn mark_absent(
        &self,
        commit: &str,
        file: &str,
        is_confirmed: bool,
    ) -> io::Result<()> {
        let path =
            self.absence_path(if is_confirmed { CONFIRMED } else { UNCONFIRMED }, commit, file);
        create_parent(&path)?;
        File::create(path).map(drop)
    }

    /// The sole right to write the blob `etag`, unless someone else has it.
    pub(super) fn try_lock(&self, etag: &str) -> anyhow::Result<Option<Blob>> {
        let path = self.locks.join(format!("{etag}.lock"));
        let open = || {
            create_parent(&path)?;
            match File::create(&path) {
                // It is another user's. Locking needs no right to write.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied && path.exists() => {
                    File::open(&path)
                }
                file => file,
            }
        };
        let lock = open().with_context(|| cannot_write(&path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => {
                return Err(cause).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
        let blobs = self.folder.join("blobs");
        let (path, incomplete) = (blobs.join(etag), blobs.join(format!("{etag}.fanin.incomplete")));
        Ok(Some(Blob { path, incomplete, _lock: lock }))
    }

    /// Makes the blob `etag` appear as `file` of `commit`. Where links cannot be made, it is copied.
    pub(super) fn link(&self, commit: &str, file: &str, etag: &str) -> anyhow::Result<PathBuf> {
        let path = self.snapshot_path(commit, file);
        if path.is_file() {
            // Someone may be reading it.
            return Ok(path);
        }
        let blob = Path::new("blobs").join(etag);
        let target = Path::new(&"../".repeat(1 + file.split('/').count())).join(&blob);
        let make = |draft: &Path| match symlink(&target, draft) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                fs::copy(self.folder.join(&blob), draft).map(drop)
            }
            made => made,
        };
        let linked = draft_beside(&path, make).and_then(|draft| Ok(draft.persist(&path)?));
        linked.with_context(|| cannot_write(&path))?;
        Ok(path)
    }

    fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence_path(&self, folder: &str, commit: &str, file: &str) -> PathBuf {
        self.folder.join(folder).join(commit).join(file)
    }
}

/// A blob that nobody else writes for as long as this exists.
pub(super) struct Blob {
    path: PathBuf,
    incomplete: PathBuf,
    _lock: File,
}

impl Blob {
    /// Whether it has been downloaded. Not every client checks a download's size, so this does.
    pub(super) fn is_whole(&self, size: Option<u64>) -> bool {
        self.path.metadata().is_ok_and(|found| size.is_none_or(|size| size == found.len()))
    }

    /// How many bytes of it have arrived.
    pub(super) fn received(&self) -> u64 {
        self.incomplete.metadata().map_or(0, |found| found.len())
    }

    /// Adds `bytes` to those that have arrived.
    pub(super) fn append(&self, bytes: &[u8]) -> anyhow::Result<()> {
        self.change(|mut file| file.write_all(bytes))
    }

    /// Drops the bytes that have arrived.
    pub(super) fn clear(&self) -> anyhow::Result<()> {
        self.change(|_| File::create(&self.incomplete).map(drop))
    }

    /// Whether the bytes that have arrived differ from its name, which for a large file is their SHA-256.
    pub(super) fn is_corrupt(&self) -> anyhow::Result<bool> {
        let etag = self.path.file_name().unwrap_or_default();
        if etag.len() != 2 * Sha256::output_size() {
            return Ok(false);
        }
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(&self.incomplete)?, &mut hasher)?;
        Ok(!etag.eq_ignore_ascii_case(format!("{:x}", hasher.finalize())))
    }

    /// Declares it whole. It reaches the disk first, so that a power cut leaves no short blob.
    pub(super) fn finish(&self) -> anyhow::Result<()> {
        self.change(|file| file.sync_all())?;
        fs::rename(&self.incomplete, &self.path).with_context(|| cannot_write(&self.path))
    }

    fn change(&self, change: impl FnOnce(File) -> io::Result<()>) -> anyhow::Result<()> {
        create_parent(&self.incomplete)
            .and_then(|_| File::options().create(true).append(true).open(&self.incomplete))
            .and_then(change)
            .with_context(|| cannot_write(&self.incomplete))
    }
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Lets `make` create a file under a passing name in the folder of `path`.
fn draft_beside<F>(
    path: &Path,
    make: impl FnMut(&Path) -> io::Result<F>,
) -> io::Result<tempfile::NamedTempFile<F>> {
    tempfile::Builder::new().make_in(create_parent(path)?, make)
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent).map(|()| parent)
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target.components().collect::<PathBuf>(), link);
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {} (HF_HOME chooses the cache's folder)", path.display())
}
