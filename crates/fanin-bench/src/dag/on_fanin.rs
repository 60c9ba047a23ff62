use std::sync::Arc;
use std::time::Duration;

use fanin::{Call, Executor, Graph, Plan, Program, Request, Retry, Spec, Tensor, Value};

use super::{Contender, Probe, Shape};

/// `SERVED` sets it up as the manual does for a service: it measures, refuses early, and retries one node.
#[derive(Clone)]
pub struct Fanin<const FUSED: bool, const SERVED: bool = false> {
    plan: Plan,
    input: Value,
    output: Value,
}

pub fn forwarding_graph(shape: &Shape, probe: Probe, retries_one: bool) -> fanin::Result<Graph> {
    let mut graph = Graph::builder(shape.name.as_str());
    let input = graph.input("input", Spec::f32().dim("n"));
    let mut values: Vec<Value> = Vec::new();
    for (node, parents) in shape.parents.iter().enumerate() {
        let forward = Program::task(async move |mut call: Call| {
            probe.visit(node).await;
            Ok(call.take_input(0)?)
        });
        let inputs =
            parents.iter().map(|&parent| values[parent]).chain(parents.is_empty().then_some(input));
        let is_retried = retries_one && node == shape.len() / 2;
        let node = graph.node(node.to_string(), forward).inputs(inputs);
        values.push(if is_retried { node.retry(Retry::new(3)) } else { node }.output());
    }
    graph.output("output", values[shape.len() - 1]);
    graph.build()
}

impl<const FUSED: bool, const SERVED: bool> Fanin<FUSED, SERVED> {
    pub async fn load(graph: &Graph) -> anyhow::Result<(Executor, Self)> {
        let executor =
            Executor::builder().fuse_chains(FUSED).measure(SERVED).refuse_early(SERVED).build()?;
        let plan = executor.load(graph).await?;
        Ok((
            executor,
            Self { plan, input: graph.handle("input")?, output: graph.handle("output")? },
        ))
    }
}

impl<const FUSED: bool, const SERVED: bool> Contender for Fanin<FUSED, SERVED> {
    async fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> anyhow::Result<Vec<Self>> {
        Ok(vec![Self::load(&forwarding_graph(shape, probe, SERVED)?).await?.1; callers])
    }

    async fn run(&mut self, input: Tensor) -> anyhow::Result<Tensor> {
        Ok(self.plan.run(Request::new().input(self.input, input)).await?.take(self.output)?)
    }

    async fn run_within(&mut self, input: Tensor, limit: Duration) -> anyhow::Result<Tensor> {
        Ok(self
            .plan
            .run(Request::new().input(self.input, input).timeout(limit))
            .await?
            .take(self.output)?)
    }
}
