//! Files from the Hugging Face Hub, kept in the cache that Python's `huggingface_hub` uses.
//!
//! ```no_run
//! # async fn download() -> anyhow::Result<()> {
//! let model = fanin_models::hub::fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").await?;
//! # Ok(()) }
//! ```
//!
//! [`fetch`] takes its options from the environment. [`Hub`] sets them in code.

mod cache;
mod client;
mod download;
mod options;
mod repository;

use std::path::PathBuf;

pub use options::Hub;
pub use repository::Repository;

/// The local path of `file` in the model repository `OWNER/REPO` or `OWNER/REPO@REVISION`.
///
/// This is [`Repository::fetch`] with the options of [`Hub::from_env`].
///
/// # Errors
/// If the file, or one that belongs with it, is not cached and cannot be downloaded.
///
/// # Panics
/// Outside a Tokio runtime. A download also needs its timers and I/O.
///
/// # Cancel safety
/// Dropping the future stops the download, and leaves no broken file in the cache.
pub async fn fetch(repository: &str, file: &str) -> anyhow::Result<PathBuf> {
    Hub::from_env()?.repository(repository)?.fetch(file).await
}

/// Keeps `work` on files off the runtime's workers.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
