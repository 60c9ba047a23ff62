//! What a model needs around it: pipeline files, ready-made steps, downloads, and array files.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokenizers` | `steps::tokenize` |
//! | `hub` | `hub`: files from the Hugging Face Hub |
//! | `npy` | `npy`: NumPy's `.npy` and `.npz` files |
//! | `ort` | The [engines](Engine) `ort` and `ort-cuda` |
//! | `remote` | The device kind and the step `remote`, for servers of the Open Inference Protocol |
//! | `cuda` | The engine `cuda` |

#![forbid(unsafe_code)]

mod draft;
mod engine;
mod file;
#[cfg(feature = "hub")]
pub mod hub;
mod lines;
#[cfg(feature = "npy")]
pub mod npy;
pub mod steps;

use std::path::PathBuf;

pub use draft::Draft;
pub use engine::Engine;
pub use file::{Pipeline, Registry, Settings, load, write_partition};
pub use lines::Lines;

const HUB_PREFIX: &str = "hf:";

/// The local path of a file that is given as a path or as `hf:OWNER/REPO/FILE`, which needs the feature `hub`.
///
/// # Errors
/// If it is not in the Hugging Face cache and cannot be downloaded.
pub async fn locate(name: impl Into<PathBuf>) -> anyhow::Result<PathBuf> {
    let name = name.into();
    let Some(remote) = name.to_str().and_then(|name| name.strip_prefix(HUB_PREFIX)) else {
        return Ok(name);
    };
    // The cache is a tree of folders with these names.
    let is_plain = remote.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part));
    match remote.match_indices('/').nth(1).filter(|_| is_plain) {
        #[cfg(feature = "hub")]
        Some((at, _)) => hub::fetch(&remote[..at], &remote[at + 1..]).await,
        #[cfg(not(feature = "hub"))]
        Some(_) => {
            anyhow::bail!("{name:?} needs the feature `hub`, which this program was built without")
        }
        None => anyhow::bail!("expected hf:OWNER/REPO/FILE, not {name:?}"),
    }
}
