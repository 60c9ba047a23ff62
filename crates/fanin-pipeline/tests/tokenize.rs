//! The step `tokenize` in pipeline files.

use std::fs;

use fanin::{Request, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use serde_json::json;

/// Runs a file whose node `tokenize` has `keys`, and then the `rest`. `fixed.onnx` takes rows of four tokens.
async fn run(keys: &str, rest: &str, output: &str) -> anyhow::Result<Tensor> {
    let tokenizer = json!({
        "padding": {
            "strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 9, "pad_type_id": 0, "pad_token": "_",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "red": 1, "fox": 2}, "unk_token": "?"},
    });
    let four = Spec::i64().dim("batch").dim(4);
    let model = ModelBuilder::new().input("ids", four.clone()).operator("Identity", ["ids"], "y");
    let pipeline = format!(
        r#"format = 1
        outputs.y = "{output}"
        inputs.text = {{ type = "bytes", shape = ["batch"] }}
        [nodes.tokenize]
        step = "tokenize"
        tokenizer = "tokenizer.json"
        {keys}
        {rest}"#
    );
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    fs::write(folder.path().join("fixed.onnx"), model.output("y", four).to_bytes())?;
    fs::write(folder.path().join("p.toml"), pipeline)?;
    let (_executor, plan) = fanin_pipeline::load(folder.path().join("p.toml")).await?;
    let outputs = plan.run(Request::new().input("text", ["fox", "red red red red fox"])).await?;
    Ok(outputs.tensor("y")?.clone())
}

async fn ids(keys: &str) -> anyhow::Result<Tensor> {
    run(keys, r#"inputs = ["text"]"#, "tokenize.input_ids").await
}

fn rows<const N: usize>(rows: [[i64; N]; 2]) -> Tensor {
    Tensor::new([2, N], rows.concat()).unwrap()
}

#[tokio::test]
async fn keys_choose_how_rows_are_cut_and_padded() {
    for (keys, expected) in [
        ("", rows([[2, 9, 9, 9, 9], [1, 1, 1, 1, 2]])),
        ("max_length = 2", rows([[2, 9], [1, 1]])),
        ("max_length = 2\npad_to = 3", rows([[2, 9, 9], [1, 1, 9]])),
        ("max_length = 2\ntruncate_side = 'left'", rows([[2, 9], [1, 2]])),
        ("max_length = 2\npad_side = 'left'\npad_token = '?'", rows([[0, 2], [1, 1]])),
    ] {
        assert_eq!(ids(keys).await.unwrap(), expected, "{keys}");
    }
    for (keys, cause) in [
        ("max_length = 4\ntruncate = false", "row 1: the text has 5 tokens, and the limit is 4"),
        ("max_length = 0", r#":7: node "tokenize": `max_length` must be at least 1"#),
        ("pad_side = 'top'", "expected `left` or `right`"),
        ("max_lenght = 4", r#"did you mean "max_length"?"#),
    ] {
        let error = ids(keys).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_second_input_makes_pairs_and_a_key_adds_offsets() {
    for inputs in
        [r#"inputs = ["text", "text"]"#, r#"inputs = { text_pair = "text", text = "text" }"#]
    {
        let types = run("max_length = 4", inputs, "tokenize.token_type_ids").await.unwrap();
        assert_eq!(types, rows([[0, 1, 0, 0], [0, 0, 1, 1]]));
    }
    let offsets =
        run("max_length = 2\noffsets = true", "inputs = 'text'", "tokenize.offsets").await;
    assert_eq!(offsets.unwrap(), rows([[0, 3, 0, 0], [0, 3, 4, 7]]).reshape([2, 2, 2]).unwrap());
}

#[tokio::test]
async fn a_model_that_takes_one_length_gets_it_without_a_key() {
    let wired = |value| {
        format!(
            r#"inputs = ["text"]
            [nodes.merge]
            step = "first-present"
            inputs = ["tokenize.input_ids"]
            [nodes.model]
            model = "fixed.onnx"
            inputs = ["{value}"]"#
        )
    };
    for value in ["tokenize.input_ids", "merge"] {
        assert_eq!(run("", &wired(value), "model").await.unwrap(), rows([[2, 9, 9, 9], [1; 4]]));
    }
    let error = run("max_length = 5", &wired("merge"), "model").await.unwrap_err().to_string();
    let cause = r#"for node "model": `max_length` is 5, but rows must have 4 tokens"#;
    assert!(error.ends_with(cause), "{error}");
}
