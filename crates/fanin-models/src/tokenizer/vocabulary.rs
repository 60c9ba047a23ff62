//! A WordPiece `vocab.txt`, as the `tokenizer.json` that transformers would make of it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::json;
use crate::names::{ADDED_TOKENS, MODEL_CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG};

/// The classes that split words as BERT does. Others have a `vocab.txt` too, such as the one for Japanese.
const CLASSES: [&str; 7] =
    ["Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "MPNet", "SqueezeBert"];

pub(super) fn to_tokenizer(path: &Path) -> anyhow::Result<String> {
    let [config, special, added, model] =
        [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MODEL_CONFIG]
            .map(|name| json::read(&path.with_file_name(name)));
    let (config, special, added, model) = (config?, special?, added?, model.unwrap_or_default());
    let class = config["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
    let class = class.map(|it| it.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
    if let Some(class) = class {
        ensure!(CLASSES.contains(&class), "a {class} tokenizer needs a tokenizer.json");
    }
    let is_mpnet = class.map_or(model["model_type"] == "mpnet", |class| class == "MPNet");

    let words = json::read_text(path)?;
    let mut vocabulary: HashMap<&str, u64> = words.lines().zip(0..).collect();
    // With their options, by id.
    let mut whole_tokens = BTreeMap::new();
    for (token, id) in added.as_object().into_iter().flatten() {
        let id = id.as_u64().with_context(|| format!("{ADDED_TOKENS} has no id for {token:?}"))?;
        whole_tokens.insert(id, json!({ "content": token, "normalized": true, "special": false }));
        vocabulary.insert(token, id);
    }
    let mut role = |name: &str, of_bert, of_mpnet| {
        let mut given = [&config[name], &special[name]].into_iter();
        let given = given.find_map(|token| token.as_str().or(token["content"].as_str()));
        let token = given.unwrap_or(if is_mpnet { of_mpnet } else { of_bert });
        let id = *vocabulary.get(token).with_context(|| format!("it has no token {token:?}"))?;
        whole_tokens.insert(id, json!({ "content": token, "normalized": false, "special": true }));
        anyhow::Ok((token, id))
    };
    let (first, separator) =
        (role("cls_token", "[CLS]", "<s>")?, role("sep_token", "[SEP]", "</s>")?);
    let (unknown, _) = role("unk_token", "[UNK]", "[UNK]")?;
    // A model works without these two.
    _ = (role("pad_token", "[PAD]", "<pad>"), role("mask_token", "[MASK]", "<mask>"));
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let content = token["content"].as_str().context("an added token has no content")?;
        whole_tokens.insert(id.parse()?, token.clone());
        vocabulary.insert(content, id.parse()?);
    }

    let added_token = |(id, token): (u64, Value)| {
        let flag = |name| token[name] == true;
        json!({
            "id": id, "content": token["content"], "special": flag("special"), "normalized": flag("normalized"),
            "single_word": flag("single_word"), "lstrip": flag("lstrip"), "rstrip": flag("rstrip"),
        })
    };
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": whole_tokens.into_iter().map(added_token).collect::<Vec<_>>(),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
            "strip_accents": config["strip_accents"],
            "lowercase": config["do_lower_case"] != false,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": match is_mpnet {
            true => json!({
                "type": "RobertaProcessing", "cls": first, "sep": separator,
                "trim_offsets": false, "add_prefix_space": false,
            }),
            false => json!({ "type": "BertProcessing", "cls": first, "sep": separator }),
        },
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    });
    Ok(tokenizer.to_string())
}
