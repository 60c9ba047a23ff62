//! Files that are named by a path or by their place on the Hub.

use std::path::{Path, PathBuf};

use crate::cache_path::is_plain;

/// What the name of a file on the Hugging Face Hub starts with.
pub const HUB_PREFIX: &str = "hf:";

/// The local path of a file that is given as a path, as `hf:OWNER/REPO/FILE` or as
/// `hf:OWNER/REPO@REVISION/FILE`. The last two need the feature `hub`, and work as `hub::fetch` does.
///
/// A revision is a branch, a tag, a commit or `refs/pr/N`. Write any other slash in it as `%2F`.
///
/// # Errors
/// If it is not in the Hugging Face cache and cannot be downloaded.
///
/// # Panics
/// For a file on the Hub, outside a Tokio runtime. A download also needs its timers and I/O.
///
/// # Cancel safety
/// Dropping the future stops a download, and leaves no broken file in the cache.
pub async fn locate(name: impl Into<PathBuf>) -> anyhow::Result<PathBuf> {
    let name = name.into();
    let Some(remote) = name.to_str().and_then(|name| name.strip_prefix(HUB_PREFIX)) else {
        return Ok(name);
    };
    match split(remote) {
        #[cfg(feature = "hub")]
        Some((repository, file)) => crate::hub::fetch(repository, file).await,
        #[cfg(not(feature = "hub"))]
        Some(_) => {
            anyhow::bail!("{name:?} needs the feature `hub`, which this program was built without")
        }
        None => anyhow::bail!(
            "expected hf:OWNER/REPO/FILE or hf:OWNER/REPO@REVISION/FILE, not {name:?}"
        ),
    }
}

/// Whether `name` is a folder, or a repository on the Hub and not one of its files. This blocks.
pub fn is_repository(name: &Path) -> bool {
    let remote = name.to_str().and_then(|name| name.strip_prefix(HUB_PREFIX));
    remote.map_or_else(|| name.is_dir(), |remote| is_plain(remote) && split(remote).is_none())
}

/// The repository with its revision, and the file.
fn split(remote: &str) -> Option<(&str, &str)> {
    let mut slashes = remote.match_indices('/').map(|(at, _)| at);
    let mut end = slashes.nth(1).filter(|_| is_plain(remote))?;
    // The revisions that the Hub makes itself, such as `refs/pr/1`, have two slashes.
    let is_the_hubs = ["/pr/", "/convert/"].iter().any(|kind| remote[end..].starts_with(kind));
    if remote[..end].ends_with("@refs") && is_the_hubs {
        end = slashes.nth(1)?;
    }
    Some((&remote[..end], &remote[end + 1..]))
}

#[test]
fn a_name_splits_after_its_revision() {
    for (repository, file) in [
        ("owner/repo", "onnx/model.onnx"),
        ("owner/repo", "logo@2x.png"),
        ("owner/repo@v1.0", "onnx/model.onnx"),
        ("owner/repo@team%2Fbranch", "model.onnx"),
        ("owner/repo@refs/pr/12", "onnx/model.onnx"),
        ("owner/repo@refs", "onnx/model.onnx"),
    ] {
        assert_eq!(split(&format!("{repository}/{file}")), Some((repository, file)));
    }
    for wrong in ["repo/file", "owner/repo/", "owner/repo/../file", "owner/repo@refs/pr/12"] {
        assert_eq!(split(wrong), None, "{wrong}");
    }
}
