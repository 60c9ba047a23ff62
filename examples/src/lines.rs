//! The lines of a text of any size, in constant memory.

use std::io::{BufRead, Bytes};

use anyhow::Context;

/// A line is cut off after this many bytes, far more than a sentence model reads.
const LONGEST: usize = 16 << 10;

/// Like [`BufRead::lines`], but it cuts long lines off, ends a line at a lone CR too, and drops a
/// byte-order mark.
#[derive(Debug)]
pub struct Lines<R> {
    bytes: Bytes<R>,
    follows_cr: bool,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    /// The lines of `text`.
    pub fn new(text: R) -> Self {
        Self { bytes: text.bytes(), follows_cr: false, number: 0 }
    }

    fn read_line(&mut self) -> anyhow::Result<Option<String>> {
        self.number += 1;
        let (mut line, mut is_cut, mut is_ended) = (Vec::new(), false, false);
        while !is_ended && let Some(byte) = self.bytes.next().transpose()? {
            let follows_cr = std::mem::replace(&mut self.follows_cr, byte == b'\r');
            // Only at the start of a character, so that what is kept stays valid.
            is_cut |= line.len() >= LONGEST && (byte & 0xc0 != 0x80 || line.len() > LONGEST + 3);
            match byte {
                b'\n' if follows_cr => {}
                b'\n' | b'\r' => is_ended = true,
                _ if is_cut => {}
                _ => line.push(byte),
            }
        }
        let line =
            str::from_utf8(&line).with_context(|| format!("line {} is not UTF-8", self.number))?;
        let line = line.trim_start_matches('\u{feff}');
        Ok((is_ended || !line.is_empty()).then(|| line.to_owned()))
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = anyhow::Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_line().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &[u8]) -> anyhow::Result<Vec<String>> {
        Lines::new(text).collect()
    }

    #[test]
    fn a_byte_order_mark_and_line_endings_make_no_difference() {
        for text in ["a\n\nb\n", "a\n\nb", "\u{feff}a\r\n\r\nb\r\n", "a\r\rb\r"] {
            assert_eq!(lines(text.as_bytes()).unwrap(), ["a", "", "b"], "{text:?}");
        }
        assert!(lines("\u{feff}".as_bytes()).unwrap().is_empty());
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let text = format!("{}\nnext", "€".repeat(LONGEST));
        assert_eq!(lines(text.as_bytes()).unwrap(), [&"€".repeat(LONGEST.div_ceil(3)), "next"]);
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        assert_eq!(lines(b"tea\ncaf\xe9\n").unwrap_err().to_string(), "line 2 is not UTF-8");
    }
}
