//! The options that one call may set. They travel as its request's context.

use std::fmt;
use std::str::FromStr;

use fanin::Call;

use crate::tokenizer::Side;

/// Each is `None` unless it is set.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct CallOptions {
    pub(super) truncates: Option<bool>,
    pub(super) truncate_side: Option<Side>,
    pub(super) prompt: Option<Prompt>,
    pub(super) dimensions: Option<usize>,
    pub(super) normalizes: Option<bool>,
    pub(super) text_tokens: Option<usize>,
    pub(super) top_k: Option<usize>,
    pub(super) scoring: Option<Scoring>,
    pub(super) aggregation: Option<Aggregation>,
}

impl CallOptions {
    /// Those of `call`, with these for what it leaves unset.
    pub(super) fn overridden_by(&self, call: &Call) -> Self {
        let Ok(given) = call.context::<Self>() else { return self.clone() };
        Self {
            truncates: given.truncates.or(self.truncates),
            truncate_side: given.truncate_side.or(self.truncate_side),
            prompt: given.prompt.as_ref().or(self.prompt.as_ref()).cloned(),
            dimensions: given.dimensions.or(self.dimensions),
            normalizes: given.normalizes.or(self.normalizes),
            text_tokens: given.text_tokens.or(self.text_tokens),
            top_k: given.top_k.or(self.top_k),
            scoring: given.scoring.or(self.scoring),
            aggregation: given.aggregation.or(self.aggregation),
        }
    }
}

/// What goes before each text that is embedded.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Prompt {
    /// One of the repository's.
    Named(String),
    Text(String),
}

/// How a classifier's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// They add up to 1, for classes that exclude each other.
    Softmax,
    /// Each is from 0 to 1, for classes that do not.
    Sigmoid,
    /// They stay as they are, as for regression.
    Logits,
}

/// How the labels of tokens become entities. The names are those of transformers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregation {
    /// `simple`: each token has its own label, so an entity may be a part of a word.
    #[default]
    Simple,
    /// `first`: a whole word has the label of its first token.
    First,
}

impl fmt::Display for Aggregation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simple => "simple",
            Self::First => "first",
        })
    }
}

impl FromStr for Aggregation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        crate::choice::parse("aggregation", &[Self::Simple, Self::First], text)
    }
}
