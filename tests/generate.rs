//! SmolLM2 by its name, against transformers.

use fanin::metrics::Reading;
use fanin::{Device, Executor};
use fanin_models::{Generator, Message, Pretrained};
use fanin_onnx::{Embedded, Ort};
use futures::future::{try_join, try_join_all};
use serde::Deserialize;
use serde_json::Value;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PAGE_BYTES: u64 = 32 * 46_080;

#[derive(Deserialize)]
struct Reference {
    messages: Vec<Value>,
    prompt_tokens: usize,
    greedy_tokens: Vec<u32>,
    text: String,
}

impl Reference {
    /// Returns how many tokens were found in the cache.
    async fn check(&self, generator: &Generator, tenant: &str) -> fanin::Result<usize> {
        let messages =
            self.messages.iter().map(|it| Message::user(it["content"].as_str().unwrap()));
        let reply =
            generator.chat(messages).max_tokens(self.greedy_tokens.len()).tenant(tenant).await?;
        assert_eq!((&reply.token_ids, &reply.text), (&self.greedy_tokens, &self.text));
        assert_eq!(reply.prompt_tokens, self.prompt_tokens);
        Ok(reply.cached_tokens)
    }
}

async fn assert_greedy_tokens(device: impl Device) -> anyhow::Result<()> {
    let all: Value = serde_json::from_str(include_str!("data/task-references.json"))?;
    let [rivers, compiler] = <[Reference; 2]>::deserialize(&all["generate"][MODEL])?;
    let executor = Executor::builder().measure(true).device("onnx", device).build()?;
    let model = Pretrained::new(format!("hf:{MODEL}"));
    let generator = Generator::load(&executor, model.clone()).await?;
    assert_eq!(rivers.check(&generator, "alone").await?, 0);
    assert_eq!(rivers.check(&generator, "alone").await?, 32);

    let others =
        (1..15).map(|len| generator.complete_ids(vec![1000 + len; len as usize]).max_tokens(12));
    let both = try_join(rivers.check(&generator, "one"), compiler.check(&generator, "two"));
    try_join(both, try_join_all(others.map(IntoFuture::into_future))).await?;

    // The later sequence has two of the three pages, and must give them up when the earlier one needs its second.
    let small = Generator::load(&executor, model.name("small").cache_bytes(3 * PAGE_BYTES)).await?;
    let long = small.complete_ids(vec![1000; 20]).max_tokens(30).ignore_eos(true).tenant("first");
    let mut long = long.stream();
    futures::StreamExt::next(&mut long).await;
    try_join(compiler.check(&small, "first"), long.finish()).await?;
    let plans = executor.metrics().plans;
    let nodes = plans.iter().filter(|plan| plan.name == "small").flat_map(|plan| &plan.nodes);
    let set_aside: Vec<_> =
        nodes.filter_map(|it| it.reading("fanin_generation_set_aside_total")).collect();
    assert_eq!(set_aside, [&Reading::Number(1)]);
    Ok(())
}

#[tokio::test]
#[ignore = "downloads a model; see tests/interop/run"]
async fn by_name_greedy_tokens_equal_transformers() -> anyhow::Result<()> {
    assert_greedy_tokens(Embedded::new()).await
}

#[tokio::test]
#[ignore = "downloads a model, and needs ONNX Runtime; see tests/interop/run"]
async fn by_name_greedy_tokens_equal_transformers_on_onnx_runtime() -> anyhow::Result<()> {
    assert_greedy_tokens(Ort::new()).await
}
