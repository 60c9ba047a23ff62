//! From text to a model's inputs, with a Hugging Face `tokenizer.json` and the files beside it.
//!
//! ```no_run
//! use fanin_models::tokenizer::Tokenizer;
//!
//! # fn tokenize() -> anyhow::Result<()> {
//! let tokenizer = Tokenizer::builder("minilm/tokenizer.json")?.max_length(256).build()?;
//! assert_eq!(tokenizer.encode("a cat")?.ids(), [101, 1037, 4937, 102]);
//! let step = tokenizer.program();
//! # Ok(()) }
//! ```

mod builder;
mod config;
mod excerpt;
mod file;
mod filler;
mod overrides;
#[cfg(feature = "tasks")]
mod prompt;
mod reader;
pub(crate) mod rows;
mod seams;
mod step;
mod tokens;
mod version2;
mod vocabulary;

use std::fmt;
use std::sync::Arc;

pub use builder::TokenizerBuilder;
use fanin::{Error, ErrorKind};
use file::TokenizerFile;
#[cfg(feature = "tasks")]
pub(crate) use prompt::TokenBytes;
#[cfg(feature = "test-util")]
pub(crate) use prompt::byte_alphabet;
use reader::Reader;
pub use tokens::Tokens;

/// For a model that names no limit, a text with more tokens is refused, as it could exhaust memory.
pub(crate) const MOST_TOKENS: usize = 1 << 20;
/// How far past the limit a text that is refused is still counted, to tell its length.
const COUNTED_PAST_LIMIT: usize = 1 << 14;

/// A model's tokenizer, which cuts and pads text as the model expects. Cheap to clone.
///
/// It gives the tokens that tokenising a whole text and then cutting them would, but reads only as much of the
/// text as those that it keeps need.
///
/// # Long texts
/// Only the start of a long text is tokenised, or the end if the text is truncated on the left. The
/// tokenizer skips long runs of white space that it would drop, and the rest of a word that is
/// already too long to be in the vocabulary.
///
/// A text is rejected if the tokens to keep depend on over 1 MiB of text that cannot be split. That
/// takes one giant word for a Unigram model such as XLM-R, a giant word or number that is truncated
/// on the left, or a tokenizer whose patterns can span sentences, such as `<[^>]*>`.
#[derive(Clone)]
pub struct Tokenizer {
    file: Arc<TokenizerFile>,
    max_length: Option<usize>,
    truncates: bool,
    truncate_side: Side,
    fixed_length: Option<usize>,
    pad_id: u32,
    pad_side: Side,
    has_offsets: bool,
}

/// An end of a text, or of a row of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// Its start.
    Left,
    /// Its end.
    Right,
}

/// Asked before each excerpt of a text is tokenised, with the bytes of memory that the text may then take. It fails
/// if they are not there, or if nobody wants the result any more.
pub(crate) type MayProceed<'a> = &'a dyn Fn(usize) -> fanin::Result<()>;

