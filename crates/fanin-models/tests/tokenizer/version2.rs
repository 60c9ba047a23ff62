//! Files as the `tokenizers` library saves them from its release 1.0 on.

use serde_json::{Value, json};

use crate::support::builder;

fn tokenizer(mut file: Value) -> fanin_models::tokenizer::Tokenizer {
    file["version"] = "2.0".into();
    builder(&file, &json!({})).build().unwrap()
}

#[test]
fn templates_have_ids_and_a_role_names_the_pad_token() {
    let tokenizer = tokenizer(json!({
        "role_to_token": {"pad_token": "_"},
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": {"pattern": " +", "syntax": "fancy_regex"}}, "behavior": "Removed", "invert": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"ids": [7]}, {"seq": "A"}],
            "pair": [{"ids": [7]}, {"seq": "A"}, {"ids": [8, 8]}, {"seq": "B", "type_id": 1}],
        },
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "_": 3}, "unk_token": "?"},
    }));
    let pair = tokenizer.encode_pair("a  b", "c").unwrap();
    assert_eq!((pair.ids(), pair.type_ids()), (&[7, 1, 2, 8, 8, 0][..], &[0, 0, 0, 0, 0, 1][..]));
    assert_eq!(tokenizer.pad_id(), 3);
}

#[test]
fn a_metaspace_is_put_together_again() {
    for (whitespace, ids) in [("only_space", &[1, 3, 2][..]), ("any_unicode", &[1, 2])] {
        let tokenizer = tokenizer(json!({
            "piece_normalizer": {"type": "Metaspace", "replacement": "▁", "prepend": "always", "whitespace_match": whitespace},
            "pre_tokenizer": {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"},
            "model": {"type": "WordLevel", "vocab": {"?": 0, "▁a": 1, "▁b": 2, "▁": 3}, "unk_token": "?"},
        }));
        assert_eq!(tokenizer.encode("a  b").unwrap().ids(), ids);
    }
}

#[test]
fn a_byte_level_model_gets_bytes_and_its_prefix_space() {
    const WORDS: &str =
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
    for (pieces, ids) in [(Value::Null, [0, 2]), (json!({"type": "PrefixSpace"}), [2, 2])] {
        let tokenizer = tokenizer(json!({
            "piece_normalizer": pieces,
            "pre_tokenizer": {"type": "Split", "pattern": {"Regex": {"pattern": WORDS, "syntax": "fancy_regex"}}},
            "model": {"type": "BPE", "byte_level": true, "vocab": {"a": 0, "Ġ": 1, "Ġa": 2}, "merges": [["Ġ", "a"]]},
        }));
        assert_eq!(tokenizer.encode("a a").unwrap().ids(), ids);
    }
}
