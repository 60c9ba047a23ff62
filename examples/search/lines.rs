//! The lines that the examples on search look through.

use std::path::Path;

use anyhow::{Context, ensure};

/// Those of a UTF-8 `file` that are not blank, or else the built-in notes on fanin.
pub fn read_lines(file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    let Some(path) = file else { return Ok(lines(include_str!("notes.txt"))) };
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = lines(&text);
    ensure!(!lines.is_empty(), "{} has no text", path.display());
    Ok(lines)
}

fn lines(text: &str) -> Vec<String> {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    lines.map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect()
}

#[test]
fn a_byte_order_mark_blank_lines_and_line_endings_make_no_difference() {
    assert_eq!(lines("\u{feff}one\r\n\r\n two \rthree\n"), ["one", "two", "three"]);
}
