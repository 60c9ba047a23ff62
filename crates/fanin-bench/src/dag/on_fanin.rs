use std::sync::Arc;
use std::time::Duration;

use fanin::{Call, Executor, Graph, Plan, Program, Request, Spec, Tensor, Value};

use super::{Contender, Probe, Shape};

#[derive(Clone)]
pub struct Fanin<const FUSED: bool> {
    plan: Plan,
    input: Value,
    output: Value,
}

pub fn forwarding_graph(shape: &Shape, probe: Probe) -> fanin::Result<Graph> {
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
        values.push(graph.node(node.to_string(), forward).inputs(inputs).output());
    }
    graph.output("output", values[shape.len() - 1]);
    graph.build()
}

impl<const FUSED: bool> Fanin<FUSED> {
    pub async fn load(graph: &Graph) -> anyhow::Result<(Executor, Self)> {
        let executor = Executor::builder().fuse_chains(FUSED).build()?;
        let plan = executor.load(graph).await?;
        Ok((
            executor,
            Self { plan, input: graph.handle("input")?, output: graph.handle("output")? },
        ))
    }
}

impl<const FUSED: bool> Contender for Fanin<FUSED> {
    async fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> anyhow::Result<Vec<Self>> {
        Ok(vec![Self::load(&forwarding_graph(shape, probe)?).await?.1; callers])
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
