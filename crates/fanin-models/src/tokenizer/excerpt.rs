//! The part of a text that is tokenised in one go.

use std::borrow::Cow;
use std::ops::Range;

use tokenizers::Token;

use super::Side;

/// A stretch of a text that grows from one end towards the other. It may leave out runs that make no difference.
#[derive(Clone)]
pub(super) struct Excerpt<'a> {
    text: &'a str,
    /// The end that it grows towards.
    heading: Side,
    /// In the text's order.
    parts: Vec<Range<usize>>,
    unread: Range<usize>,
}

impl<'a> Excerpt<'a> {
    pub(super) fn new(text: &'a str, heading: Side) -> Self {
        Self { text, heading, parts: Vec::new(), unread: 0..text.len() }
    }

    /// Its size in bytes.
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(Range::len).sum()
    }

    pub(super) fn reaches_end(&self) -> bool {
        self.unread.is_empty()
    }

    /// Adds about `bytes` of the text, and returns them.
    pub(super) fn read(&mut self, bytes: usize) -> &'a str {
        let part = self.advance(bytes);
        match (self.heading, self.parts.as_mut_slice()) {
            _ if part.is_empty() => {}
            (Side::Right, [.., last]) if last.end == part.start => last.end = part.end,
            (Side::Right, _) => self.parts.push(part.clone()),
            (Side::Left, [first, ..]) if first.start == part.end => first.start = part.start,
            (Side::Left, _) => self.parts.insert(0, part.clone()),
        }
        &self.text[part]
    }

    /// The size of the run of characters that come next and `belong`, up to the last of them that `is_firm`.
    pub(super) fn run(
        &self,
        belongs: impl Fn(char) -> bool,
        is_firm: impl Fn(char) -> bool,
    ) -> usize {
        let (unread, is_loose) = (&self.text[self.unread.clone()], |it| !is_firm(it));
        let run = match self.heading {
            Side::Right => {
                let end = unread.len() - unread.trim_start_matches(belongs).len();
                unread[..end].trim_end_matches(is_loose)
            }
            Side::Left => {
                unread[unread.trim_end_matches(belongs).len()..].trim_start_matches(is_loose)
            }
        };
        run.len()
    }

    /// Passes over the next `bytes`, except for the last `kept` of them, which it adds.
    pub(super) fn skip(&mut self, bytes: usize, kept: usize) {
        let skipped = self.advance(bytes.saturating_sub(kept));
        self.read(bytes - skipped.len());
    }

    /// Takes `bytes` off what is unread, or enough more to end between characters.
    fn advance(&mut self, bytes: usize) -> Range<usize> {
        let (Range { start, end }, bytes) = (self.unread.clone(), bytes.min(self.unread.len()));
        match self.heading {
            Side::Right => {
                self.unread.start = self.text.ceil_char_boundary(start + bytes);
                start..self.unread.start
            }
            Side::Left => {
                self.unread.end = self.text.floor_char_boundary(end - bytes);
                self.unread.end..end
            }
        }
    }

    /// Drops all that was read before `token`, whose offsets are into the text.
    pub(super) fn start_at(&mut self, token: &Token) {
        let kept = match self.heading {
            Side::Right => self.text.floor_char_boundary(token.offsets.0)..self.text.len(),
            Side::Left => 0..self.text.ceil_char_boundary(token.offsets.1),
        };
        self.parts.retain_mut(|part| {
            *part = part.start.max(kept.start)..part.end.min(kept.end);
            part.start < part.end
        });
    }

    pub(super) fn text(&self) -> Cow<'a, str> {
        match self.parts.as_slice() {
            [only] => self.text[only.clone()].into(),
            parts => parts.iter().map(|part| &self.text[part.clone()]).collect(),
        }
    }

    /// A function from offsets into [`Excerpt::text`] to offsets into the whole text.
    pub(super) fn locator(&self) -> impl Fn((usize, usize)) -> (usize, usize) {
        // Where each part starts in the excerpt, and how much further on it is in the text.
        let (mut shifts, mut start) = (Vec::new(), 0);
        for part in &self.parts {
            shifts.push((start, part.start - start));
            start += part.len();
        }
        let shift = move |byte: usize| {
            let passed = &shifts[..shifts.partition_point(|&(start, _)| start <= byte)];
            passed.last().map_or(0, |&(_, shift)| shift)
        };
        move |(start, end)| (start + shift(start), end + shift(end.saturating_sub(1).max(start)))
    }
}
