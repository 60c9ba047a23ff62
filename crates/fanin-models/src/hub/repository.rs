//! One commit of a model repository, and which of its files belong together.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use indicatif::ProgressBar;
use percent_encoding::percent_decode_str;

use super::cache::{Cache, Entry, is_commit};
use super::client::{Answer, Client, Metadata};
use super::download::{download, progress_bar};
use super::{Hub, blocking};
use crate::cache_path::is_plain;
use crate::names::{ADDED_TOKENS, BESIDE_TOKENIZER, VOCABULARY};

/// A model repository at one commit, from [`Hub::repository`].
///
/// The first download from a branch or a tag records its commit in the cache, and every later file comes from
/// that commit, in this process and in others. So files never mix versions, and what is cached is used without
/// asking the Hub. To move on, name another revision, or let `hf download` update the cache.
#[derive(Debug)]
pub struct Repository {
    hub: Hub,
    name: String,
    revision: String,
    cache: Cache,
    /// Made for the first request, as a cached model needs none.
    client: Option<Arc<Client>>,
    commit: Option<String>,
    /// A file that the commit is known to have.
    known_file: Option<String>,
    /// Whether the server has shown that it has the commit.
    is_served: bool,
    /// Whether the last file that was not found was said to be missing from the commit.
    is_absence_confirmed: bool,
}

impl Repository {
    pub(super) fn new(hub: Hub, name: &str) -> anyhow::Result<Self> {
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        let revision = percent_decode_str(revision).decode_utf8_lossy();
        ensure!(
            is_repository_name(repository) && is_plain(&revision),
            "expected OWNER/REPO or OWNER/REPO@REVISION, not {name:?}"
        );
        Ok(Self {
            cache: Cache::new(&hub.cache, repository),
            hub,
            name: repository.into(),
            revision: revision.into(),
            client: None,
            commit: None,
            known_file: None,
            is_served: false,
            is_absence_confirmed: false,
        })
    }

    /// The commit that its files come from, once one has been fetched.
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    /// The local path of `file`, which is downloaded unless it is in the cache.
    ///
    /// The files that it needs come with it: an `.onnx` file's external weights, and the configuration files
    /// beside a `tokenizer.json` or a `vocab.txt`. A download goes on where an earlier one broke off.
    ///
    /// # Errors
    /// If the repository has no such file, or one of them is not cached and cannot be downloaded.
    ///
    /// # Panics
    /// Outside a Tokio runtime. A download also needs its timers and I/O.
    ///
    /// # Cancel safety
    /// Dropping the future stops the download, and leaves no broken file in the cache.
    pub async fn fetch(&mut self, file: &str) -> anyhow::Result<PathBuf> {
        let fetched = async {
            let path = self.require(file).await?;
            self.fetch_companions(file, &path).await.map(|()| path)
        };
        fetched.await.with_context(|| format!("cannot download {file} from {}", self.name))
    }

    /// As [`Repository::fetch`], but `None` if the commit has no such file, which the cache remembers. It is for use
    /// after a file has been fetched, so that the commit is known.
    ///
    /// # Errors
    /// If the cache cannot tell, and the Hub is out of reach.
    ///
    /// # Panics
    /// As that.
    ///
    /// # Cancel safety
    /// As that.
    pub async fn find(&mut self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        let found = async {
            let Some(path) = self.fetch_if_present(file).await? else { return Ok(None) };
            self.fetch_companions(file, &path).await.map(|()| Some(path))
        };
        found.await.with_context(|| format!("cannot download {file} from {}", self.name))
    }

    async fn fetch_companions(&mut self, file: &str, path: &Path) -> anyhow::Result<()> {
        if file.ends_with(".onnx") {
            self.fetch_weights(file, path).await
        } else if file.ends_with("tokenizer.json") {
            self.fetch_tokenizer_configs(file, path).await
        } else if file.ends_with(VOCABULARY) {
            self.fetch_if_present(&beside(file, ADDED_TOKENS)).await?;
            self.fetch_tokenizer_configs(file, path).await
        } else {
            Ok(())
        }
    }

    async fn fetch_weights(&mut self, model: &str, path: &Path) -> anyhow::Result<()> {
        let path = path.to_owned();
        for location in blocking(|| fanin_onnx::external_files(path)).await? {
            let relative = location.trim_start_matches("./");
            ensure!(is_plain(relative), "its weights in {location:?} are outside its folder");
            let weights = self.require(&beside(model, relative)).await;
            weights.with_context(|| format!("cannot get its weights in {location:?}"))?;
        }
        Ok(())
    }

    /// Each must be fetched or known to be absent, or else text could be cut at the wrong length.
    async fn fetch_tokenizer_configs(&mut self, file: &str, path: &Path) -> anyhow::Result<()> {
        for name in BESIDE_TOKENIZER {
            self.fetch_if_present(&beside(file, name)).await.with_context(|| {
                format!(
                    "cannot tell what its {name} says about cutting and padding text, or that there is \
                     none; load it once with the Hub in reach, or give the path {} and a `max_length`",
                    path.display()
                )
            })?;
        }
        Ok(())
    }

    /// A file that was absent once is asked for again: a mirror may have got it since.
    async fn require(&mut self, file: &str) -> anyhow::Result<PathBuf> {
        let path = match self.look_up(file).await? {
            Entry::Present(path) => Some(path),
            Entry::Absent | Entry::Unconfirmed if self.hub.is_offline => None,
            Entry::Absent | Entry::Unconfirmed | Entry::Unknown => self.download(file).await?,
        };
        path.ok_or_else(|| match &self.commit {
            Some(commit) => {
                anyhow!("there is no such file in commit {commit}{}", self.how_to_move_on())
            }
            None => anyhow!("there is no such file, revision or repository"),
        })
    }

