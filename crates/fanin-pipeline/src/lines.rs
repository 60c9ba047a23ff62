//! The lines of a text of any size, in constant memory.

use std::io::{self, BufRead};

use anyhow::{Context, ensure};

/// A reader's buffer may be the whole text.
const LONGEST_PIECE: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Like [`BufRead::lines`], but a lone CR ends a line too, a byte-order mark is dropped, and a line is bounded.
///
/// A line that is not UTF-8 text, or is over 16 MiB, is one error, and the next line follows. An error of the
/// reader is the last item, and the only one that [is](anyhow::Error::is) an [`io::Error`].
#[derive(Debug)]
pub struct Lines<R> {
    /// `None` once it has ended or failed.
    text: Option<R>,
    is_in_line: bool,
    follows_cr: bool,
    number: u64,
    longest: usize,
    may_cut: bool,
}

impl<R: BufRead> Lines<R> {
    /// The lines of `text`.
    pub fn new(text: R) -> Self {
        Self {
            text: Some(text),
            is_in_line: false,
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

    /// Appends what is buffered of the current line.
    fn read_piece(&mut self, line: &mut Vec<u8>) -> io::Result<()> {
        self.is_in_line = false;
        let Some(mut text) = self.text.take() else { return Ok(()) };
        let buffer = match text.fill_buf() {
            Ok([]) => return Ok(()),
            Ok(buffer) => &buffer[..buffer.len().min(LONGEST_PIECE)],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                (self.text, self.is_in_line) = (Some(text), true);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let start = usize::from(self.follows_cr && buffer[0] == b'\n');
        let end = memchr::memchr2(b'\n', b'\r', &buffer[start..]).map(|at| start + at);
        line.extend_from_slice(&buffer[start..end.unwrap_or(buffer.len())]);
        self.follows_cr = end.is_some_and(|end| buffer[end] == b'\r');
        let used = end.map_or(buffer.len(), |end| end + 1);
        text.consume(used);
        (self.text, self.is_in_line) = (Some(text), end.is_none());
        Ok(())
    }

    fn read_line(&mut self) -> anyhow::Result<Option<String>> {
        let mut line = Vec::new();
        // The rest of a long line is skipped only now, as it may never end.
        while self.is_in_line {
            self.read_piece(&mut line)?;
            line.clear();
        }
        self.number += 1;
        let Self { number, longest, may_cut, .. } = *self;
        let last_cut = longest.saturating_add(char::MAX_LEN_UTF8 - 1);
        self.read_piece(&mut line)?;
        while self.is_in_line && line.len() <= last_cut.saturating_add(BYTE_ORDER_MARK.len()) {
            self.read_piece(&mut line)?;
        }
        // On any line, as files are joined with `cat`.
        let mut line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        if line.len() > longest {
            ensure!(may_cut, "line {number} is over {longest} bytes");
            let starts_character = |&at: &usize| line.get(at).is_none_or(|it| it & 0xc0 != 0x80);
            line = &line[..(longest..last_cut).find(starts_character).unwrap_or(last_cut)];
        }
        let line =
            str::from_utf8(line).ok().with_context(|| format!("line {number} is not UTF-8"))?;
        // UTF-16 is often valid as UTF-8.
        ensure!(
            !line.contains('\0'),
            "line {number} has a NUL character, as a binary file or one in UTF-16 has"
        );
        Ok((self.text.is_some() || !line.is_empty()).then(|| line.to_owned()))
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
    fn a_line_without_an_end_is_refused_or_cut() {
        let endless = || Lines::new(io::BufReader::new(io::repeat(b'a')));
        let error = endless().next().unwrap().unwrap_err();
        assert_eq!(error.to_string(), "line 1 is over 16777216 bytes");
        assert_eq!(endless().cut_at(3).next().unwrap().unwrap(), "aaa");
    }

    #[test]
    fn the_size_of_the_buffer_makes_no_difference() {
        let text = "\u{feff}abcde\r\n\r\n€€€€€\r\n😀😀😀\r\rb\n\nlast line".as_bytes();
        for size in 1..=text.len() {
            let lines = Lines::new(io::BufReader::with_capacity(size, text)).cut_at(5);
            let lines: Vec<_> = lines.map(Result::unwrap).collect();
            assert_eq!(lines, ["abcde", "", "€€", "😀😀", "", "b", "", "last "], "{size}");
        }
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        assert_eq!(lines(b"tea\ncaf\xe9\n").unwrap_err().to_string(), "line 2 is not UTF-8");
        assert!(lines(b"t\0\n\0").unwrap_err().to_string().starts_with("line 1 has a NUL"));
    }
}
