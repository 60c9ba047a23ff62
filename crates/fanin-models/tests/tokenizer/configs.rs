//! What a model's files decide, and files that are broken.

use std::fs;

use fanin::ErrorKind;
use fanin_models::tokenizer::Tokenizer;
use serde_json::json;

use crate::support::{builder, like_bert, save, words};

#[test]
fn text_is_cut_where_the_model_says() {
    let file =
        words(json!({"truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0}}));
    let (sentence, tokenizer) = ("sentence_bert_config.json", "tokenizer_config.json");
    for (beside, length) in [
        (json!({}), 4),
        (json!({sentence: {"max_seq_length": 6}, tokenizer: {"model_max_length": 7}}), 6),
        (json!({sentence: {"max_seq_length": null}, tokenizer: {"model_max_length": 7}}), 7),
        (json!({tokenizer: {"model_max_length": 1e30}}), 4),
        (json!({tokenizer: {"model_max_length": 1e30}, "config.json": {"n_positions": 8}}), 8),
        (
            json!({tokenizer: {"model_max_length": 9}, "config.json": {"max_position_embeddings": 8}}),
            8,
        ),
        (
            json!({tokenizer: {"model_max_length": 7}, "config.json": {"max_position_embeddings": 8}}),
            7,
        ),
        (json!({"config.json": {"model_type": "roberta", "max_position_embeddings": 10}}), 8),
        (json!({"config.json": {"text_config": {"max_position_embeddings": 5}}}), 5),
        (json!({"config.json": {"max_position_embeddings": -1}, tokenizer: []}), 4),
    ] {
        let builder = builder(&file, &beside);
        let ids =
            |tokenizer: Tokenizer| tokenizer.encode(&"red ".repeat(20)).unwrap().ids().to_vec();
        assert_eq!(ids(builder.clone().build().unwrap()), vec![4; length], "{beside}");
        assert_eq!(ids(builder.max_length(11).build().unwrap()), [4; 11]);
    }
}

#[test]
fn the_model_chooses_the_end_that_is_dropped() {
    let left = json!({"direction": "Left", "max_length": 1, "strategy": "OnlySecond", "stride": 5});
    for (beside, id) in
        [(json!({}), 5), (json!({"tokenizer_config.json": {"truncation_side": "right"}}), 4)]
    {
        let tokenizer = builder(&words(json!({"truncation": left})), &beside).build().unwrap();
        assert_eq!(tokenizer.encode("red boat").unwrap().ids(), [id]);
    }
}

#[test]
fn the_pad_token_is_the_models() {
    let padding = json!({
        "strategy": "BatchLongest", "direction": "Right", "pad_id": 3, "pad_type_id": 0, "pad_token": "<unk>",
    });
    let padded = json!({"padding": padding});
    let no_pad =
        json!({"model": {"type": "WordLevel", "vocab": {"a": 0, "?": 1}, "unk_token": "?"}});
    for (changes, beside, id) in [
        (&padded, json!({"tokenizer_config.json": {"pad_token": "</s>"}}), 2),
        (&padded, json!({"special_tokens_map.json": {"pad_token": {"content": "red"}}}), 4),
        (&padded, json!({"tokenizer_config.json": {"pad_token": "unheard of"}}), 3),
        (&json!({}), json!({"config.json": {"pad_token_id": 5}}), 5),
        (&json!({}), json!({"config.json": {"pad_token_id": -1}}), 1),
        (&no_pad, json!({}), 0),
    ] {
        assert_eq!(
            builder(&words(changes.clone()), &beside).build().unwrap().pad_id(),
            id,
            "{beside}"
        );
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let builder = || builder(&words(like_bert()), &json!({}));
    for (wrong, cause) in [
        (builder().pad_token("[PAD]"), r#"has no token "[PAD]" to pad with"#),
        (builder().max_length(1), "a length of 1 has no room for its 2 special tokens"),
        (builder().max_length(9).pad_to(8), "`max_length` is 9, but rows must have 8 tokens"),
    ] {
        let error = wrong.build().unwrap_err().to_string();
        assert!(error.ends_with(cause), "{error}");
    }
    let error = builder().max_length(2).build().unwrap().encode_pair("", "").unwrap_err();
    assert!(error.to_string().ends_with("no room for its 3 special tokens"), "{error}");
}

#[test]
fn files_read_as_editors_and_python_save_them() {
    let (_folder, path) = save(&words(json!({})), &json!({}));
    fs::write(&path, format!("\u{feff}{:#}", words(json!({}))).replace('\n', "\r\n")).unwrap();
    let config =
        "\u{feff}{\r\n\"n_positions\": 3,\r\n\"range\": [-Infinity, NaN, Infinity]\r\n}\r\n";
    fs::write(path.with_file_name("config.json"), config).unwrap();
    assert_eq!(Tokenizer::builder(&path).unwrap().build().unwrap().max_length(), Some(3));

    fs::write(path.with_file_name("config.json"), "{\"n_positions\": 3").unwrap();
    let builder = Tokenizer::builder(&path).unwrap();
    let error = builder.clone().build().unwrap_err().to_string();
    assert!(error.contains("config.json: EOF while parsing"), "{error}");
    assert_eq!(builder.max_length(5).build().unwrap().max_length(), Some(5));
}

#[test]
fn a_file_that_the_library_panics_on_is_an_error_that_names_it() {
    for (charsmap, cause) in [(json!(null), "has no `precompiled_charsmap`"), (json!("?"), "")] {
        let normalizer = json!({"type": "Precompiled", "precompiled_charsmap": charsmap});
        let (_folder, path) = save(&words(json!({"normalizer": normalizer})), &json!({}));
        let error = Tokenizer::builder(&path).unwrap_err().to_string();
        let start = format!("{}: cannot read a tokenizer: ", path.display());
        assert!(error.starts_with(&start) && error.contains(cause), "{error}");
    }

    // This one loads, though its template names a token that it does not define.
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}]);
    let template =
        json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": {}});
    let tokenizer =
        builder(&words(json!({"post_processor": template})), &json!({})).build().unwrap();
    let error = tokenizer.encode("red").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panicked);
    assert!(error.to_string().contains("tokenizer.json: the tokenizer failed: "), "{error}");
}
