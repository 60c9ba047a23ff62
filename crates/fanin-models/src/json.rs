//! A model's configuration files.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Context;
use serde_json::Value;

/// Null if there is no such file.
pub(crate) fn read(path: &Path) -> anyhow::Result<Value> {
    let parse = || {
        let text = match read_text(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Value::Null),
            text => text?,
        };
        // Python writes three numbers that JSON does not have.
        let standard =
            || text.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
        anyhow::Ok(serde_json::from_str(&text).or_else(|_| serde_json::from_str(&standard()))?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// A file's text without a byte-order mark, which some editors add and JSON does not allow.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let mut text = std::fs::read_to_string(path)?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
