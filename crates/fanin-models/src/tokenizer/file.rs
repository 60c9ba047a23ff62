//! A `tokenizer.json`, and every call of the library that runs it. That library panics on some files, so each
//! call is guarded, and its failure names the file.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use fanin::{Error, ErrorKind};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{
    Encoding, NormalizedString, Normalizer, PaddingParams, PostProcessor, PostProcessorWrapper,
    Token, TruncationParams,
};

use super::seams::Seams;
use super::{overrides, version2, vocabulary};
use crate::json::read_text;

pub(super) struct TokenizerFile {
    pub(super) path: PathBuf,
    /// Without the next three, so that it gives the plain tokens of any piece of a text.
    pub(super) plain: tokenizers::Tokenizer,
    pub(super) truncation: Option<TruncationParams>,
    pub(super) padding: Option<PaddingParams>,
    post_processor: Option<PostProcessorWrapper>,
    /// Only a file of version 2.0 names one.
    pub(super) pad_token: Option<String>,
    pub(super) seams: Seams,
}

/// What is read from the file as it is written: its version, and the steps that come before the vocabulary.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Preparation {
    version: String,
    role_to_token: Value,
    normalizer: Value,
    pre_tokenizer: Value,
}

impl TokenizerFile {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let read = unless_panic(|| match path.extension().is_some_and(|it| it == "txt") {
            true => Self::parse(path, &vocabulary::to_tokenizer(path)?),
            false => Self::parse(path, &read_text(path)?),
        });
        read.unwrap_or_else(|message| Err(anyhow!(message)))
            .map_err(|cause| anyhow!("{}: cannot read a tokenizer: {cause}", path.display()))
    }

    fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        ensure!(
            !text.starts_with("version https://git-lfs"),
            "it is a Git LFS pointer: fetch the file with `git lfs pull`"
        );
        let preparation: Preparation = serde_json::from_str(text)?;
        if preparation.version == "2.0" {
            let pad_token = preparation.role_to_token["pad_token"].as_str().map(String::from);
            return Ok(Self { pad_token, ..Self::parse(path, &version2::to_version1(text)?)? });
        }
        if let Some(changed) =
            overrides::apply(path, &preparation.normalizer, &preparation.pre_tokenizer, text)?
        {
            return Self::parse(path, &changed);
        }
        let mut steps = flatten(&preparation.normalizer);
        steps.extend(flatten(&preparation.pre_tokenizer));
        let lacks_map =
            |step: &&Value| step["type"] == "Precompiled" && step["precompiled_charsmap"].is_null();
        ensure!(
            !steps.iter().any(lacks_map),
            "its normalizer has no `precompiled_charsmap`: export the tokenizer again, or remove that normalizer"
        );

        let mut plain: tokenizers::Tokenizer = text.parse().map_err(anyhow::Error::from_boxed)?;
        let (truncation, padding) = (plain.get_truncation().cloned(), plain.get_padding().cloned());
        let post_processor = plain.get_post_processor().cloned();
        plain.with_padding(None).with_post_processor(None::<PostProcessorWrapper>);
        plain.with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let seams = Seams::new(&plain, &steps);
        Ok(Self {
            path: path.into(),
            plain,
            truncation,
            padding,
            post_processor,
            pad_token: None,
            seams,
        })
    }

    pub(super) fn id(&self, token: &str) -> Option<u32> {
        self.plain.token_to_id(token)
    }

    /// How many special tokens a text or a pair gets.
    pub(super) fn special_count(&self, is_pair: bool) -> usize {
        self.post_processor.as_ref().map_or(0, |processor| processor.added_tokens(is_pair))
    }

    /// The plain tokens of `text`, with their offsets, spellings and words.
    pub(super) fn encode(&self, text: &str) -> fanin::Result<Encoding> {
        self.guard(|| self.plain.encode(text, false))
    }

    /// As [`TokenizerFile::encode`], with only their ids.
    pub(super) fn encode_ids(&self, text: &str) -> fanin::Result<Encoding> {
        self.guard(|| self.plain.encode_fast(text, false))
    }

    pub(super) fn normalize(&self, text: &str) -> fanin::Result<String> {
        let Some(normalizer) = self.plain.get_normalizer() else { return Ok(text.into()) };
        self.guard(|| {
            let mut text = NormalizedString::from(text);
            normalizer.normalize(&mut text).map(|()| text.get().into())
        })
    }

    pub(super) fn add_special_tokens(
        &self,
        first: Vec<Token>,
        second: Option<Vec<Token>>,
    ) -> fanin::Result<Encoding> {
        let first = Encoding::from_tokens(first, 0);
        let second = second.map(|second| Encoding::from_tokens(second, 1));
        self.guard(|| match &self.post_processor {
            Some(processor) => processor.process(first, second, true),
            None => Ok(Encoding::merge([Some(first), second].into_iter().flatten(), false)),
        })
    }

    pub(super) fn guard<T>(
        &self,
        work: impl FnOnce() -> tokenizers::Result<T>,
    ) -> fanin::Result<T> {
        let (kind, cause) = match unless_panic(work) {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(cause)) => (ErrorKind::KernelFailed, cause.to_string()),
            Err(message) => (ErrorKind::Panicked, message),
        };
        Err(Error::new(kind, format!("{}: the tokenizer failed: {cause}", self.path.display())))
    }
}

/// The result of `work`, or the message of its panic. A tokenizer changes only its cache of finished words, so
/// it is fit for use afterwards.
fn unless_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("an unknown fault").into()
    })
}

/// The steps of a normalizer or a pre-tokenizer, with sequences taken apart.
fn flatten(step: &Value) -> Vec<&Value> {
    match step["normalizers"].as_array().or(step["pretokenizers"].as_array()) {
        Some(steps) => steps.iter().flat_map(flatten).collect(),
        None => vec![step],
    }
}
