//! Small tokenizers that are built as the common real ones are, with random vocabularies.

use std::collections::BTreeSet;

use rand::prelude::*;
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const LETTERS: &str = "abcdest'12.中文";
const LLAMA_3_WORDS: &str = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub fn all() -> [(&'static str, Value); 5] {
    [
        ("BERT", bert()),
        ("RoBERTa", roberta()),
        ("XLM-R", xlm_r()),
        ("Llama 2", llama_2()),
        ("Llama 3", llama_3()),
    ]
}

pub fn bert() -> Value {
    let (pieces, _) = vocabulary(letters(), "");
    let pieces = pieces.iter().flat_map(|piece| [piece.clone(), format!("##{piece}")]);
    json!({
        "added_tokens": added_tokens(),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]},
        "model": {
            "type": "WordPiece", "vocab": numbered(pieces), "unk_token": "<unk>",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    })
}

pub fn roberta() -> Value {
    json!({
        "added_tokens": added_tokens(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true},
        "post_processor": {
            "type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1],
            "trim_offsets": true, "add_prefix_space": true,
        },
        "model": byte_pairs(""),
    })
}

fn llama_3() -> Value {
    let split = json!({"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    json!({
        "added_tokens": added_tokens(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "model": byte_pairs("ĠĊ"),
    })
}

pub fn xlm_r() -> Value {
    let (pieces, _) = vocabulary(letters(), "");
    let pieces = pieces.iter().flat_map(|piece| [piece.clone(), format!("▁{piece}")]);
    let scored = special().chain(["▁".into()]).chain(pieces).enumerate();
    let scored: Vec<_> =
        scored.map(|(id, piece)| json!([piece, -1.0 - (id * 37 % 101) as f64 / 64.0])).collect();
    let steps = json!([{"type": "NFKC"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}]);
    json!({
        "added_tokens": added_tokens(),
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "Unigram", "unk_id": 2, "vocab": scored},
    })
}

/// It has no pre-tokenizer, so a whole text is one word.
fn llama_2() -> Value {
    let (pieces, merges) = vocabulary(letters().chain(['▁']), "▁");
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let steps = json!([
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]);
    json!({
        "added_tokens": added_tokens(),
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {
            "type": "BPE", "vocab": numbered(pieces.into_iter().chain(bytes)), "merges": merges,
            "unk_token": "<unk>", "byte_fallback": true, "fuse_unk": true,
        },
    })
}

fn byte_pairs(blanks: &str) -> Value {
    let (pieces, merges) = vocabulary(ByteLevel::alphabet(), blanks);
    json!({"type": "BPE", "vocab": numbered(pieces), "merges": merges})
}

fn letters() -> impl Iterator<Item = char> {
    LETTERS.chars()
}

/// The pieces and merges that come of joining letters at random, and each of `blanks` with itself.
fn vocabulary(
    alphabet: impl IntoIterator<Item = char>,
    blanks: &str,
) -> (BTreeSet<String>, Vec<[String; 2]>) {
    let mut pieces: BTreeSet<_> = alphabet.into_iter().map(String::from).collect();
    let mut joinable: Vec<_> =
        letters().map(String::from).filter(|it| pieces.contains(it)).collect();
    let (mut random, mut merges) = (StdRng::seed_from_u64(1), Vec::new());
    let mut merge = |pair: [String; 2]| pieces.insert(pair.concat()).then(|| merges.push(pair));
    for character in blanks.chars().chain(['a']) {
        merge([character.into(), character.into()]);
    }
    for _ in 0..80 {
        let pair = [(); 2].map(|()| joinable.choose(&mut random).unwrap().clone());
        if merge(pair.clone()).is_some() {
            joinable.push(pair.concat());
        }
    }
    (pieces, merges)
}

fn special() -> impl Iterator<Item = String> {
    ["<s>", "</s>", "<unk>", "<mask>", "xyx"].into_iter().map(String::from)
}

fn numbered(pieces: impl IntoIterator<Item = String>) -> Value {
    special().chain(pieces).zip(0..).collect()
}

/// `<mask>` and `</s>` swallow the white space before and after them, and `xyx` can overlap itself.
fn added_tokens() -> Value {
    let describe = |(token, id): (String, u32)| {
        json!({
            "id": id, "content": token, "special": true, "normalized": false, "single_word": false,
            "lstrip": token == "<mask>", "rstrip": token == "</s>",
        })
    };
    special().zip(0..).map(describe).collect()
}
