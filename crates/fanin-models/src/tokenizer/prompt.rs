//! What generation needs of a tokenizer: prompts in which a user's text stays text, and the bytes of each token.

use std::collections::HashMap;

use anyhow::bail;
use serde_json::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::reader::Reader;
use super::{COUNTED_PAST_LIMIT, MayProceed, Side, Tokenizer};

/// The bytes that each token adds to a text.
#[derive(Debug, Default)]
pub(crate) struct TokenBytes {
    /// Empty for a special token.
    pub(crate) by_id: Vec<Vec<u8>>,
    /// Whether a text's first token has a space that is not part of it, as with SentencePiece.
    pub(crate) starts_with_space: bool,
}

impl Tokenizer {
    /// How each added token is written, and whether it is special.
    #[cfg(feature = "chat")]
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (String, bool)> {
        let added = self.file.plain.get_added_tokens_decoder().into_values();
        added.map(|token| (token.content, token.special))
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.file.id(token)
    }

    /// How many tokens `text` has, and whether that is all. It stops counting soon after `limit`.
    pub(crate) fn count(
        &self,
        text: &str,
        limit: usize,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<(usize, bool)> {
        let mut reader = Reader::new(&self.file, text, 0, Side::Right, false, may_proceed);
        reader.count_up_to(limit.saturating_add(COUNTED_PAST_LIMIT))?;
        Ok((reader.count(), reader.is_counted()))
    }

    /// How many special tokens it puts around a text.
    pub(crate) fn special_count(&self) -> usize {
        self.file.special_count(false)
    }

    /// The ids of all of a text that is to be continued, with those special tokens.
    pub(crate) fn encode_whole(
        &self,
        text: &str,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<Vec<u32>> {
        let whole = Self { max_length: Some(usize::MAX / 2), ..self.clone() };
        Ok(whole.encode_row(text, None, may_proceed)?.ids().into())
    }

    /// The ids of a text that has its special tokens already. `escape` keeps a special token from being recognised,
    /// and is then dropped.
    #[cfg(feature = "chat")]
    pub(crate) fn encode_escaped(
        &self,
        text: &str,
        escape: char,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<Vec<u32>> {
        use tokenizers::{Model, OffsetType, PreTokenizer};

        may_proceed(super::reader::MEMORY_PER_TOKEN * text.len())?;
        let plain = &self.file.plain;
        self.file.guard(|| {
            let mut parts =
                plain.get_added_vocabulary().extract_and_normalize(plain.get_normalizer(), text);
            parts.normalize(|part| part.replace(escape, ""))?;
            plain.get_pre_tokenizer().map(|it| it.pre_tokenize(&mut parts)).transpose()?;
            parts.tokenize(|part| plain.get_model().tokenize(part.get()))?;
            Ok(parts.into_encoding(None, 0, OffsetType::None)?.get_ids().into())
        })
    }

    /// For ids below `count`. A token may hold part of a character, so its text alone would not do.
    pub(crate) fn token_bytes(&self, count: usize) -> anyhow::Result<TokenBytes> {
        let plain = &self.file.plain;
        let decoder = serde_json::to_value(plain.get_decoder())?;
        let steps = decoder["decoders"].as_array().map_or(vec![&decoder], |it| it.iter().collect());
        let has = |kind: &str| steps.iter().any(|step| step["type"] == kind);
        let known = ["ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"];
        let is_known = |step: &Value| {
            known.iter().any(|&kind| step["type"] == kind)
                && (step["type"] != "Replace" || step["pattern"]["String"] == "▁")
        };
        if let Some(other) = steps.iter().find(|step| !is_known(step)) {
            bail!("fanin cannot generate with a tokenizer whose decoder is {}", other["type"]);
        }
        let (is_byte_level, has_fallback) = (has("ByteLevel"), has("ByteFallback"));
        let (added, alphabet) = (plain.get_added_tokens_decoder(), byte_alphabet());
        let bytes = |id| {
            let token = plain.id_to_token(id).unwrap_or_default();
            let hex = token.strip_prefix("<0x").and_then(|it| it.strip_suffix('>'));
            let byte = hex.and_then(|it| u8::from_str_radix(it, 16).ok()).filter(|_| has_fallback);
            match (added.get(&id), byte) {
                (_, Some(byte)) => vec![byte],
                (Some(added), _) if added.special => Vec::new(),
                _ if is_byte_level => {
                    let bytes = token.chars().map(|it| alphabet.get(&it).copied());
                    bytes.collect::<Option<_>>().unwrap_or_else(|| token.into())
                }
                _ => token.replace('▁', " ").into(),
            }
        };
        let prepends =
            |step: &&Value| step["type"] == "Metaspace" && step["prepend_scheme"] != "never";
        Ok(TokenBytes {
            by_id: (0..count as u32).map(bytes).collect(),
            starts_with_space: has("Strip") || steps.iter().any(prepends),
        })
    }
}

/// The byte that each character of a byte-level vocabulary stands for. Printable bytes stand for themselves, and the
/// others are numbered in order from U+0100.
pub(crate) fn byte_alphabet() -> HashMap<char, u8> {
    let alphabet = ByteLevel::alphabet();
    let (printable, others): (Vec<_>, Vec<_>) =
        (0..=u8::MAX).partition(|&byte| alphabet.contains(&byte.into()));
    printable.into_iter().map(|byte| (byte.into(), byte)).chain(('\u{100}'..).zip(others)).collect()
}
