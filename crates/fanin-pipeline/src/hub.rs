//! Files from the Hugging Face Hub, kept in its usual cache.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hf_hub::HFClient;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::Notify;

use crate::locate::is_plain;

/// hf-hub has no time-outs of its own.
const STALL_LIMIT: Duration = Duration::from_secs(300);

/// The local path of `file` in the model repository `owner/name`.
///
/// A file in the cache is used without asking the Hub. Any other is downloaded, with a progress bar
/// if stderr is a terminal. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_TOKEN` work as they do
/// for Hugging Face's own tools.
///
/// # Errors
/// If the file is not cached and cannot be downloaded, or nothing arrives for five minutes.
///
/// # Panics
/// Outside a Tokio runtime with timers and I/O.
///
/// # Cancel safety
/// Dropping the future stops the download, and leaves no broken file in the cache.
pub async fn fetch(repository: &str, file: &str) -> anyhow::Result<PathBuf> {
    let fetch = async { fetch_with(&HFClient::new()?, repository, file).await };
    fetch.await.with_context(|| format!("cannot download {file} from {repository}"))
}

async fn fetch_with(client: &HFClient, repository: &str, file: &str) -> anyhow::Result<PathBuf> {
    ensure!(is_plain(repository) && is_plain(file), "a part of its name is empty, `.` or `..`");
    let (owner, name) = hf_hub::split_id(repository);
    let repository = client.model(owner, name);
    let download = || repository.download_file().filename(file);
    let cached = || download().local_files_only(true).send();
    if let Ok(path) = cached().await {
        return Ok(path);
    }
    // hf-hub would let a second download replace the file while the first one's caller reads it.
    let _only_one =
        lock(client.cache_dir().join(".locks"), format!("fanin--{owner}--{name}.lock")).await?;
    if let Ok(path) = cached().await {
        return Ok(path);
    }
    let progress = Arc::new(Progress::show(file));
    tokio::select! {
        path = download().progress(progress.clone()).send() => Ok(path?),
        () = progress.stalled() => bail!("nothing arrived for {STALL_LIMIT:?}"),
    }
}

/// Against other processes too, until the file is closed.
async fn lock(folder: PathBuf, name: String) -> anyhow::Result<File> {
    let locking = move || {
        std::fs::create_dir_all(&folder)?;
        let file = File::create(folder.join(name))?;
        file.lock().map(|()| file)
    };
    tokio::task::spawn_blocking(locking).await?.context("cannot lock the cache")
}

struct Progress {
    bar: ProgressBar,
    advanced: Notify,
}

impl Progress {
    fn show(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::no_length()
            .with_style(style.expect("the template is valid"))
            .with_message(file.to_owned())
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Self { bar, advanced: Notify::new() }
    }

    fn reach(&self, bytes: u64) {
        if bytes != self.bar.position() {
            self.bar.set_position(bytes);
            self.advanced.notify_one();
        }
    }

    async fn stalled(&self) {
        while tokio::time::timeout(STALL_LIMIT, self.advanced.notified()).await.is_ok() {}
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.bar.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.reach(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.reach(*bytes_completed)
            }
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_is_an_error() -> anyhow::Result<()> {
    let (silent, cache) = (std::net::TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let endpoint = format!("http://{}", silent.local_addr()?);
    let client =
        HFClient::builder().endpoint(endpoint).token("none").cache_dir(cache.path()).build()?;
    let error = fetch_with(&client, "owner/name", "file").await.unwrap_err();
    assert_eq!(error.to_string(), "nothing arrived for 300s");
    Ok(())
}

#[tokio::test]
async fn a_name_cannot_leave_the_cache() -> anyhow::Result<()> {
    let (unused, cache) = (std::net::TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let endpoint = format!("http://{}", unused.local_addr()?);
    let client = HFClient::builder().endpoint(endpoint).cache_dir(cache.path()).build()?;
    for (repository, file) in
        [("owner/name", "../file"), ("../name", "file"), ("owner/name", "/file")]
    {
        let error = fetch_with(&client, repository, file).await.unwrap_err();
        assert_eq!(error.to_string(), "a part of its name is empty, `.` or `..`");
    }
    Ok(())
}
