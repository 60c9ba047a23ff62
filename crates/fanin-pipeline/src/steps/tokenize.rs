use std::path::Path;

use fanin::Program;
use fanin_models::tokenizer::Tokenizer;

/// Turns `text: bytes[batch]` into `input_ids`, `attention_mask` and `token_type_ids`, each
/// `i64[batch, tokens]`, with the Hugging Face `tokenizer.json` at `path`. This blocks, to read it.
///
/// Rows are cut off where the model's files in that folder say, and padded to the longest in the batch with
/// the model's pad token. [`Tokenizer::builder`] has options, pairs of texts and offsets.
///
/// # Errors
/// If a file cannot be read or is malformed.
pub fn tokenize(path: impl AsRef<Path>) -> anyhow::Result<Program> {
    Ok(Tokenizer::builder(path)?.build()?.program())
}
