//! Whether files have changed.
//!
//! They are polled, since file systems that are shared over a network or mounted into a container often send no events.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::PathBuf;
use std::time::SystemTime;

use walkdir::WalkDir;

use super::sources::is_hidden;

/// How far below a model's folder its files are looked for.
const DEEPEST: usize = 3;

/// What some files were like at one time. One that is missing is left out, and one of which only the name counts has no
/// stamp.
#[derive(Clone, Default, PartialEq)]
pub struct Stamps(BTreeMap<PathBuf, Option<Stamp>>);

#[derive(Clone, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The inode and when it changed, as `cp -p` and image builders set the other time to what they like.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Stamps {
    /// A folder stands for the files in it, and a link for what it points to. This blocks.
    fn of(paths: &[PathBuf]) -> Self {
        let walk = |path| WalkDir::new(path).follow_links(true).max_depth(DEEPEST).into_iter();
        let entries = paths.iter().flat_map(|path| {
            walk(path).filter_entry(|it| it.depth() == 0 || !is_hidden(it.file_name()))
        });
        let stamp = |entry: walkdir::DirEntry| {
            let metadata = entry.metadata().ok().filter(Metadata::is_file)?;
            Some((entry.into_path(), Some(Stamp::of(&metadata))))
        };
        Self(entries.flatten().filter_map(stamp).collect())
    }

    /// Whether a file that both have differs.
    pub fn contradicts(&self, other: &Self) -> bool {
        self.0.iter().any(|(path, ours)| match (ours, other.0.get(path)) {
            (Some(ours), Some(Some(theirs))) => ours != theirs,
            _ => false,
        })
    }
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Files that something was made from.
pub struct Watch {
    pub paths: Vec<PathBuf>,
    /// A folder in which a new file counts as a change, as it may be one that was missed.
    folder: Option<PathBuf>,
    /// When it was made.
    pub used: Stamps,
    /// At the latest poll.
    polled: Option<Stamps>,
}

impl Watch {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self::with_folder(paths, None)
    }

    pub fn with_folder(paths: Vec<PathBuf>, folder: Option<PathBuf>) -> Self {
        let watch = Self { paths, folder, used: Stamps::default(), polled: None };
        Self { used: watch.now(), ..watch }
    }

    pub fn now(&self) -> Stamps {
        let names = Stamps::of(self.folder.as_slice()).0.into_keys().map(|path| (path, None));
        Stamps(names.chain(Stamps::of(&self.paths).0).collect())
    }

    /// `None` while they change from one poll to the next, and otherwise whether they have changed since they were used.
    pub fn poll(&mut self) -> Option<bool> {
        let now = self.now();
        let has_changed = now != self.used;
        (self.polled.replace(now) == self.polled).then_some(has_changed)
    }
}
