//! Tokenising only as much of a text as is needed.
//!
//! The library takes a string whole, and over a hundred bytes of memory for each of its bytes. So a reader gives it
//! an excerpt from the end of the text that is kept, and takes the tokens that are [settled](super::seams). If
//! more are needed the excerpt grows, and once it is large it drops its start. Long runs that give no tokens of
//! their own are left out of it.
//!
//! Tokens are in the order of reading here: from the last to the first, if a text is cut on its left.

use fanin::{Error, ErrorKind};
use tokenizers::{ModelWrapper, Token};

use super::excerpt::Excerpt;
use super::file::TokenizerFile;
use super::filler::Filler;
use super::seams::Kind;
use super::{MayProceed, Side};

/// A generous guess, so that the first excerpt is usually the last.
const BYTES_PER_TOKEN: usize = 6;
/// A short text is tokenised on the runtime's own worker, so it is never searched for seams, which can be slow.
const SMALLEST_EXCERPT: usize = 256;
/// An excerpt of this size drops its start, if it can.
const LARGE_EXCERPT: usize = 8 << 10;
/// Bounds the memory and the time between two looks at whether the run has ended.
const LARGEST_EXCERPT: usize = 1 << 20;
/// What the library takes for a token that is kept, and at most for each byte of an excerpt.
pub(super) const MEMORY_PER_TOKEN: usize = 400;
/// Text with more bytes than this for each token is searched for filler.
const SPARSE: usize = 32;
/// How many bytes are tested for filler at a time, on top of a margin's worth.
const BLOCK: usize = 512;
/// How many tokens of a long run do the work of a margin.
const LONG_MARGIN: usize = 2048;

/// A token, and the number of its word in the excerpt.
struct Piece {
    token: Token,
    word: Option<u32>,
}

/// Counts the tokens of one text from the end that is kept, and keeps the first of them.
pub(super) struct Reader<'a> {
    file: &'a TokenizerFile,
    text: &'a str,
    /// The end that is dropped, and so the one that it reads towards.
    heading: Side,
    needs_offsets: bool,
    may_proceed: MayProceed<'a>,

    excerpt: Excerpt<'a>,
    /// How many of the excerpt's tokens have been counted.
    taken: usize,
    is_sparse: bool,

    kept: Vec<Token>,
    room: usize,
    count: usize,
    is_counted: bool,
}

impl<'a> Reader<'a> {
    /// A reader that keeps at most `room` tokens, and drops those on the side `heading`.
    pub(super) fn new(
        file: &'a TokenizerFile,
        text: &'a str,
        room: usize,
        heading: Side,
        needs_offsets: bool,
        may_proceed: MayProceed<'a>,
    ) -> Self {
        Self {
            file,
            text,
            heading,
            needs_offsets,
            may_proceed,
            excerpt: Excerpt::new(text, heading),
            taken: 0,
            is_sparse: false,
            kept: Vec::new(),
            room,
            count: 0,
            is_counted: false,
        }
    }

    /// How many tokens it has seen so far.
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Whether it has seen all of the text's tokens.
    pub(super) fn is_counted(&self) -> bool {
        self.is_counted
    }

    /// How many tokens the text has, or `most` if that is fewer.
    pub(super) fn count_up_to(&mut self, most: usize) -> fanin::Result<usize> {
        while self.count < most && !self.is_counted {
            self.grow(most - self.count)?;
            (self.may_proceed)(MEMORY_PER_TOKEN * (self.kept.len() + self.excerpt.len()))?;
            self.take_settled()?;
        }
        Ok(self.count.min(most))
    }

    /// The first `count` tokens that it has read, in the text's order.
    pub(super) fn finish(mut self, count: usize) -> Vec<Token> {
        self.kept.truncate(count);
        if self.heading == Side::Left {
            self.kept.reverse();
        }
        self.kept
    }

