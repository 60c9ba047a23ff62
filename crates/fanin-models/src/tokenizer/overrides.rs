//! The settings in which transformers lets `tokenizer_config.json` overrule `tokenizer.json`.

use std::path::Path;

use serde_json::Value;

use crate::json;
use crate::names::TOKENIZER_CONFIG;

/// The text of the `tokenizer.json` at `path` with those settings, if that changes it. The two values are its steps.
pub(super) fn apply(
    path: &Path,
    normalizer: &Value,
    pre_tokenizer: &Value,
    text: &str,
) -> anyhow::Result<Option<String>> {
    let config = json::read(&path.with_file_name(TOKENIZER_CONFIG))?;
    // The generic classes take a normalizer as it is.
    let is_generic = ["PreTrainedTokenizerFast", "TokenizersBackend"]
        .iter()
        .any(|&it| config["tokenizer_class"] == it);
    let is_bert = normalizer["type"] == "BertNormalizer" && !is_generic;
    let settings = [
        (is_bert, "do_lower_case", normalizer, "normalizer", "lowercase"),
        (is_bert, "strip_accents", normalizer, "normalizer", "strip_accents"),
        (is_bert, "tokenize_chinese_chars", normalizer, "normalizer", "handle_chinese_chars"),
        (
            pre_tokenizer["type"] == "ByteLevel",
            "add_prefix_space",
            pre_tokenizer,
            "pre_tokenizer",
            "add_prefix_space",
        ),
    ];
    let mut file = Value::Null;
    for (applies, name, step, place, key) in settings {
        if applies && config[name].is_boolean() && config[name] != step[key] {
            if file.is_null() {
                file = serde_json::from_str(text)?;
            }
            file[place][key] = config[name].clone();
        }
    }
    Ok((!file.is_null()).then(|| file.to_string()))
}