impl Tokenizer {
    /// The most tokens that the model takes, its special ones included, if anything says.
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }

    /// The id that rows are padded with.
    pub fn pad_id(&self) -> u32 {
        self.pad_id
    }

    /// How the vocabulary spells the token `id`, if it has one.
    pub fn token(&self, id: u32) -> Option<String> {
        self.file.plain.id_to_token(id)
    }

    /// The tokens of `text`, with the model's special tokens and without padding. This blocks.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the text is too long and may not be cut, or the tokens to keep
    /// depend on over 1 MiB of text that cannot be divided. Any other error is a fault in the tokenizer's file.
    pub fn encode(&self, text: &str) -> fanin::Result<Tokens> {
        self.encode_row(text, None, &|_| Ok(()))
    }

    /// The tokens of two texts as one sequence, such as a query and a document. This blocks.
    ///
    /// If they are too long together, the longer is cut first, and then both alike.
    ///
    /// When both are truncated and an odd token is left, the longer text gets it. Finding the
    /// longer text takes time in proportion to the shorter one, but no extra memory.
    ///
    /// # Errors
    /// As [`Tokenizer::encode`], or if the longest length has no room for a pair's special tokens.
    pub fn encode_pair(&self, first: &str, second: &str) -> fanin::Result<Tokens> {
        self.encode_row(first, Some(second), &|_| Ok(()))
    }

    fn encode_row(
        &self,
        first: &str,
        second: Option<&str>,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<Tokens> {
        let room = self.room(second.is_some())?;
        let truncates = self.truncates && self.max_length.is_some();
        let cut_side = if truncates { self.truncate_side } else { Side::Right };
        let reader =
            |text| Reader::new(&self.file, text, room, cut_side, self.has_offsets, may_proceed);
        let (mut first, mut second) = (reader(first), second.map(reader));

        if !truncates {
            self.check_length(room, &mut first, second.as_mut())?;
        }
        let (first_kept, second_kept) = match &mut second {
            Some(second) => share(room, &mut first, second)?,
            None => (first.count_up_to(room)?, 0),
        };
        let (first, second) = (first.finish(first_kept), second.map(|it| it.finish(second_kept)));
        Ok(Tokens::new(&self.file.add_special_tokens(first, second)?, self.has_offsets))
    }

    /// How many tokens of text fit beside the special ones.
    fn room(&self, is_pair: bool) -> fanin::Result<usize> {
        let (limit, special) = (self.limit(), self.file.special_count(is_pair));
        limit.checked_sub(special).ok_or_else(|| {
            let path = self.file.path.display();
            let message =
                format!("{path}: a length of {limit} has no room for its {special} special tokens");
            Error::new(ErrorKind::InvalidOptions, message)
        })
    }

    fn limit(&self) -> usize {
        self.max_length.unwrap_or(MOST_TOKENS)
    }

    fn check_length<'a>(
        &self,
        room: usize,
        first: &mut Reader<'a>,
        second: Option<&mut Reader<'a>>,
    ) -> fanin::Result<()> {
        let what = if second.is_some() { "the pair" } else { "the text" };
        let (mut count, mut is_exact) = (0, true);
        for reader in [Some(first), second].into_iter().flatten() {
            reader.count_up_to(room.saturating_add(COUNTED_PAST_LIMIT))?;
            count += reader.count();
            is_exact &= reader.is_counted();
        }
        if count <= room {
            return Ok(());
        }
        let (limit, about) = (self.limit(), if is_exact { "" } else { "at least " });
        let length = count + (limit - room);
        let advice = match self.max_length {
            Some(_) => "shorten it, or let `truncate` cut it",
            None => "set `max_length`",
        };
        let message =
            format!("{what} has {about}{length} tokens, and the limit is {limit}; {advice}");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

#[cfg(feature = "tasks")]
impl Tokenizer {
    /// The same tokenizer with other rules for a long text, where they are given.
    pub(crate) fn cutting(&self, truncates: Option<bool>, side: Option<Side>) -> Self {
        let truncates = truncates.unwrap_or(self.truncates);
        Self { truncates, truncate_side: side.unwrap_or(self.truncate_side), ..self.clone() }
    }

    pub(crate) fn has_offsets(&self) -> bool {
        self.has_offsets
    }

    /// The same tokenizer for whole texts, with offsets.
    pub(crate) fn without_limit(&self) -> Self {
        Self { max_length: None, has_offsets: true, ..self.clone() }
    }

    /// The part of `text` that its first `tokens` stand for, or all of it if the model would read no more anyway.
    pub(crate) fn start_of<'a>(&self, text: &'a str, tokens: usize) -> fanin::Result<&'a str> {
        if tokens >= self.limit() {
            return Ok(text);
        }
        let max_length = Some(tokens + self.file.special_count(false));
        let cutter =
            Self { max_length, ..self.without_limit().cutting(Some(true), Some(Side::Right)) };
        let kept = cutter.encode(text)?;
        let end = kept.offsets().into_iter().flatten().map(|bytes| bytes.end).max();
        Ok(&text[..text.ceil_char_boundary(end.unwrap_or(0))])
    }

    /// Whether the token `id` goes on with a word, if the vocabulary marks that.
    pub(crate) fn continues_word(&self, id: u32) -> Option<bool> {
        let tokenizers::ModelWrapper::WordPiece(model) = self.file.plain.get_model() else {
            return None;
        };
        Some(self.token(id)?.starts_with(&model.continuing_subword_prefix))
    }
}

/// How many tokens each text of a pair keeps, by Hugging Face's rule `longest_first`.
fn share<'a>(
    room: usize,
    first: &mut Reader<'a>,
    second: &mut Reader<'a>,
) -> fanin::Result<(usize, usize)> {
    let half = room / 2;
    let counts = (first.count_up_to(room)?, second.count_up_to(room)?);
    Ok(match counts {
        (first, second) if first <= half => (first, second.min(room - first)),
        (first, second) if second <= half => (first.min(room - second), second),
        // An odd token goes to the longer text, which takes counting to the end of the shorter.
        _ if room % 2 == 1 && is_longer(first, second)? => (room - half, half),
        _ => (half, room - half),
    })
}

fn is_longer(first: &mut Reader<'_>, second: &mut Reader<'_>) -> fanin::Result<bool> {
    loop {
        let known = second.count();
        if first.count_up_to(known + 1)? <= known {
            return Ok(false);
        }
        let known = first.count();
        if second.count_up_to(known)? < known {
            return Ok(true);
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("path", &self.file.path)
            .field("max_length", &self.max_length)
            .field("fixed_length", &self.fixed_length)
            .field("pad_id", &self.pad_id)
            .finish_non_exhaustive()
    }
}

#[test]
fn a_long_text_is_given_up_when_its_run_ends() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tokenizer.json");
    let model = r#"{"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}"#;
    let file = format!(r#"{{"pre_tokenizer": {{"type": "Whitespace"}}, "model": {model}}}"#);
    std::fs::write(&path, file).unwrap();
    let tokenizer = Tokenizer::builder(path).unwrap().build().unwrap();

    let looks = std::cell::Cell::new(0);
    let ends_at_third_look = |_| match looks.replace(looks.get() + 1) {
        2 => Err(Error::new(ErrorKind::Cancelled, "the run has ended")),
        _ => Ok(()),
    };
    let error = tokenizer.encode_row(&"word ".repeat(100_000), None, &ends_at_third_look);
    assert_eq!((error.unwrap_err().kind(), looks.get()), (ErrorKind::Cancelled, 3));
}