    async fn fetch_if_present(&mut self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        let found = match self.look_up(file).await? {
            Entry::Present(path) => return Ok(Some(path)),
            Entry::Absent => return Ok(None),
            Entry::Unknown => self.download(file).await?,
            // A proxy or a mirror can be wrong for a while, so it is asked again whenever it is in reach.
            Entry::Unconfirmed => match self.download(file).await {
                Ok(found) => found,
                Err(_) => return Ok(None),
            },
        };
        if let Some(commit) = self.commit.clone().filter(|_| found.is_none()) {
            let (file, is_confirmed) = (file.to_owned(), self.is_absence_confirmed);
            // A cache that cannot be written only means asking again next time.
            _ = self
                .in_cache(move |cache| Ok(cache.mark_absent(&commit, &file, is_confirmed)?))
                .await;
        }
        Ok(found)
    }

    async fn look_up(&mut self, file: &str) -> anyhow::Result<Entry> {
        ensure!(is_plain(file), "a part of its name is empty, `.` or `..`");
        if self.commit.is_none() {
            let revision = self.revision.clone();
            self.commit = self.in_cache(move |cache| Ok(cache.commit(&revision))).await?;
        }
        let Some(commit) = self.commit.clone() else { return Ok(Entry::Unknown) };
        let name = file.to_owned();
        let entry = self.in_cache(move |cache| Ok(cache.entry(&commit, &name))).await?;
        if let Entry::Present(_) = entry {
            self.known_file = Some(file.into());
        }
        Ok(entry)
    }

    /// `None` if there is no such file.
    async fn download(&mut self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        let client = self.client().await?;
        let Some(metadata) = self.metadata(&client, file).await? else { return Ok(None) };
        let url = client.url(&self.name, &metadata.commit, file);
        let progress =
            if self.hub.shows_progress { progress_bar(file) } else { ProgressBar::hidden() };
        download(&client, &url, &metadata, &self.cache, progress).await?;
        let (Metadata { commit, etag, .. }, file) = (metadata, file.to_owned());
        self.in_cache(move |cache| cache.link(&commit, &file, &etag)).await.map(Some)
    }

    /// What the server says of `file` in this repository's commit, which the first answer settles.
    async fn metadata(&mut self, client: &Client, file: &str) -> anyhow::Result<Option<Metadata>> {
        if let Some(commit) = self.commit.clone() {
            return self.metadata_at(client, &commit, file).await;
        }
        let revision = self.revision.clone();
        let metadata = match client.ask(&client.url(&self.name, &revision, file)).await? {
            Answer::Found(metadata) => metadata,
            Answer::NoFile => bail!("{revision} has no such file"),
            Answer::NoRevision => bail!("the repository has no revision {revision:?}"),
            Answer::NotFound => return Ok(None),
        };
        let latest = metadata.commit.clone();
        let commit = self.in_cache(move |cache| cache.pin(&revision, &latest)).await?;
        self.commit = Some(commit.clone());
        self.is_served = commit == metadata.commit;
        if self.is_served {
            Ok(Some(metadata))
        } else {
            self.metadata_at(client, &commit, file).await
        }
    }

    async fn metadata_at(
        &mut self,
        client: &Client,
        commit: &str,
        file: &str,
    ) -> anyhow::Result<Option<Metadata>> {
        let url = |file| client.url(&self.name, commit, file);
        let is_ours = |metadata: &Metadata| metadata.commit == commit;
        let answer = client.ask(&url(file)).await?;
        self.is_absence_confirmed = matches!(answer, Answer::NoFile);
        let (is_served, metadata) = match answer {
            Answer::Found(metadata) => (is_ours(&metadata), Some(metadata)),
            Answer::NoFile => (true, None),
            Answer::NoRevision => (false, None),
            Answer::NotFound => match &self.known_file {
                _ if self.is_served => (true, None),
                // If the server has a file of this commit, it is not the commit that it lacks.
                Some(known) => (
                    matches!(client.ask(&url(known)).await?, Answer::Found(it) if is_ours(&it)),
                    None,
                ),
                None => return Ok(None),
            },
        };
        ensure!(is_served, "the server does not have commit {commit}{}", self.how_to_move_on());
        self.is_served = true;
        Ok(metadata)
    }

    /// Advice for when the commit that the cache has recorded will not do.
    fn how_to_move_on(&self) -> String {
        if is_commit(&self.revision) {
            return String::new();
        }
        let (revision, path) = (&self.revision, self.cache.ref_path(&self.revision));
        format!("; to use the latest commit of {revision}, delete {}", path.display())
    }

    async fn client(&mut self) -> anyhow::Result<Arc<Client>> {
        ensure!(
            !self.hub.is_offline,
            "it is not in the cache {}, and downloads are off (HF_HUB_OFFLINE)",
            self.hub.cache.display()
        );
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let hub = self.hub.clone();
        let client = blocking(move || Client::new(&hub)).await?;
        Ok(self.client.insert(Arc::new(client)).clone())
    }

    async fn in_cache<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cache) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let cache = self.cache.clone();
        blocking(move || work(&cache)).await
    }
}

/// The Hub's own rule. A `--` would be confused with the one in the name of the cache's folder.
fn is_repository_name(name: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_-./".contains(it);
    is_plain(name)
        && name.chars().all(is_allowed)
        && name.matches('/').count() <= 1
        && !name.contains("--")
}

/// The file `name` in the folder of `file`.
fn beside(file: &str, name: &str) -> String {
    match file.rsplit_once('/') {
        Some((folder, _)) => format!("{folder}/{name}"),
        None => name.into(),
    }
}
