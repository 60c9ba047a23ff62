//! The files beside a `tokenizer.json` that configure it. The Hub client fetches what the tokenizer reads.

/// Where sentence-transformers cuts a text.
pub(crate) const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
/// The longest text, the pad token, and the sides on which to cut and pad.
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The pad token, in older repositories.
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// How many positions the model has, and the pad token's id.
pub(crate) const MODEL_CONFIG: &str = "config.json";

/// The words of a WordPiece tokenizer, in repositories without a `tokenizer.json`.
#[cfg(any(feature = "hub", feature = "tasks"))]
pub(crate) const VOCABULARY: &str = "vocab.txt";
/// The tokens that follow those.
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";

pub(crate) const BESIDE_TOKENIZER: [&str; 4] =
    [SENTENCE_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, MODEL_CONFIG];
