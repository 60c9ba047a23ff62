//! Bringing one blob into the cache, over as many connections as it takes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Response, StatusCode, Url};

use super::blocking;
use super::cache::{Blob, Cache};
use super::client::{self, Client, Metadata, Transient};

/// A thread that waited for the lock could not be cancelled, so the lock is polled.
const LOCK_POLL: Duration = Duration::from_millis(100);

/// Downloads the blob of the file at `url`, unless the cache has it or another process brings it first.
pub(super) async fn download(
    client: &Client,
    url: &Url,
    metadata: &Metadata,
    cache: &Cache,
    progress: ProgressBar,
) -> anyhow::Result<()> {
    let (blob, size) = (Arc::new(lock(cache, &metadata.etag).await?), metadata.size);
    let mut download = Download { client, url, blob, size, received: 0, progress };
    if download.on_disk(move |blob| Ok(blob.is_whole(size))).await? {
        return Ok(());
    }
    download.received = download.on_disk(|blob| Ok(blob.received())).await?;
    // Unless the size is known, there is no telling whether an earlier download left anything to ask for.
    if size.is_none_or(|size| download.received > size) {
        download.restart().await?;
    }
    let is_resumed = download.received > 0;
    download.complete().await?;
    // What an earlier process left can have holes, as after a power cut.
    if is_resumed && download.on_disk(Blob::is_corrupt).await? {
        download.restart().await?;
        download.complete().await?;
    }
    download.on_disk(Blob::finish).await
}

pub(super) fn progress_bar(file: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    ProgressBar::no_length()
        .with_style(style.expect("the template is valid"))
        .with_message(file.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

async fn lock(cache: &Cache, etag: &str) -> anyhow::Result<Blob> {
    loop {
        let (cache, etag) = (cache.clone(), etag.to_owned());
        match blocking(move || cache.try_lock(&etag)).await? {
            Some(blob) => return Ok(blob),
            None => tokio::time::sleep(LOCK_POLL).await,
        }
    }
}

struct Download<'a> {
    client: &'a Client,
    url: &'a Url,
    blob: Arc<Blob>,
    size: Option<u64>,
    received: u64,
    progress: ProgressBar,
}

impl Download<'_> {
    async fn complete(&mut self) -> anyhow::Result<()> {
        let (mut backoff, mut furthest) = (self.client.backoff(), self.received);
        while self.size != Some(self.received) {
            let Err(error) = self.receive().await else { break };
            // Only new bytes earn more tries: a server that ignores ranges sends the same ones each time.
            if self.received > furthest {
                (backoff, furthest) = (self.client.backoff(), self.received);
            }
            backoff.pause_or_fail(error).await?;
        }
        Ok(())
    }

    /// Asks for the rest of the file, and succeeds only if all of it arrives.
    async fn receive(&mut self) -> anyhow::Result<()> {
        let mut response = self.client.get(self.url, self.received).await?;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let Some((_, size)) = range(&response).filter(|&(start, _)| start == self.received)
            else {
                self.restart().await?;
                bail!(Transient::new("the server sent another range than was asked for".into()));
            };
            self.size = self.size.or(size);
        } else {
            self.restart().await?;
            self.size = self.size.or(response.content_length());
        }
        // A chunked body marks its own end.
        ensure!(
            self.size.is_some() || client::text(&response, "transfer-encoding") == Some("chunked"),
            "the server does not give the file's size, so a broken download would pass for a whole one"
        );
        if let Some(size) = self.size {
            self.progress.set_length(size);
        }

        let server = response.url().clone();
        loop {
            let next = async { response.chunk().await.map_err(|it| client::broken(&server, it)) };
            let Some(chunk) = client::within(self.client.download_timeout, next).await? else {
                break;
            };
            let received = self.received + chunk.len() as u64;
            if let Some(size) = self.size.filter(|&size| received > size) {
                self.restart().await?;
                bail!("the server sent more than the file's {size} bytes");
            }
            self.on_disk(move |blob| blob.append(&chunk)).await?;
            self.received = received;
            self.progress.set_position(received);
        }
        match self.size {
            Some(size) if self.received < size => {
                bail!(Transient::new(format!("only {} of its {size} bytes arrived", self.received)))
            }
            _ => Ok(()),
        }
    }

    async fn restart(&mut self) -> anyhow::Result<()> {
        self.received = 0;
        self.on_disk(Blob::clear).await
    }

    /// The work shares the blob, and so keeps it locked even if the download is dropped meanwhile.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Blob) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let blob = self.blob.clone();
        blocking(move || work(&blob)).await
    }
}

/// The first byte and the file's size, from `Content-Range: bytes FIRST-LAST/SIZE`.
fn range(response: &Response) -> Option<(u64, Option<u64>)> {
    let range = client::text(response, "content-range")?.strip_prefix("bytes ")?;
    let ((first, _), (_, size)) = (range.split_once('-')?, range.split_once('/')?);
    Some((first.parse().ok()?, size.parse().ok()))
}
