//! Which tokens of an excerpt are sure to be those of the whole text.
//!
//! Cutting a text disturbs its tokens near the cut. Those that are further in are *settled* when both hold:
//!
//! 1. A *seam* follows them: a place that no token can span. That is the end of a word, or a place between two
//!    characters that are neighbours in no token of the vocabulary.
//! 2. A *margin* of solid tokens lies between the seam and the cut, so that the cut did not make the seam. It is
//!    longer than any added token, since half of one is read as ordinary text.
//!
//! A token is not solid if it can carry the cut's effect over any distance: see [`Kind`].

use std::collections::HashSet;
use std::sync::OnceLock;

use serde_json::Value;
use tokenizers::{Model, ModelWrapper, Token};

/// Enough for patterns that look a few characters ahead, and for accents that join the letter before them.
const SHORTEST_MARGIN: usize = 16;

/// What one tokenizer's steps and vocabulary allow.
pub(super) struct Seams {
    /// Whether no step can reach across many words. If one can, no token of an excerpt is ever settled.
    pub(super) is_local: bool,
    /// How many solid tokens a margin has.
    pub(super) margin: usize,
    /// Whether a pattern may count digits off in groups.
    groups_digits: bool,
    /// Characters of literal patterns that can overlap, as `''` does in `'''`.
    chained_characters: Vec<char>,
    /// The added tokens that can overlap, as `xyx` does in `xyxyx`, in lower case and with NULs between them.
    overlapping: String,
    /// Every two characters that are neighbours in some token. Few texts need it, and it is slow to make.
    neighbours: OnceLock<HashSet<(char, char)>>,
}

/// How well a token shields those behind it from a cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Solid,
    /// White space, a whole run of which is dropped or joined according to what is at its end.
    Blank,
    /// Part of a run that is counted off from its start, such as digits in groups of three.
    Chained,
}

impl Seams {
    /// `steps` are the tokenizer's normalizers and pre-tokenizers, as its file writes them.
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, steps: &[&Value]) -> Self {
        let patterns = |kind| steps.iter().filter_map(move |step| step["pattern"][kind].as_str());
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let literals = added.keys().map(String::as_str).chain(patterns("String"));
        Self {
            is_local: patterns("Regex").all(stays_near)
                && steps.iter().all(|step| step["type"] != "FixedLength"),
            margin: SHORTEST_MARGIN + literals.map(str::len).max().unwrap_or(0),
            groups_digits: patterns("Regex").any(|regex| {
                regex.contains(r"\p{N}") || regex.contains(r"\d") || regex.contains("0-9")
            }),
            chained_characters: patterns("String")
                .filter_map(|literal| {
                    literal.chars().next().filter(|&it| literal.matches(it).count() > 1)
                })
                .collect(),
            overlapping: overlapping(added.keys()),
            neighbours: OnceLock::new(),
        }
    }

    /// The kind of `token`, whose offsets are into `text`.
    pub(super) fn kind(&self, token: &Token, text: &str) -> Kind {
        let source = text.get(token.offsets.0..token.offsets.1).unwrap_or_default();
        let is_chained = |it: char| {
            self.groups_digits && it.is_numeric() || self.chained_characters.contains(&it)
        };
        // Normalizers turn further characters into spaces, which SentencePiece then spells as ▁.
        let is_space = |it: char| it.is_whitespace() || it == '▁';
        // Between two such tokens lies a piece of the one that lost.
        let is_overlap = (1..=self.overlapping.len()).contains(&source.len())
            && self.overlapping.contains(&source.to_lowercase());
        if is_overlap || source.chars().any(is_chained) {
            Kind::Chained
        } else if source.chars().all(is_space) || token.value.chars().all(is_space) {
            Kind::Blank
        } else {
            Kind::Solid
        }
    }

    /// Whether two neighbouring tokens of one word are sure to be apart, whatever surrounds them.
    pub(super) fn divides_word(&self, model: &ModelWrapper, left: &Token, right: &Token) -> bool {
        let joins_only_neighbours = match model {
            ModelWrapper::BPE(model) => {
                model.continuing_subword_prefix.as_deref().is_none_or(str::is_empty)
            }
            ModelWrapper::Unigram(_) => true,
            // One more character anywhere can make the whole word unknown.
            ModelWrapper::WordPiece(_) | ModelWrapper::WordLevel(_) => false,
        };
        let neighbours = || {
            let vocabulary = model.get_vocab();
            vocabulary.keys().flat_map(|token| token.chars().zip(token.chars().skip(1))).collect()
        };
        let pair = left.value.chars().next_back().zip(right.value.chars().next());
        joins_only_neighbours
            && pair.is_some_and(|pair| !self.neighbours.get_or_init(neighbours).contains(&pair))
    }
}

/// Those of `tokens` that start with the end of one or end with the start of one.
fn overlapping<'a>(tokens: impl Iterator<Item = &'a String>) -> String {
    fn halves(token: &str) -> impl Iterator<Item = (&str, &str)> {
        token.char_indices().skip(1).map(|(at, _)| token.split_at(at))
    }
    let tokens: Vec<_> = tokens.map(|token| token.to_lowercase()).collect();
    let (starts, ends): (HashSet<_>, HashSet<_>) = tokens.iter().flat_map(|it| halves(it)).unzip();
    let overlaps = |token: &&str| {
        halves(token).any(|(start, end)| ends.contains(start) || starts.contains(end))
    };
    tokens.iter().map(String::as_str).filter(overlaps).collect::<Vec<_>>().join("\0")
}

/// Whether `regex` cannot run on through both spaces and words, as `.*` and `[^>]+` can.
fn stays_near(regex: &str) -> bool {
    let repeats = |rest: &str| rest.starts_with(['*', '+']);
    let is_wildcard = |at: usize| !regex[..at].ends_with('\\') && repeats(&regex[at + 1..]);
    let admits_spaces = |rest: &str| match rest.split_once(']') {
        Some((excluded, rest)) => {
            repeats(rest) && !excluded.contains(r"\s") && !excluded.contains(' ')
        }
        None => true,
    };
    !regex.match_indices('.').any(|(at, _)| is_wildcard(at))
        && !regex.split("[^").skip(1).any(admits_spaces)
}

#[test]
fn only_patterns_that_can_span_a_sentence_reach_far() {
    for regex in [r" {2,}", r"\s+(?!\S)|\.+", r"[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+"] {
        assert!(stays_near(regex), "{regex}");
    }
    for regex in [r"<[^>]*>", r"\(.+?\)"] {
        assert!(!stays_near(regex), "{regex}");
    }
}
