//! What a model's configuration files say about cutting and padding its text.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{PaddingDirection, TruncationDirection};

use super::Side;
use super::file::TokenizerFile;
use crate::json;
use crate::names::BESIDE_TOKENIZER;

/// Lengths from here on stand for "none". transformers writes 1e30.
const PLACEHOLDER: f64 = 1e9;

/// These number their positions from the pad token's id plus one, so not all positions are for text.
const POSITIONS_FOLLOW_PAD_ID: [&str; 13] = [
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "lilt",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
];

/// The files beside a `tokenizer.json`. One that is missing is null.
pub(super) struct Configs {
    sentence: Value,
    tokenizer: Value,
    special_tokens: Value,
    model: Value,
    /// Why `config.json` cannot be read. Any program may have a file of that name, so it counts only if it is needed.
    pub(super) unreadable_model: Option<String>,
}

impl Configs {
    pub(super) fn beside(tokenizer: &Path) -> anyhow::Result<Self> {
        let [sentence, tokenizer, special_tokens, model] =
            BESIDE_TOKENIZER.map(|name| json::read(&tokenizer.with_file_name(name)));
        Ok(Self {
            sentence: sentence?,
            tokenizer: tokenizer?,
            special_tokens: special_tokens?,
            unreadable_model: model.as_ref().err().map(|cause| format!("{cause:#}")),
            model: model.unwrap_or_default(),
        })
    }

    pub(super) fn max_length(&self, file: &TokenizerFile) -> Option<usize> {
        let of_tokenizer = length(&self.tokenizer, ["model_max_length", "max_len"]);
        length(&self.sentence, ["max_seq_length"])
            .or([of_tokenizer, self.positions()].into_iter().flatten().min())
            .or(file.truncation.as_ref().map(|truncation| truncation.max_length))
    }

    /// How many tokens the model has positions for.
    fn positions(&self) -> Option<usize> {
        let model = self.text_model();
        let positions = length(model, ["max_position_embeddings", "n_positions"])?;
        if !POSITIONS_FOLLOW_PAD_ID.iter().any(|&kind| model["model_type"] == kind) {
            return Some(positions);
        }
        let pad_id = id(&model["pad_token_id"]).unwrap_or(1);
        positions.checked_sub(pad_id as usize + 1)
    }

    /// The part of `config.json` that is about text. A model that also takes images has a table for it.
    fn text_model(&self) -> &Value {
        self.model.get("text_config").filter(|table| table.is_object()).unwrap_or(&self.model)
    }

    /// A model without a pad token relies on the attention mask alone, so any id will do for it.
    pub(super) fn pad_id(&self, file: &TokenizerFile) -> u32 {
        let named = |config: &Value| {
            let token = &config["pad_token"];
            file.id(token.as_str().or(token["content"].as_str())?)
        };
        named(&self.tokenizer)
            .or_else(|| named(&self.special_tokens))
            .or_else(|| file.id(file.pad_token.as_ref()?))
            .or(file.padding.as_ref().map(|padding| padding.pad_id))
            .or(id(&self.text_model()["pad_token_id"]))
            .or_else(|| ["[PAD]", "<pad>"].into_iter().find_map(|token| file.id(token)))
            .unwrap_or(0)
    }

    pub(super) fn pad_side(&self, file: &TokenizerFile) -> Side {
        let of_file = match file.padding.as_ref().map(|padding| padding.direction) {
            Some(PaddingDirection::Left) => Side::Left,
            Some(PaddingDirection::Right) | None => Side::Right,
        };
        Side::deserialize(&self.tokenizer["padding_side"]).unwrap_or(of_file)
    }

    pub(super) fn truncate_side(&self, file: &TokenizerFile) -> Side {
        let of_file = match file.truncation.as_ref().map(|truncation| truncation.direction) {
            Some(TruncationDirection::Left) => Side::Left,
            Some(TruncationDirection::Right) | None => Side::Right,
        };
        Side::deserialize(&self.tokenizer["truncation_side"]).unwrap_or(of_file)
    }
}

/// The first of `keys` that holds a real length.
fn length<const N: usize>(config: &Value, keys: [&str; N]) -> Option<usize> {
    let mut numbers = keys.into_iter().filter_map(|key| config[key].as_f64());
    numbers.find(|number| (1.0..PLACEHOLDER).contains(number)).map(|number| number as usize)
}

fn id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
