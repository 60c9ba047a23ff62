//! From generated tokens to pieces of text, and to the end of that text.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::tokenizer::TokenBytes;

/// A whole generated text.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// Without the prompt, special tokens or a stop string.
    pub text: String,
    /// Every token that was generated, with the one that ended the text.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// How many tokens the prompt has, after any chat template.
    pub prompt_tokens: usize,
    /// How many of those were in the cache when it started.
    pub cached_tokens: usize,
}

/// Why a text has ended. It is written as OpenAI's API does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// `stop`: the model ended it, or a stop string came.
    Stop,
    /// `length`: it reached `max_tokens`, or the most that a sequence may have.
    Length,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
        })
    }
}

#[derive(Clone)]
pub(crate) struct Transcript {
    vocabulary: Arc<TokenBytes>,
    /// The tokens that end it.
    ends: Vec<u32>,
    stops: Vec<String>,
    drops_first_space: bool,
    pub(super) text: String,
    /// How much of the text has been given out. The rest may be the start of a stop string.
    released: usize,
    /// The start of a character.
    partial: Vec<u8>,
}

impl Transcript {
    /// A text that `is_reply` starts anew, and does not continue its prompt.
    pub(crate) fn new(
        vocabulary: Arc<TokenBytes>,
        ends: Vec<u32>,
        stops: Vec<String>,
        is_reply: bool,
    ) -> Self {
        let (drops_first_space, (text, released, partial)) =
            (is_reply && vocabulary.starts_with_space, Default::default());
        Self { vocabulary, ends, stops, drops_first_space, text, released, partial }
    }

    /// Returns the text that has become certain, which is whole characters and may be empty, and why it ends here if it
    /// does.
    pub(super) fn push(&mut self, token: u32, is_last: bool) -> (String, Option<FinishReason>) {
        let mut finish = is_last.then_some(FinishReason::Length);
        if self.ends.contains(&token) {
            finish = Some(FinishReason::Stop);
        } else if let Some(bytes @ [first, rest @ ..]) =
            self.vocabulary.by_id.get(token as usize).map(Vec::as_slice)
        {
            let drops_it = std::mem::take(&mut self.drops_first_space) && *first == b' ';
            self.partial.extend(if drops_it { rest } else { bytes });
        }
        let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        let may_go_on = str::from_utf8(unfinished).is_err_and(|it| it.error_len().is_none());
        let whole =
            self.partial.len() - if may_go_on && finish.is_none() { unfinished.len() } else { 0 };
        self.text += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());

        let held = &self.text[self.released..];
        let end = if let Some(stop) = self.stops.iter().filter_map(|it| held.find(it)).min() {
            finish = Some(FinishReason::Stop);
            self.text.truncate(self.released + stop);
            self.text.len()
        } else {
            let may_start_stop =
                |&at: &usize| self.stops.iter().any(|it| it.starts_with(&held[at..]));
            let start = held.char_indices().map(|(at, _)| at).find(may_start_stop);
            self.released + start.filter(|_| finish.is_none()).unwrap_or(held.len())
        };
        (self.text[std::mem::replace(&mut self.released, end)..end].into(), finish)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pieces up to the end, when the tokens are spelled so. The empty one ends a text.
    fn pieces(tokens: &[&[u8]], stops: &[&str]) -> (Vec<String>, FinishReason) {
        let by_id = tokens.iter().map(|it| it.to_vec()).collect();
        let ends = (0..).zip(tokens).filter(|(_, it)| it.is_empty()).map(|(id, _)| id).collect();
        let (vocabulary, stops) =
            (TokenBytes { by_id, starts_with_space: true }, stops.iter().map(|&it| it.into()));
        let (mut transcript, mut pieces) =
            (Transcript::new(vocabulary.into(), ends, stops.collect(), true), Vec::new());
        loop {
            let (piece, finish) =
                transcript.push(pieces.len() as u32, pieces.len() + 1 == tokens.len());
            pieces.push(piece);
            if let Some(finish) = finish {
                assert_eq!(pieces.concat(), transcript.text);
                return (pieces, finish);
            }
        }
    }

    #[test]
    fn a_piece_has_whole_characters() {
        let (found, finish) =
            pieces(&[b" a\xf0\x9f", b"\xa6", b"\x80 \xc3", b"\xa9\xff", b"\xe2"], &[]);
        assert_eq!(found, ["a", "", "🦀 ", "é\u{fffd}", "\u{fffd}"]);
        assert_eq!(finish, FinishReason::Length);
    }

    #[test]
    fn a_stop_string_is_found_across_tokens_and_never_shown() {
        let (found, finish) = pieces(&[b"one E", b"N", b"E", b"ND two", b"!"], &["END", "two"]);
        assert_eq!((found.join("|"), finish), ("one ||EN|".into(), FinishReason::Stop));
        let (found, finish) = pieces(&[b"one E", b"N", b"", b"D"], &["END"]);
        assert_eq!((found.join("|"), finish), ("one ||EN".into(), FinishReason::Stop));
    }
}
