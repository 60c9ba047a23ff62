//! Rewrites a `tokenizer.json` of version 2.0 as one of version 1.0.
//!
//! The `tokenizers` library saves version 2.0 from its release 1.0 on. That release gives no offsets, which are
//! needed to tokenise only part of a text, so fanin runs an earlier one that reads only version 1.0.

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value, json};

/// What the pre-tokenizer `ByteLevel` of version 1.0 splits by.
const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

pub(super) fn to_version1(text: &str) -> anyhow::Result<String> {
    let mut file = Value::Object(serde_json::from_str(text)?);
    spell_out(&mut file["normalizer"]);
    spell_out(&mut file["pre_tokenizer"]);
    let model = file["model"].as_object_mut().context("it has no model")?;
    let is_byte_level = model.remove("byte_level") == Some(true.into());
    if let Some(no_limit @ Value::Null) = model.get_mut("max_input_chars_per_word") {
        *no_limit = u32::MAX.into();
    }
    let steps = pre_tokenizers(&file, is_byte_level)?;
    Ok(json!({
        "version": "1.0",
        "truncation": file["truncation"],
        "padding": file["padding"],
        "added_tokens": file["added_tokens"].as_array().cloned().unwrap_or_default(),
        "normalizer": file["normalizer"],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": post_processor(&file["post_processor"]),
        "model": file["model"],
    })
    .to_string())
}

/// In version 2.0 a regex comes with the name of its dialect, and a `Split` leaves its defaults out.
fn spell_out(step: &mut Value) {
    if let Some(split) =
        step.as_object_mut().filter(|step| step.get("type") == Some(&"Split".into()))
    {
        split.entry("behavior").or_insert("Isolated".into());
        split.entry("invert").or_insert(false.into());
    }
    if let Some(regex) = step.pointer_mut("/pattern/Regex") {
        *regex = regex.get("pattern").cloned().unwrap_or_default();
    }
    for key in ["normalizers", "pretokenizers"] {
        let inner = step.get_mut(key).and_then(Value::as_array_mut);
        inner.into_iter().flatten().for_each(spell_out);
    }
}

/// Version 2.0 divides `Metaspace` and `ByteLevel` among a piece normalizer, a `Split` and a flag of the model. This
/// puts them together again.
fn pre_tokenizers(file: &Value, is_byte_level: bool) -> anyhow::Result<Vec<Value>> {
    let mut steps = match &file["pre_tokenizer"] {
        Value::Null => Vec::new(),
        step => step["pretokenizers"].as_array().cloned().unwrap_or_else(|| vec![step.clone()]),
    };
    let first_splits = |pattern: Value, behavior: &str| {
        steps.first().is_some_and(|step| {
            step["pattern"] == pattern && step["behavior"] == behavior && step["invert"] != true
        })
    };
    let byte_level = |add_prefix_space: bool, use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false, "use_regex": use_regex});
    let pieces = &file["piece_normalizer"];
    match pieces["type"].as_str() {
        None => {}
        Some("PrefixSpace") if is_byte_level && steps.is_empty() => {
            return Ok(vec![byte_level(true, false)]);
        }
        Some("PrefixSpace")
            if is_byte_level
                && steps.len() == 1
                && first_splits(json!({"Regex": GPT2_WORDS}), "Isolated") =>
        {
            return Ok(vec![byte_level(true, true)]);
        }
        Some("Metaspace") => {
            let (mark, prepend) = (&pieces["replacement"], &pieces["prepend"]);
            let splits = first_splits(json!({"String": mark}), "MergedWithNext");
            let metaspace = json!({"type": "Metaspace", "replacement": mark, "prepend_scheme": prepend, "split": splits});
            steps.splice(..usize::from(splits), [metaspace]);
            if pieces["whitespace_match"] == "any_unicode" {
                ensure!(
                    splits && prepend == "always",
                    "fanin cannot read its piece normalizer {pieces}"
                );
                steps.insert(0, json!({"type": "WhitespaceSplit"}));
            }
        }
        Some(_) => bail!("fanin cannot read its piece normalizer {pieces}"),
    }
    steps.extend(is_byte_level.then(|| byte_level(false, false)));
    Ok(steps)
}

/// A template of version 2.0 has its special tokens' ids in place, and one of 1.0 has names and a table.
fn post_processor(processor: &Value) -> Value {
    if processor.is_null() {
        return Value::Null;
    }
    let mut table = Map::new();
    let mut piece = |piece: &Value| {
        let type_id = piece["type_id"].as_u64().unwrap_or(0);
        let Some(ids) = piece["ids"].as_array() else {
            return json!({"Sequence": {"id": piece["seq"], "type_id": type_id}});
        };
        let (name, tokens) = (piece["ids"].to_string(), vec![""; ids.len()]);
        table.insert(name.clone(), json!({"id": name, "ids": ids, "tokens": tokens}));
        json!({"SpecialToken": {"id": name, "type_id": type_id}})
    };
    let [single, pair] = ["single", "pair"].map(|key| {
        processor[key].as_array().into_iter().flatten().map(&mut piece).collect::<Vec<_>>()
    });
    json!({"type": processor["type"], "single": single, "pair": pair, "special_tokens": table})
}
