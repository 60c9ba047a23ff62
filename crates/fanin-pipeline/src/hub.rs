//! Files from the Hugging Face Hub, kept in its usual cache.

use std::path::PathBuf;

use anyhow::Context;
use hf_hub::HFClient;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// The local path of `file` in the model repository `owner/name`.
///
/// A file in the cache is used without asking the Hub. Any other is downloaded, with a progress bar
/// if stderr is a terminal. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_TOKEN` work as they do
/// for Hugging Face's own tools.
///
/// # Errors
/// If the file is not cached and cannot be downloaded.
pub async fn fetch(repository: &str, file: &str) -> anyhow::Result<PathBuf> {
    let fetch = async {
        let (owner, name) = hf_hub::split_id(repository);
        let repository = HFClient::new()?.model(owner, name);
        let download = || repository.download_file().filename(file);
        match download().local_files_only(true).send().await {
            Ok(cached) => Ok(cached),
            Err(_) => download().progress(Bar::new(file)).send().await,
        }
    };
    fetch.await.with_context(|| format!("cannot download {file} from {repository}"))
}

/// Hidden until the size is known.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        Self(
            ProgressBar::hidden()
                .with_style(style.expect("the template is valid"))
                .with_message(file.to_owned()),
        )
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                self.0.set_draw_target(ProgressDrawTarget::stderr());
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            DownloadEvent::Complete => self.0.finish(),
        }
    }
}
