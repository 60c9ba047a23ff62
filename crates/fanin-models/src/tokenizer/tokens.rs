//! One row of a model's inputs.

use std::ops::Range;

use tokenizers::Encoding;

/// The tokens of a text or of a pair, with the model's special tokens and without padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    ids: Vec<u32>,
    type_ids: Vec<u32>,
    offsets: Option<Vec<Range<usize>>>,
}

impl Tokens {
    pub(super) fn new(encoding: &Encoding, has_offsets: bool) -> Self {
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Self {
            ids: encoding.get_ids().into(),
            type_ids: encoding.get_type_ids().into(),
            offsets: has_offsets.then(|| offsets.collect()),
        }
    }

    /// Of one text that a client has tokenised itself.
    #[cfg(feature = "tasks")]
    pub(crate) fn from_ids(ids: Vec<u32>) -> Self {
        Self { type_ids: vec![0; ids.len()], ids, offsets: None }
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let offsets = self.offsets().map_or(0, size_of_val);
        size_of::<Self>() + 2 * size_of_val(self.ids()) + offsets
    }

    /// Each token's number in the vocabulary.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Each token's type. For BERT it is 1 in the second text of a pair, and otherwise 0.
    pub fn type_ids(&self) -> &[u32] {
        &self.type_ids
    }

    /// The bytes that each token stands for in its own text, if the tokenizer
    /// [gives offsets](super::TokenizerBuilder::offsets). They are `0..0` for the special tokens that it adds.
    pub fn offsets(&self) -> Option<&[Range<usize>]> {
        self.offsets.as_deref()
    }
}
