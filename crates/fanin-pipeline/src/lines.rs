//! The lines of a text of any size, in constant memory.

use std::io::{BufRead, Bytes};

use anyhow::{Context, ensure};

/// Like [`BufRead::lines`], but a lone CR ends a line too, a byte-order mark is dropped, and a line is bounded.
///
/// A line that is not UTF-8 text, or is over 16 MiB, is one error, and the next line follows. An error of the
/// reader is the last item.
#[derive(Debug)]
pub struct Lines<R> {
    /// `None` once it has ended or failed.
    bytes: Option<Bytes<R>>,
    follows_cr: bool,
    number: u64,
    longest: usize,
    may_cut: bool,
}

impl<R: BufRead> Lines<R> {
    /// The lines of `text`.
    pub fn new(text: R) -> Self {
        Self {
            bytes: Some(text.bytes()),
            follows_cr: false,
            number: 0,
            longest: 16 << 20,
            may_cut: false,
        }
    }

    /// Cuts a line off at the first character after `bytes`, in place of failing.
    #[must_use]
    pub fn cut_at(self, bytes: usize) -> Self {
        Self { longest: bytes, may_cut: true, ..self }
    }

    fn next_byte(&mut self) -> std::io::Result<Option<u8>> {
        let byte = self.bytes.as_mut().and_then(Iterator::next).transpose();
        self.bytes.take_if(|_| !matches!(byte, Ok(Some(_))));
        byte
    }

    fn read_line(&mut self) -> anyhow::Result<Option<String>> {
        self.number += 1;
        let (mut line, mut is_cut, mut is_ended) = (Vec::new(), false, false);
        while !is_ended && let Some(byte) = self.next_byte()? {
            let follows_cr = std::mem::replace(&mut self.follows_cr, byte == b'\r');
            // Only at the start of a character, so that what is kept stays valid.
            is_cut |= line.len() >= self.longest
                && !b"\r\n".contains(&byte)
                && (byte & 0xc0 != 0x80 || line.len() > self.longest + 3);
            match byte {
                b'\n' if follows_cr => {}
                b'\n' | b'\r' => is_ended = true,
                _ if is_cut => {}
                _ => line.push(byte),
            }
        }
        let Self { number, longest, may_cut, .. } = *self;
        ensure!(may_cut || !is_cut, "line {number} is over {longest} bytes");
        // UTF-16 is full of NULs, and often valid as UTF-8.
        let line = str::from_utf8(&line).ok().filter(|line| !line.contains('\0'));
        let line = line.with_context(|| format!("line {number} is not UTF-8"))?;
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
        let cut: anyhow::Result<Vec<_>> = Lines::new("€€€\nnext".as_bytes()).cut_at(4).collect();
        assert_eq!(cut.unwrap(), ["€€", "next"]);
        let mut strict = Lines { longest: 4, ..Lines::new("12345\n1234\n".as_bytes()) };
        assert_eq!(strict.next().unwrap().unwrap_err().to_string(), "line 1 is over 4 bytes");
        assert_eq!(strict.next().unwrap().unwrap(), "1234");
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        assert_eq!(lines(b"tea\ncaf\xe9\n").unwrap_err().to_string(), "line 2 is not UTF-8");
        assert_eq!(lines(b"t\0\n\0").unwrap_err().to_string(), "line 1 is not UTF-8");
    }
}
