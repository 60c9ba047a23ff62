use std::path::PathBuf;

pub(crate) const HUB_PREFIX: &str = "hf:";

/// The local path of a file that is given as a path or as `hf:OWNER/REPO/FILE`, which needs the feature `hub`.
///
/// # Errors
/// If it is not in the Hugging Face cache and cannot be downloaded.
///
/// # Panics
/// For a download, outside a Tokio runtime with timers and I/O.
///
/// # Cancel safety
/// Dropping the future stops a download, and leaves no broken file in the cache.
pub async fn locate(name: impl Into<PathBuf>) -> anyhow::Result<PathBuf> {
    let name = name.into();
    let Some(remote) = name.to_str().and_then(|name| name.strip_prefix(HUB_PREFIX)) else {
        return Ok(name);
    };
    match remote.match_indices('/').nth(1).filter(|_| is_plain(remote)) {
        #[cfg(feature = "hub")]
        Some((at, _)) => crate::hub::fetch(&remote[..at], &remote[at + 1..]).await,
        #[cfg(not(feature = "hub"))]
        Some(_) => {
            anyhow::bail!("{name:?} needs the feature `hub`, which this program was built without")
        }
        None => anyhow::bail!("expected hf:OWNER/REPO/FILE, not {name:?}"),
    }
}

/// Whether `name` stays inside the cache, which is a tree of folders with such names.
pub(crate) fn is_plain(name: &str) -> bool {
    name.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part))
}
