use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use toml::Spanned;

/// A pipeline file's text, to turn positions into lines.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl Source {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), text })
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
        anyhow!("{}:{line}: {message}", self.path.display())
    }

    pub(super) fn whole_error(&self, message: impl Display) -> anyhow::Error {
        anyhow!("{}: {message}", self.path.display())
    }
}

/// Says that there is no such `what`, and which of `known` was likely meant.
pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    const SHOWN: usize = 8;
    let known: Vec<_> = known.into_iter().collect();
    let likeness = |other: &&str| strsim::normalized_damerau_levenshtein(name, other);
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest.filter(|nearest| likeness(nearest) >= 0.6) {
        Some(nearest) => format!("; did you mean {nearest:?}?"),
        None if known.is_empty() || known.len() > SHOWN => String::new(),
        None => format!("; there are {known:?}"),
    };
    format!("there is no {what} {name:?}{hint}")
}
