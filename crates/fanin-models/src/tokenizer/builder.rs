//! A tokenizer's options, and their defaults from the model's files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::config::Configs;
use super::file::TokenizerFile;
use super::{Side, Tokenizer};

/// A [`Tokenizer`] whose files have been read, and whose options can still change. Cheap to clone.
///
/// As in transformers, `tokenizer_config.json` overrides `tokenizer.json` for `do_lower_case`,
/// `strip_accents` and `tokenize_chinese_chars` in a BERT normaliser, and for `add_prefix_space` in
/// a byte-level pre-tokenizer. The default sides for truncation and padding also come from
/// `tokenizer_config.json`, or else from `tokenizer.json`.
#[derive(Clone, Debug)]
#[must_use]
pub struct TokenizerBuilder {
    /// Its `max_length` is still the one that the files give.
    tokenizer: Tokenizer,
    max_length: Option<usize>,
    pad_token: Option<String>,
    unreadable_config: Option<String>,
}

impl Tokenizer {
    /// Reads the `tokenizer.json` or the WordPiece `vocab.txt` at `path`, and the model's configuration files in its
    /// folder. This blocks.
    ///
    /// # Errors
    /// If one of them, other than `config.json`, cannot be read or is malformed. The error names the file.
    pub fn builder(path: impl AsRef<Path>) -> anyhow::Result<TokenizerBuilder> {
        let path = path.as_ref();
        let file = TokenizerFile::read(path)?;
        let configs = Configs::beside(path)?;
        let tokenizer = Self {
            max_length: configs.max_length(&file),
            truncates: true,
            truncate_side: configs.truncate_side(&file),
            fixed_length: None,
            pad_id: configs.pad_id(&file),
            pad_side: configs.pad_side(&file),
            has_offsets: false,
            file: Arc::new(file),
        };
        let unreadable_config = configs.unreadable_model;
        Ok(TokenizerBuilder { tokenizer, max_length: None, pad_token: None, unreadable_config })
    }
}

impl TokenizerBuilder {
    /// The most tokens in a row, the special ones included.
    ///
    /// By default it comes from `sentence_bert_config.json`, else from `tokenizer_config.json` and `config.json`,
    /// whichever allows fewer, else from `tokenizer.json`.
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.max_length = Some(tokens);
        self
    }

    /// Whether a longer text is cut, as it is by default, or refused as `InvalidInput`.
    ///
    /// The error gives the text's length and the limit.
    pub fn truncate(mut self, truncates: bool) -> Self {
        self.tokenizer.truncates = truncates;
        self
    }

    /// Which end of a long text is dropped. By default it is the model's choice, or else the right.
    pub fn truncate_side(mut self, side: Side) -> Self {
        self.tokenizer.truncate_side = side;
        self
    }

    /// Pads every row to this length, for a model that takes no other, and so allows none that is longer. By
    /// default rows are padded to the longest of their batch, whatever `tokenizer.json` asks for.
    pub fn pad_to(mut self, tokens: usize) -> Self {
        self.tokenizer.fixed_length = Some(tokens);
        self
    }

    /// Pads with this token in place of the model's pad token.
    ///
    /// The model's pad token is the first that is found in `tokenizer_config.json`,
    /// `special_tokens_map.json`, the padding of `tokenizer.json`, or `pad_token_id` in
    /// `config.json`. Failing those, it is `[PAD]` or `<pad>` in the vocabulary, or else id 0.
    pub fn pad_token(mut self, token: impl Into<String>) -> Self {
        self.pad_token = Some(token.into());
        self
    }

    /// Which end of a short row is padded. By default it is the model's choice, or else the right.
    pub fn pad_side(mut self, side: Side) -> Self {
        self.tokenizer.pad_side = side;
        self
    }

    /// Whether to say which bytes of the text each token stands for. Off by default.
    pub fn offsets(mut self, has_offsets: bool) -> Self {
        self.tokenizer.has_offsets = has_offsets;
        self
    }

    /// The tokenizer with these options.
    ///
    /// # Errors
    /// If the pad token is unknown, `max_length` is above `pad_to`, the special tokens alone are too long, or
    /// there is no `max_length` and `config.json` cannot be read.
    pub fn build(self) -> anyhow::Result<Tokenizer> {
        let Self { mut tokenizer, max_length, pad_token, unreadable_config } = self;
        if let Some(cause) = unreadable_config.filter(|_| max_length.is_none()) {
            bail!("{cause}; if that file is not the model's, set `max_length`");
        }
        if let Some(token) = pad_token {
            let (id, path) = (tokenizer.file.id(&token), tokenizer.file.path.display());
            tokenizer.pad_id =
                id.with_context(|| format!("{path} has no token {token:?} to pad with"))?;
        }
        if let (Some(longest), Some(fixed)) = (max_length, tokenizer.fixed_length) {
            ensure!(
                longest <= fixed,
                "`max_length` is {longest}, but rows must have {fixed} tokens"
            );
        }
        let limits = [max_length.or(tokenizer.max_length), tokenizer.fixed_length];
        tokenizer.max_length = limits.into_iter().flatten().min();
        tokenizer.room(false)?;
        Ok(tokenizer)
    }
}
