//! One table of a pipeline file.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexSet;
use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::source::{Downloads, Located, Source, nearest, unknown};

/// The table of a node or a device, from which a [registered](crate::Registry) step or kind takes its keys.
///
/// Every error names the file and the line. A key that nobody has asked for is an error too.
pub struct Settings<'a> {
    source: &'a Source,
    downloads: &'a Downloads,
    /// What its errors begin with.
    prefix: String,
    pub(super) offset: usize,
    /// That of its file, once that is known.
    pub(super) format: i64,
    table: &'a DeTable<'a>,
    asked: Vec<String>,
}

impl<'a> Settings<'a> {
    pub(super) fn new(
        source: &'a Source,
        downloads: &'a Downloads,
        table: &'a DeTable<'a>,
    ) -> Self {
        Self {
            source,
            downloads,
            prefix: String::new(),
            offset: 0,
            format: 1,
            table,
            asked: Vec::new(),
        }
    }

    /// The value of `key`, if it is there.
    ///
    /// # Errors
    /// If it is not a `T`.
    pub fn get<T: DeserializeOwned>(&mut self, key: &str) -> anyhow::Result<Option<T>> {
        let parse =
            |value: &Spanned<DeValue<'_>>| T::deserialize(value.clone().into_deserializer());
        self.raw(key).map(parse).transpose().map_err(|error| {
            let offset = error.span().map_or(self.offset_of(key), |span| span.start);
            self.source
                .error_at(offset, format_args!("{}`{key}`: {}", self.prefix, error.message()))
        })
    }

