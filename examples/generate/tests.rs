//! A decoder of one attention head with random weights.

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const VOCABULARY: i64 = 50;
const POSITIONS: i64 = 24;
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
        .int_weight("keys_axis", [1], &[2])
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
        .operator("Unsqueeze", ["position_ids", "keys_axis"], "query_place")
        .operator("LessOrEqual", ["key_place", "query_place"], "is_earlier")
        .operator("Where", ["is_earlier", "scores", "never"], "causal")
        .operator("Softmax", ["causal"], "attention")
        .operator("MatMul", ["attention", "present.0.value"], "attended")
        .operator("Squeeze", ["attended", "heads_axis"], "mixed")
        .operator("Add", ["mixed", "embedded"], "hidden")
        .operator("MatMul", ["hidden", "to_logits"], "logits")
        .output("logits", Spec::f32().dim("batch").dim("fresh").dim(VOCABULARY as usize))
        .output("present.0.key", cache("all"))
        .output("present.0.value", cache("all"))
}

async fn load(model: ModelBuilder, ends: &[u32]) -> anyhow::Result<(Executor, Decoder)> {
    let folder = tempfile::tempdir()?;
    let config = serde_json::json!({ "n_positions": POSITIONS, "eos_token_id": ends });
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    std::fs::write(folder.path().join("model.onnx"), model.to_bytes())?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let decoder = Decoder::load(&executor, folder.path()).await?;
    Ok((executor, decoder))
}

async fn continuation(decoder: &Decoder, prompt: &[u32], most: usize) -> anyhow::Result<Vec<u32>> {
    decoder.generate(prompt.to_vec(), Request::new()).await?.take(most).try_collect().await
}

#[tokio::test]
async fn cached_and_uncached_decoding_agree_up_to_the_last_position() -> anyhow::Result<()> {
    let (_, decoder) = load(model(), &[]).await?;
    let cached = continuation(&decoder, &[3, 14, 15], 99).await?;
    let mut text = vec![3, 14, 15];
    while text.len() <= POSITIONS as usize {
        text.extend(continuation(&decoder, &text, 1).await?);
    }
    assert_eq!(cached, text[3..]);
    // Only the cache carries the first token on.
    assert_ne!(cached, continuation(&decoder, &[40, 14, 15], 99).await?);

    let (_, ending) = load(model(), &[cached[5]]).await?;
    let before_the_end = cached.split(|&token| token == cached[5]).next().unwrap();
    assert_eq!(continuation(&ending, &[3, 14, 15], 99).await?, before_the_end);
    Ok(())
}

#[tokio::test]
async fn a_reader_that_leaves_stops_the_decoder() -> anyhow::Result<()> {
    let (executor, decoder) = load(model(), &[]).await?;
    let (reader, writer) = std::io::pipe()?;
    let (mut reader, mut count) = (Some(reader), 0);
    let pieces = decoder.generate(vec![3], Request::new()).await?.map_ok(|token| {
        count += 1;
        reader.take_if(|_| count == 4);
        token.to_string()
    });
    send(pieces, writer).await?;
    executor.shutdown().await;
    let model = executor.devices().into_iter().find(|device| device.name == "onnx");
    assert_eq!(model.map(|device| device.total_calls), Some(4));
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_decoded_says_why() -> anyhow::Result<()> {
    let (_, decoder) = load(model(), &[]).await?;
    let refusal = async |prompt| continuation(&decoder, prompt, 1).await.unwrap_err().to_string();
    assert_eq!(refusal(&[]).await, "the prompt is empty");
    assert_eq!(refusal(&[1; 25]).await, "the prompt has 25 tokens, and the model takes 24");

    let error = load(model().input("pixels", Spec::f32()), &[]).await.err().unwrap();
    assert_eq!(error.root_cause().to_string(), r#"input "pixels" is not one of a plain decoder"#);
    Ok(())
}
