//! fanin's set-ups, and the requests that they get.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use fanin::Executor;
use fanin_models::{Generator, PendingCompletion, Precision, Pretrained};
use fanin_onnx::{Embedded, Ort};
use futures::future::try_join_all;
use tokio::runtime::Runtime;

use crate::measure::Bench;

const MODEL: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
pub const NEW_TOKENS: usize = 48;

pub struct Subject {
    pub name: &'static str,
    pub generator: Generator,
    pub runtime: Arc<Runtime>,
}

/// Random tokens, so that no prompt finds another's in a cache.
pub fn prompt(tokens: usize) -> Vec<u32> {
    (0..tokens).map(|_| fastrand::u32(1000..40_000)).collect()
}

/// They have 56 to 72 tokens, and 64 on average.
pub fn prompts(count: usize) -> Vec<Vec<u32>> {
    let step = |index: usize| [0, 8, 4, 2, 6, 1, 7, 3, 5][index.div_ceil(2) % 9];
    (0..count).map(|at| prompt(if at % 2 == 0 { 64 + step(at) } else { 64 - step(at) })).collect()
}

impl Subject {
    pub fn all(bench: &Bench, f32_copy: Option<&Path>) -> anyhow::Result<Vec<Self>> {
        let setups = [
            ("fanin", Some(Pretrained::new(MODEL))),
            ("fanin-ort", Some(Pretrained::new(MODEL))),
            ("fanin-int8", Some(Pretrained::new(MODEL).precision(Precision::Int8))),
            ("fanin-f32-file", f32_copy.map(Pretrained::new)),
        ];
        let mut all = Vec::new();
        for (name, model) in setups {
            let Some(model) = model.filter(|_| bench.wants_contender(name)) else { continue };
            let executor = Executor::builder().threads(bench.threads);
            let executor = match name {
                "fanin-ort" => executor.device("onnx", Ort::new()),
                _ => executor.device("onnx", Embedded::new()),
            };
            let generator = bench.runtime.block_on(Generator::load(&executor.build()?, model))?;
            all.push_mut(Self { name, generator, runtime: bench.runtime.clone() })
                .time(prompts(16))?;
        }
        Ok(all)
    }

    pub fn call(&self, prompt: Vec<u32>, new_tokens: usize) -> PendingCompletion {
        self.generator.complete_ids(prompt).max_tokens(new_tokens).temperature(0.0).ignore_eos(true)
    }

    /// The seconds until requests that arrive together are all answered.
    pub fn time(&self, prompts: Vec<Vec<u32>>) -> anyhow::Result<f64> {
        let (start, calls) =
            (Instant::now(), prompts.into_iter().map(|it| self.call(it, NEW_TOKENS)));
        let all = self
            .runtime
            .block_on(async { try_join_all(calls.map(IntoFuture::into_future)).await })?;
        ensure!(
            all.iter().all(|it| it.token_ids.len() == NEW_TOKENS && it.cached_tokens == 0),
            "{} has skipped work",
            self.name
        );
        Ok(start.elapsed().as_secs_f64())
    }
}
