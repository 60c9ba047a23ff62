//! A file's header, checked before npyz parses it.

use std::io::Read;
use std::panic::catch_unwind;

use anyhow::{Context, anyhow, ensure};
use npyz::NpyHeader;

/// NumPy's own limit.
const LONGEST: usize = 10_000;
pub(super) const OVERFLOW: &str = "the size of its shape overflows";
const INVALID: &str = "it has no valid header";

/// Also returns its length.
pub(super) fn read(reader: &mut impl Read) -> anyhow::Result<(NpyHeader, u64)> {
    let mut bytes = vec![0; 12];
    reader.read_exact(&mut bytes).context(INVALID)?;
    ensure!(!bytes.starts_with(b"PK"), "it is a zip archive, such as a .npz");
    ensure!(bytes.starts_with(b"\x93NUMPY"), INVALID);
    let start = if bytes[6] == 1 { 10 } else { 12 };
    let length = bytes[8..start].iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    ensure!(
        (2..=LONGEST).contains(&length),
        "its header claims {length} bytes, and at most {LONGEST} are read"
    );
    bytes.resize(start + length, 0);
    reader.read_exact(&mut bytes[12..]).context(INVALID)?;

    // A plain array's has one dictionary and one tuple. The parser's time doubles with each level of nesting.
    let text = &mut bytes[start..];
    let brackets = text.iter().filter(|byte| b"({[".contains(byte)).count();
    ensure!(brackets <= 2, "structured arrays, dates and times are not supported");
    // Python 2 wrote `3L` for 3.
    for at in 1..text.len() {
        if text[at] == b'L' && text[at - 1].is_ascii_digit() {
            text[at] = b' ';
        }
    }
    // npyz multiplies the extents unchecked, which panics in a debug build.
    let header =
        catch_unwind(|| NpyHeader::from_reader(bytes.as_slice())).map_err(|_| anyhow!(OVERFLOW))?;
    Ok((header.context(INVALID)?, bytes.len() as u64))
}