    fn grow(&mut self, wanted_tokens: usize) -> fanin::Result<()> {
        let (seams, size) = (&self.file.seams, self.excerpt.len());
        if !seams.is_local && self.text.len() <= LARGEST_EXCERPT {
            self.excerpt.read(self.text.len());
            return Ok(());
        }
        if !seams.is_local || size >= LARGEST_EXCERPT {
            let message = format!(
                "the text has over 1 MiB that {} cannot divide, such as one giant word; shorten it",
                self.file.path.display()
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let guess = wanted_tokens.saturating_add(seams.margin).saturating_mul(BYTES_PER_TOKEN);
        // At least doubling keeps the work of reading the start again in proportion.
        let target =
            (size + guess.clamp(SMALLEST_EXCERPT, LARGE_EXCERPT).max(size)).min(LARGEST_EXCERPT);
        if !self.is_sparse {
            self.excerpt.read(target - size);
            return Ok(());
        }
        while self.excerpt.len() < target && !self.excerpt.reaches_end() {
            let block = self.excerpt.read(self.block());
            if let Some(filler) = Filler::of(block, self.file)? {
                self.excerpt.skip(filler.next_run(&self.excerpt), self.block());
            }
        }
        Ok(())
    }

    fn block(&self) -> usize {
        BLOCK + self.file.seams.margin
    }

    fn take_settled(&mut self) -> fanin::Result<()> {
        if self.excerpt.reaches_end() {
            let pieces = self.encode(&self.excerpt, self.needs_offsets)?;
            self.take(pieces);
            self.is_counted = true;
            return Ok(());
        }
        let mut pieces = self.encode(&self.excerpt, true)?;
        self.is_sparse = pieces.len() < self.excerpt.len() / SPARSE;
        match self.seam_before_margin(&pieces).filter(|&seam| seam > self.taken) {
            Some(seam) => {
                let shorter = self.without_start(&pieces, seam)?;
                pieces.truncate(seam);
                self.take(pieces);
                if let Some((excerpt, taken)) = shorter {
                    (self.excerpt, self.taken) = (excerpt, taken);
                }
            }
            None if pieces.len() > self.taken + LONG_MARGIN => {
                let settled = self.settled_in_long_run(pieces.len())?;
                self.take(settled);
            }
            None => {}
        }
        Ok(())
    }

    /// Counts those of the excerpt's first `pieces` that are new.
    fn take(&mut self, pieces: Vec<Piece>) {
        let new = pieces.into_iter().skip(self.taken);
        self.taken += new.len();
        self.count += new.len();
        self.kept.extend(new.take(self.room - self.kept.len()).map(|piece| piece.token));
    }

    fn encode(&self, excerpt: &Excerpt<'_>, has_details: bool) -> fanin::Result<Vec<Piece>> {
        let (text, locate) = (excerpt.text(), excerpt.locator());
        let encoding =
            if has_details { self.file.encode(&text)? } else { self.file.encode_ids(&text)? };
        let piece = |index: usize| {
            let (id, spelling) = (encoding.get_ids()[index], encoding.get_tokens()[index].clone());
            let token = Token::new(id, spelling, locate(encoding.get_offsets()[index]));
            Piece { token, word: encoding.get_word_ids()[index] }
        };
        Ok(match self.heading {
            Side::Right => (0..encoding.len()).map(piece).collect(),
            Side::Left => (0..encoding.len()).rev().map(piece).collect(),
        })
    }

    /// How many of `pieces` come before the last seam that a margin follows.
    fn seam_before_margin(&self, pieces: &[Piece]) -> Option<usize> {
        let mut solid = (0..pieces.len()).rev().filter(|&at| self.kind(&pieces[at]) == Kind::Solid);
        let margin_start = solid.nth(self.file.seams.margin - 1)?;
        self.last_seam(&pieces[..=margin_start])
    }

    /// How many of `pieces` come before the last seam between two of them.
    fn last_seam(&self, pieces: &[Piece]) -> Option<usize> {
        let is_seam = |[earlier, later]: &[Piece; 2]| {
            let (left, right) = match self.heading {
                Side::Right => (&earlier.token, &later.token),
                Side::Left => (&later.token, &earlier.token),
            };
            // Several tokens can come from one character.
            left.offsets.1 <= right.offsets.0
                && (earlier.word != later.word
                    || self.file.seams.divides_word(self.file.plain.get_model(), left, right))
        };
        pieces.array_windows().rposition(is_seam).map(|index| index + 1)
    }

    fn kind(&self, piece: &Piece) -> Kind {
        self.file.seams.kind(&piece.token, self.text)
    }

    /// For a large excerpt, a shorter one that gives the same tokens from `seam` on, and how many it gives
    /// before those. It starts a margin earlier, as tokenizers treat a text's first word differently.
    fn without_start(
        &self,
        pieces: &[Piece],
        seam: usize,
    ) -> fanin::Result<Option<(Excerpt<'a>, usize)>> {
        if self.excerpt.len() < LARGE_EXCERPT {
            return Ok(None);
        }
        let Some(start) = self.seam_before_margin(&pieces[..seam]) else { return Ok(None) };
        let mut shorter = self.excerpt.clone();
        shorter.start_at(&pieces[start].token);
        let (again, rest) = (self.encode(&shorter, true)?, &pieces[seam..]);
        let agrees = |&before: &usize| {
            again[before..].iter().zip(rest).all(|(new, old)| new.token.id == old.token.id)
        };
        Ok(again.len().checked_sub(rest.len()).filter(agrees).map(|before| (shorter, before)))
    }

    /// The excerpt's settled tokens, when it ends in thousands that have no seam or are not solid. `count` is how
    /// many it has in all.
    fn settled_in_long_run(&self, count: usize) -> fanin::Result<Vec<Piece>> {
        // What is at the far end of white space decides whether it gives tokens at all.
        let mut ahead = self.excerpt.clone();
        ahead.read(self.block());
        ahead.skip(ahead.run(char::is_whitespace, |_| true), 0);
        ahead.read(self.block());
        let mut pieces = self.encode(&ahead, true)?;
        let margin_start = pieces.len().min(count).saturating_sub(LONG_MARGIN);

        let is_chained = |piece| self.kind(piece) == Kind::Chained;
        let settled = match (self.heading, self.file.plain.get_model()) {
            // Pairs are merged by rank and from the left. To reach one token further left, a change needs one
            // more merge of a later rank, and no vocabulary has thousands that fit together so.
            (Side::Right, ModelWrapper::BPE(_)) => Some(margin_start),
            (Side::Left, _) if pieces[margin_start..].iter().any(is_chained) => None,
            _ => self.last_seam(&pieces[..margin_start]),
        };
        pieces.truncate(settled.unwrap_or(0));
        Ok(pieces)
    }
}
