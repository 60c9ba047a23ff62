use std::fs;
use std::path::PathBuf;

use fanin_models::tokenizer::{Tokenizer, TokenizerBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A tokenizer of whole words, with RoBERTa's first ids, and with `changes` to its file.
pub fn words(changes: Value) -> Value {
    let vocabulary =
        json!({"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "red": 4, "boat": 5, "é": 6});
    let mut file = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    });
    file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    file
}

/// The change that gives [`words`] BERT's special tokens and token types.
pub fn like_bert() -> Value {
    json!({"post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}})
}

/// Writes a `tokenizer.json`, and the files that `beside` names.
pub fn save(file: &Value, beside: &Value) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tokenizer.json");
    fs::write(&path, file.to_string()).unwrap();
    for (name, content) in beside.as_object().unwrap() {
        fs::write(path.with_file_name(name), content.to_string()).unwrap();
    }
    (folder, path)
}

pub fn builder(file: &Value, beside: &Value) -> TokenizerBuilder {
    let (_folder, path) = save(file, beside);
    Tokenizer::builder(path).unwrap()
}
