//! Names that become paths in the Hugging Face cache.

/// Whether `name` stays inside the cache, which is a tree of folders with such names.
pub(crate) fn is_plain(name: &str) -> bool {
    let names_a_drive = cfg!(windows) && name.contains(':');
    !names_a_drive && name.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part))
}
