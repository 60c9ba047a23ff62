//! The same graph, batching and early refusal as the `service` example.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fanin::{Batching, ErrorKind, Executor, Graph, Plan, Request, Spec, Tensor, async_trait};
use fanin_onnx::Embedded;
use fanin_pipeline::steps;

use super::Service;
use crate::model::{INPUTS, OUTPUT};

pub(super) struct OnFanin {
    executor: Executor,
    plan: Plan,
}

impl OnFanin {
    pub(super) async fn load(
        model: &Path,
        tokenizer: &Path,
        threads: usize,
    ) -> anyhow::Result<Self> {
        let mut graph = Graph::builder("embed");
        let text = graph.input("text", Spec::bytes().dim("batch"));
        let tokens @ [_, mask, _] =
            graph.node("tokenize", steps::tokenize(tokenizer)?).input(text).outputs(INPUTS);
        let encode = graph.node("encode", fanin_onnx::file(model)).on("onnx");
        let encode = encode.batch(Batching::new(16).pad(["sequence_length"], 96));
        let [hidden] = encode.inputs(tokens).outputs([OUTPUT]);
        let mean = graph.node("pool", steps::mean_pool()).inputs([hidden, mask]).output();
        let unit = graph.node("normalize", steps::normalize()).input(mean).output();
        graph.output("embedding", unit);

        let builder = Executor::builder().device("onnx", Embedded::new().threads(threads));
        let executor = builder.refuse_early(true).build()?;
        Ok(Self { plan: executor.load(&graph.build()?).await?, executor })
    }
}

#[async_trait]
impl Service for OnFanin {
    async fn embed(&self, text: Arc<str>, deadline: Instant) -> anyhow::Result<Option<Vec<f32>>> {
        let result = self.plan.run(Request::new().input("text", [&*text]).deadline(deadline)).await;
        match result.as_ref().map_err(fanin::Error::kind) {
            Err(ErrorKind::Overloaded | ErrorKind::DeadlineExceeded) => Ok(None),
            _ => Ok(Some(result?.take::<Tensor>("embedding")?.into_vec()?)),
        }
    }

    async fn drain(&self) {
        while !self.executor.gauges().is_at_rest() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
