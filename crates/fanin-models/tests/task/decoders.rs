//! Each decoder that fanin builds, against transformers.

use fanin::{DType, Executor, Request};
use fanin_models::test::TinyDecoder;
use fanin_models::{Generator, Precision, Pretrained};
use fanin_onnx::Ort;
use fanin_onnx::decoder::{Batch, Page};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::support::{Repository, assert_close, assert_says, executor, executor_with, reference};

#[derive(Deserialize)]
struct Case {
    family: String,
    settings: Map<String, Value>,
    /// The first twelve, after the prompt.
    logits: Vec<f32>,
    greedy: Vec<u32>,
}

fn prompt() -> Vec<u32> {
    reference::<String>("/decoders/prompt").bytes().map(u32::from).collect()
}

async fn logits(executor: &Executor, model: Pretrained) -> Vec<f32> {
    let graph = model.read().await.unwrap().model().graph("cpu").unwrap();
    let (ids, mut batch): (Vec<i64>, _) =
        (prompt().into_iter().map(i64::from).collect(), Batch::new());
    batch.push(0, ids.len(), (0..4).map(|_| Page::new(2)));
    let request = Request::new()
        .input("position_ids", Vec::from_iter(0..ids.len() as i64))
        .input("rows", [ids.len() as i64 - 1])
        .input("input_ids", ids);
    let outputs = executor.load(&graph).await.unwrap().run(request.context(batch)).await.unwrap();
    outputs.slice::<f32>("logits").unwrap()[..12].into()
}

async fn assert_all_equal_transformers(executor: &Executor) {
    for case in reference::<Vec<Case>>("/decoders/cases") {
        let repository = Repository::of_decoder(TinyDecoder::new(&case.family));
        let repository = case
            .settings
            .into_iter()
            .fold(repository, |it, (key, value)| it.configured(&key, value));
        assert_close(&logits(executor, repository.model()).await, &case.logits, 1e-4);
        // With such small steps, most of them have no logits.
        let generator =
            Generator::load(executor, repository.model().batch_tokens(7)).await.unwrap();
        let call = generator.complete_ids(prompt()).max_tokens(case.greedy.len()).ignore_eos(true);
        assert_eq!(call.await.unwrap().token_ids, case.greedy, "{}", case.family);
    }
}

#[tokio::test]
async fn every_family_and_scaling_equals_transformers() {
    assert_all_equal_transformers(&executor()).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
async fn every_family_and_scaling_equals_transformers_on_onnx_runtime() {
    assert_all_equal_transformers(&executor_with(Ort::new().threads(2))).await;
}

#[tokio::test]
async fn narrower_weights_give_nearly_the_same() {
    let exact: Vec<f32> = reference("/decoders/cases/0/logits");
    for (dtype, precision, tolerance) in [
        (DType::F16, Precision::F32, 0.005),
        (DType::BF16, Precision::F32, 0.05),
        (DType::F32, Precision::Int8, 0.15),
    ] {
        let repository = Repository::of_decoder(TinyDecoder::new("Llama").stored_as(dtype));
        assert_close(
            &logits(&executor(), repository.model().precision(precision)).await,
            &exact,
            tolerance,
        );
    }
}

#[tokio::test]
async fn a_setting_that_is_not_implemented_is_refused_by_its_name() {
    for (key, value, expected) in [
        ("rope_scaling", json!({ "rope_type": "longrope" }), "`rope_scaling` of type \"longrope\""),
        ("rope_scaling", json!({ "type": "yarn" }), "no usable `factor`"),
        ("partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
        ("use_sliding_window", json!(true), "`use_sliding_window`"),
        ("layer_types", json!(["full_attention", "sliding_attention"]), "`layer_types`"),
        ("quantization_config", json!({ "bits": 4 }), "`quantization_config`"),
        ("hidden_act", json!("xielu"), "\"xielu\""),
        ("num_key_value_heads", json!(3), "cannot share 3 heads"),
        ("vocab_size", json!(300), "config.json calls for [300, 16]"),
        ("model_type", json!("gemma"), "--task text-generation-with-past"),
    ] {
        let repository = Repository::of_decoder(TinyDecoder::new("Qwen2")).configured(key, value);
        assert_says(repository.model().read().await, expected);
    }
}
