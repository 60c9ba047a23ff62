//! A pipeline file's text, and errors that point into it.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::pin::Pin;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use toml::Spanned;

/// Real files are a few kilobytes, and a model that is given by mistake is not.
const LARGEST: u64 = 16 << 20;

/// Asks the async side to download something. It stops if the reading of the file is dropped.
pub(super) type Downloads = mpsc::UnboundedSender<Pin<Box<dyn Future<Output = ()> + Send>>>;

#[derive(Debug)]
pub(super) struct Source {
    pub(super) path: PathBuf,
    pub(super) text: String,
    /// The files that it names.
    pub(super) files: Mutex<Vec<PathBuf>>,
}

/// An error that names its file and line.
#[derive(Debug)]
pub(super) struct Located(String);

impl Display for Located {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Located {}

impl Source {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            ensure!(
                path.metadata()?.len() <= LARGEST,
                "a pipeline file has at most {LARGEST} bytes"
            );
            Ok(std::fs::read_to_string(path)?)
        };
        let text = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), text, files: Mutex::default() })
    }

    /// What the file's paths are relative to.
    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn error<T>(&self, place: &Spanned<T>, message: impl Display) -> anyhow::Error {
        self.error_at(place.span().start, message)
    }

    pub(super) fn error_at(&self, offset: usize, message: impl Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Located(format!("{}:{line}: {message:#}", self.path.display())).into()
    }

    pub(super) fn whole_error(&self, message: impl Display) -> anyhow::Error {
        Located(format!("{}: {message:#}", self.path.display())).into()
    }
}

/// The one of `known` that `name` is likely a misspelling of.
pub(super) fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Comparing takes the product of the lengths.
    let short = |text: &str| text.chars().take(256).collect::<String>().to_lowercase();
    let likeness =
        |other| (strsim::normalized_damerau_levenshtein(&short(name), &short(other)), other);
    let best = known.into_iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
    best.filter(|&(likeness, _)| likeness >= 0.6).map(|(_, other)| other)
}

/// Says that there is no such `what`, and which of `known` was likely meant.
pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    const SHOWN: usize = 16;
    let known: Vec<_> = known.into_iter().collect();
    let hint = match nearest(name, known.iter().copied()) {
        Some(nearest) => format!("; did you mean {nearest:?}?"),
        None if known.is_empty() || known.len() > SHOWN => String::new(),
        None => format!("; there are {known:?}"),
    };
    format!("there is no {what} {name:?}{hint}")
}
