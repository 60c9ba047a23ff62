use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

/// The files of all drafts, or `None` once they have been abandoned.
static OPEN: Mutex<Option<Vec<PathBuf>>> = Mutex::new(Some(Vec::new()));

/// A file that appears whole or not at all. It is written beside its place, and removed if dropped.
#[derive(Debug)]
pub struct Draft {
    file: NamedTempFile,
    _listed: Listed,
    /// As given, and with links followed.
    path: PathBuf,
    target: PathBuf,
}

/// A file's place in [`OPEN`].
#[derive(Debug)]
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        OPEN.lock().iter_mut().for_each(|open| open.retain(|path| *path != self.0));
    }
}

impl Draft {
    /// Removes the files of all drafts and lets no more start, for a process that a signal is about to end. Returns how
    /// many there were. This blocks.
    #[doc(hidden)]
    pub fn abandon_all() -> usize {
        OPEN.lock()
            .take()
            .iter()
            .flatten()
            .filter(|path| std::fs::remove_file(path).is_ok())
            .count()
    }

    /// Starts the file that will be at `path`. This blocks.
    ///
    /// # Errors
    /// If its folder cannot be written, or something other than a file is there.
    pub fn create(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        let path = path.as_ref();
        let create = || {
            // The rename must replace the file that a link points to, and never a device or a pipe.
            let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            ensure!(target.is_file() || !target.exists(), "it is not a regular file");
            let folder = target.parent().context("it is not a regular file")?;
            let (file, _listed) = {
                let mut open = OPEN.lock();
                let open = open.as_mut().context("the process is ending")?;
                let file =
                    tempfile::Builder::new().make_in(folder, |draft| File::create_new(draft))?;
                let listed = Listed(open.push_mut(file.path().into()).clone());
                (file, listed)
            };
            if let Ok(old) = target.metadata() {
                file.as_file().set_permissions(old.permissions())?;
            }
            Ok(Self { file, _listed, path: path.into(), target })
        };
        create().with_context(|| cannot_write(path))
    }

    /// Where to write.
    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    /// Lets `fill` write the rest, and puts the file in its place. Returns it, still open.
    ///
    /// # Errors
    /// If either fails. What was there stays.
    pub fn finish(
        mut self,
        fill: impl FnOnce(&mut File) -> anyhow::Result<()>,
    ) -> anyhow::Result<File> {
        let filled = fill(self.file());
        filled
            .and_then(|()| Ok(self.file.persist(self.target)?))
            .with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