    /// The value of `key`.
    ///
    /// # Errors
    /// If it is missing, or not a `T`.
    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> anyhow::Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(&[key]))
    }

    /// A time such as `"250ms"` or `"2s"`, if `key` is there.
    ///
    /// # Errors
    /// If it is something else.
    pub fn duration(&mut self, key: &str) -> anyhow::Result<Option<Duration>> {
        let parse = |value: &Spanned<DeValue<'_>>| {
            humantime::parse_duration(value.get_ref().as_str()?).ok()
        };
        let parsed = self.raw(key).map(parse);
        let wrong = || {
            self.error_at(
                key,
                format_args!("`{key}`: expected a time with its unit, such as \"5ms\""),
            )
        };
        parsed.map(|parsed| parsed.ok_or_else(wrong)).transpose()
    }

    /// A number of bytes, or a size such as `"500MB"` or `"2GiB"`, if `key` is there.
    ///
    /// # Errors
    /// If it is zero, or something else.
    pub fn size(&mut self, key: &str) -> anyhow::Result<Option<u64>> {
        match self.get::<bytesize::ByteSize>(key).map(|size| size.map(|size| size.as_u64())) {
            Ok(Some(0)) | Err(_) => Err(self.error_at(
                key,
                format_args!("`{key}`: expected a size above zero, such as 1000 or \"2GiB\""),
            )),
            size => size,
        }
    }

    /// The file that `key` names: a path relative to the pipeline file, or `hf:OWNER/REPO[@REVISION]/FILE`, which is
    /// downloaded unless it is in the cache.
    ///
    /// # Errors
    /// If the key is missing, or the download fails.
    pub fn file(&mut self, key: &str) -> anyhow::Result<PathBuf> {
        let name = self.place(key)?;
        let path = self.download(key, crate::locate(name))?;
        self.note_files([path.clone()]);
        Ok(path)
    }

    /// The name on the Hub that `key` gives, or else its path.
    pub(super) fn place(&mut self, key: &str) -> anyhow::Result<PathBuf> {
        let name: String = self.require(key)?;
        Ok(if name.starts_with(fanin_models::HUB_PREFIX) {
            name.into()
        } else {
            self.source.folder().join(name)
        })
    }

    /// Waits for what the runtime downloads for `key`.
    pub(super) fn download<T: Send + 'static>(
        &self,
        key: &str,
        download: impl Future<Output = anyhow::Result<T>> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (sender, downloaded) = tokio::sync::oneshot::channel();
        _ = self.downloads.send(Box::pin(async move { _ = sender.send(download.await) }));
        downloaded.blocking_recv()?.map_err(|cause| self.error_at(key, cause))
    }

    pub(super) fn note_files(&self, files: impl IntoIterator<Item = PathBuf>) {
        self.source.files.lock().extend(files);
    }

    /// A count that is not zero.
    pub(super) fn count(&mut self, key: &str) -> anyhow::Result<Option<usize>> {
        match self.get::<i64>(key)? {
            Some(..=0) => Err(self.error_at(key, format_args!("`{key}` must be at least 1"))),
            count => Ok(count.map(usize::try_from).transpose()?),
        }
    }

    /// One name, or a list of them.
    pub(super) fn names(&mut self, key: &str) -> anyhow::Result<Vec<Spanned<String>>> {
        match self.raw(key).is_some_and(|value| value.get_ref().is_array()) {
            true => self.require(key),
            false => Ok(self.get(key)?.into_iter().collect()),
        }
    }

    pub(super) fn has_table(&self, key: &str) -> bool {
        self.table.get(key).is_some_and(|value| value.get_ref().is_table())
    }

    pub(super) fn has(&mut self, key: &str) -> bool {
        self.raw(key).is_some()
    }

    pub(super) fn table(&mut self, key: &str) -> anyhow::Result<Option<Self>> {
        let prefix = format!("{}`{key}`: ", self.prefix);
        self.raw(key).map(|value| self.child(prefix, value)).transpose()
    }

    /// The tables in the table `key`, each of which is a `what`.
    pub(super) fn tables(&mut self, key: &str, what: &str) -> anyhow::Result<Vec<(&'a str, Self)>> {
        let entries = self.table(key)?.into_iter().flat_map(|outer| outer.table.iter());
        let child = |(name, value): (&'a Spanned<toml::de::DeString<'a>>, _)| {
            let name = &**name.get_ref();
            let child = self.child(format!("{}{what} {name:?}: ", self.prefix), value)?;
            if name.is_empty() { Err(child.error("its name is empty")) } else { Ok((name, child)) }
        };
        entries.map(child).collect()
    }

    /// Refuses a key that nobody has asked for.
    pub(super) fn finish(&self) -> anyhow::Result<()> {
        let known: IndexSet<_> = self.asked.iter().map(String::as_str).collect();
        self.unasked()
            .next()
            .map_or(Ok(()), |key| Err(self.error_at(key, unknown("key", key, known))))
    }

    /// None of `keys` is there, perhaps because one is misspelt.
    pub(super) fn missing(&self, keys: &[&str]) -> anyhow::Error {
        match self.unasked().find(|key| nearest(key, keys.iter().copied()).is_some()) {
            Some(key) => self.error_at(key, unknown("key", key, keys.iter().copied())),
            None => self.error(format_args!("`{}` is missing", keys.join("` or `"))),
        }
    }

    pub(super) fn error(&self, message: impl Display) -> anyhow::Error {
        self.source.error_at(self.offset, format_args!("{}{message:#}", self.prefix))
    }

    pub(super) fn error_at(&self, key: &str, message: impl Display) -> anyhow::Error {
        self.source.error_at(self.offset_of(key), format_args!("{}{message:#}", self.prefix))
    }

    /// Gives an error of other code its place.
    pub(super) fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Located>() { error } else { self.error(error) }
    }

    fn child(&self, prefix: String, value: &'a Spanned<DeValue<'a>>) -> anyhow::Result<Self> {
        let Some(table) = value.get_ref().as_table() else {
            let found = value.get_ref().type_str();
            return Err(self
                .source
                .error(value, format_args!("{prefix}expected a table, not this {found}")));
        };
        Ok(Self { prefix, offset: value.span().start, table, asked: Vec::new(), ..*self })
    }

    fn raw(&mut self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.asked.push(key.into());
        self.table.get(key)
    }

    pub(super) fn unasked(&self) -> impl Iterator<Item = &str> {
        let keys = self.table.keys().map(|key| &**key.get_ref());
        keys.filter(|key| self.asked.iter().all(|asked| asked != key))
    }

    fn offset_of(&self, key: &str) -> usize {
        self.table.get_key_value(key).map_or(self.offset, |(key, _)| key.span().start)
    }
}

impl fmt::Debug for Settings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("file", &self.source.path).finish_non_exhaustive()
    }
}
