//! Architectures that fanin does not build, and so runs from their ONNX files.

use fanin::{Dim, Spec};
use fanin_models::{Embedder, Pooling, Precision};
use fanin_onnx::test::ModelBuilder;

use crate::support::{Repository, assert_close, assert_says, executor};

const F32: i64 = 1;

fn other() -> Repository {
    Repository::bert().configured("model_type", "gizmo").configured("hidden_size", 1)
}

/// `model` computes `numbers: f32[batch, tokens]`, which become vectors of one element.
fn with_export(model: ModelBuilder) -> Repository {
    let model = model.int_weight("shape", [3], &[0, -1, 1]).operator(
        "Reshape",
        ["numbers", "shape"],
        "last_hidden_state",
    );
    other().with("onnx/model.onnx", model.output("last_hidden_state", Spec::f32()).to_bytes())
}

fn taking(tokens: &Spec) -> ModelBuilder {
    ModelBuilder::new().input("input_ids", tokens.clone()).input("attention_mask", tokens.clone())
}

/// Each token's vector is its id.
pub fn export(tokens: Spec) -> Repository {
    with_export(taking(&tokens).operator("Cast", ["input_ids"], "numbers").int("to", F32))
}

/// Their ids are 0, 7, 2 and 0, 9, 8, 2.
const TEXTS: [&str; 2] = ["a", "ba"];

async fn embed(repository: &Repository, pooling: Pooling) -> Vec<f32> {
    let embedder = Embedder::load(&executor(), repository.model().pooling(pooling)).await.unwrap();
    embedder.embed(TEXTS).await.unwrap().concat()
}

#[tokio::test]
async fn an_export_is_pooled_whatever_it_fixes_or_narrows() {
    let free = || Dim::from("free");
    for tokens in [
        Spec::i64().shape(["batch", "sequence"]),
        Spec::i32().shape(["batch", "sequence"]),
        Spec::i64().dim(1).dim(free()),
        Spec::i64().dim(free()).dim(16),
        Spec::i64().dim(1).dim(16),
        Spec::i64(),
    ] {
        let repository = export(tokens);
        assert_close(&embed(&repository, Pooling::Mean).await, &[3.0, 4.75], 1e-6);
        assert_close(&embed(&repository, Pooling::Cls).await, &[0.0, 0.0], 0.0);
        assert_close(&embed(&repository, Pooling::LastToken).await, &[2.0, 2.0], 0.0);
    }
}

#[tokio::test]
async fn a_decoder_gets_its_positions_and_an_empty_cache() {
    let tokens = Spec::i64().shape(["batch", "sequence"]);
    let model = taking(&tokens)
        .input("position_ids", tokens.clone())
        .input("past_key_values.0.key", Spec::f32().dim("batch").dim(2).dim("past").dim(4))
        .operator("Size", ["past_key_values.0.key"], "cached")
        .operator("Add", ["position_ids", "cached"], "output")
        .operator("Cast", ["output"], "numbers")
        .int("to", F32);
    assert_close(&embed(&with_export(model), Pooling::LastToken).await, &[2.0, 3.0], 0.0);
}

#[tokio::test]
async fn an_export_that_mixes_rows_or_sees_padding_gets_one_text_at_a_time() {
    let tokens = Spec::i64().shape(["batch", "sequence"]);
    let largest = |model: ModelBuilder, axes: &[i64]| {
        let model = model.operator("Cast", ["input_ids"], "ids").int("to", F32);
        with_export(model.operator("ReduceMax", ["ids"], "most").ints("axes", axes).operator(
            "Max",
            ["ids", "most"],
            "numbers",
        ))
    };
    assert_close(&embed(&largest(taking(&tokens), &[0, 1]), Pooling::Cls).await, &[7.0, 9.0], 0.0);

    let unmasked = ModelBuilder::new()
        .input("input_ids", tokens)
        .operator("Cast", ["input_ids"], "ids")
        .int("to", F32);
    let means = unmasked.operator("ReduceMean", ["ids"], "mean").ints("axes", &[1]).operator(
        "Max",
        ["ids", "mean"],
        "numbers",
    );
    assert_close(&embed(&with_export(means), Pooling::Cls).await, &[3.0, 4.75], 1e-6);
}

#[tokio::test]
async fn what_cannot_run_says_why_and_how_to_export_it() {
    let error = other().model().read().await.unwrap_err().to_string();
    assert!(
        error.contains(r#"architecture "gizmo""#)
            && error.contains("optimum-cli export onnx --model"),
        "{error}"
    );
    for (key, value, reason) in [
        ("position_embedding_type", "alibi", r#"positions of the type "alibi""#),
        ("auto_map", "code.py", "defined by code of its own"),
        ("hidden_act", "geglu", r#"the activation "geglu""#),
    ] {
        assert_says(Repository::bert().configured(key, value).model().read().await, reason);
    }
    let pickled = Repository::bert().without("model.safetensors").with("pytorch_model.bin", "");
    assert_says(pickled.model().read().await, "fanin reads no pickle");

    assert_says(
        export(Spec::i64()).model().precision(Precision::Int8).read().await,
        "int8 is only for",
    );
    assert_says(export(Spec::i64().dim(4).dim(8)).model().read().await, "only batches of 4");
    let more =
        taking(&Spec::i64()).input("boxes", Spec::f32()).operator("Identity", ["boxes"], "numbers");
    assert_says(with_export(more).model().read().await, r#"the input "boxes""#);
}

#[tokio::test]
async fn without_modules_an_export_keeps_its_own_pooling_and_a_decoder_takes_its_last_token() {
    let tokens = Spec::i64().shape(["batch", "sequence"]);
    let model = taking(&tokens).operator("Cast", ["input_ids"], "numbers").int("to", F32);
    let pooling = model.operator("ReduceMax", ["numbers"], "sentence_embedding").ints("axes", &[1]);
    let pooled = with_export(pooling.output("sentence_embedding", Spec::f32()));
    assert_eq!(pooled.embedder().await.embed(TEXTS).await.unwrap().concat(), [7.0, 9.0]);
    assert_close(&embed(&pooled, Pooling::Mean).await, &[3.0, 4.75], 1e-6);

    let decoder = export(tokens)
        .configured("architectures", ["GizmoForCausalLM"])
        .configured("position_embedding_type", "absolute");
    let model = decoder.model().task(fanin_models::TaskKind::Embed);
    assert_eq!(model.read().await.unwrap().pooling(), Some(Pooling::LastToken));
    assert_says(model.max_length(41).read().await, "the model takes 40 tokens");
}
