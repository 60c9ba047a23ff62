//! A decoder in Optimum's form, with one attention head and random weights.

use fanin::Spec;
use fanin_models::Generator;
use fanin_models::test::TinyDecoder;
use fanin_onnx::test::ModelBuilder;
use futures::future::try_join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Repository, assert_says, executor};

const VOCABULARY: i64 = 260;
const POSITIONS: i64 = 256;
const WIDTH: i64 = 8;

fn model() -> ModelBuilder {
    let mut random = StdRng::seed_from_u64(1);
    let tables =
        [("words", VOCABULARY), ("places", POSITIONS), ("to_key", WIDTH), ("to_value", WIDTH)];
    let shapes = tables.map(|(name, rows)| (name, [rows, WIDTH]));
    let shapes = shapes.into_iter().chain([("to_logits", [WIDTH, VOCABULARY])]);
    let weights = shapes.fold(ModelBuilder::new(), |model, (name, shape)| {
        let values = (0..shape[0] * shape[1]).map(|_| random.random_range(-1.0..1.0));
        model.weight(name, shape, &values.collect::<Vec<_>>())
    });
    let row = |length| Spec::i64().shape(["batch", length]);
    let cache = |length| Spec::f32().dim("batch").dim(1).dim(length).dim(WIDTH as usize);
    weights
        .input("input_ids", row("fresh"))
        .input("past_key_values.0.key", cache("past"))
        .input("past_key_values.0.value", cache("past"))
        .input("attention_mask", row("all"))
        .input("position_ids", row("fresh"))
        .int_weight("one", [], &[1])
        .int_weight("heads_axis", [1], &[1])
        .int_weight("both_axes", [2], &[1, 2])
        .int_weight("outer_axes", [2], &[1, 3])
        .weight("never", [], &[-1e9])
        .operator("Gather", ["words", "input_ids"], "word")
        .operator("Gather", ["places", "position_ids"], "place")
        .operator("Add", ["word", "place"], "embedded")
        .operator("Unsqueeze", ["embedded", "heads_axis"], "query")
        .operator("MatMul", ["query", "to_key"], "key")
        .operator("MatMul", ["query", "to_value"], "value")
        .operator("Concat", ["past_key_values.0.key", "key"], "present.0.key")
        .int("axis", 2)
        .operator("Concat", ["past_key_values.0.value", "value"], "present.0.value")
        .int("axis", 2)
        .operator("Transpose", ["present.0.key"], "keys")
        .ints("perm", &[0, 1, 3, 2])
        .operator("MatMul", ["query", "keys"], "scores")
        .operator("CumSum", ["attention_mask", "one"], "key_count")
        .operator("Sub", ["key_count", "one"], "key_place")
        .operator("Unsqueeze", ["key_place", "both_axes"], "key_places")
        .operator("Unsqueeze", ["position_ids", "outer_axes"], "query_places")
        .operator("LessOrEqual", ["key_places", "query_places"], "is_earlier")
        .operator("Equal", ["attention_mask", "one"], "is_token")
        .operator("Unsqueeze", ["is_token", "both_axes"], "are_tokens")
        .operator("And", ["is_earlier", "are_tokens"], "is_seen")
        .operator("Where", ["is_seen", "scores", "never"], "causal")
        .operator("Softmax", ["causal"], "attention")
        .operator("MatMul", ["attention", "present.0.value"], "attended")
        .operator("Squeeze", ["attended", "heads_axis"], "mixed")
        .operator("Add", ["mixed", "embedded"], "hidden")
        .operator("MatMul", ["hidden", "to_logits"], "logits")
        .output("logits", Spec::f32().dim("batch").dim("fresh").dim(VOCABULARY as usize))
        .output("present.0.key", cache("all"))
        .output("present.0.value", cache("all"))
}

fn repository(model: ModelBuilder) -> Repository {
    let repository = Repository::of_decoder(TinyDecoder::new("Other"));
    repository.without("model.safetensors").with("onnx/model.onnx", model.to_bytes())
}

#[tokio::test]
async fn sequences_of_any_length_share_calls_and_equal_decoding_without_a_cache() {
    for model in [model(), model().input("use_cache_branch", Spec::bool().dim(1))] {
        let (executor, repository) = (executor(), repository(model));
        let generator =
            Generator::load(&executor, repository.model().batch_tokens(24)).await.unwrap();
        let prompts = [1, 2, 30, 70, 70].map(|len| Vec::from_iter((0..len).map(|at| at * 7 % 250)));
        let call = |prompt: &Vec<u32>| {
            generator.complete_ids(&**prompt).max_tokens(40).ignore_eos(true).into_future()
        };
        let together = try_join_all(prompts.iter().map(call)).await.unwrap();
        assert!(
            executor.devices().iter().all(|device| device.name != "cpu" || device.total_calls < 80)
        );

        let uncached =
            Generator::load(&executor, repository.model().batch_tokens(256)).await.unwrap();
        for (index, (mut text, completion)) in prompts.into_iter().zip(together).enumerate() {
            for &token in &completion.token_ids {
                // Each tenant finds nothing in the cache.
                let next = uncached
                    .complete_ids(&*text)
                    .max_tokens(1)
                    .tenant(format!("{index} {}", text.len()));
                assert_eq!(next.await.unwrap().token_ids, [*text.push_mut(token)]);
            }
        }
    }
}

#[tokio::test]
async fn an_export_that_cannot_generate_says_why() {
    let with_pixels = repository(model().input("pixels", Spec::f32()));
    assert_says(with_pixels.model().read().await, r#"it has the input "pixels""#);
    let plain = ModelBuilder::new().input("input_ids", Spec::i64()).operator(
        "Identity",
        ["input_ids"],
        "logits",
    );
    assert_says(
        repository(plain.output("logits", Spec::i64())).model().read().await,
        "it has no cache",
    );
}
