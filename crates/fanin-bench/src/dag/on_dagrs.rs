//! dagrs runs a graph once at a time, so each caller has its own and resets it between runs.

use std::sync::{Arc, Mutex};

use anyhow::Context;
use dagrs::{
    Action, Content, DefaultNode, EnvVar, Graph, InChannels, NodeTable, OutChannels, Output,
};
use fanin::{Tensor, async_trait};

use super::{Contender, Probe, Shape};

/// Carries a run's input to the source, and its output from the sink.
type Hatch = Arc<Mutex<Option<Tensor>>>;

pub struct Dagrs {
    graph: Graph,
    hatch: Hatch,
}

struct Forward {
    node: usize,
    is_sink: bool,
    probe: Probe,
    hatch: Hatch,
}

#[async_trait]
impl Action for Forward {
    async fn run(
        &self,
        inputs: &mut InChannels,
        outputs: &mut OutChannels,
        _: Arc<EnvVar>,
    ) -> Output {
        // Receiving on every edge is what makes a dagrs node wait for its parents.
        let first = inputs.map(Result::ok).await.into_iter().next().flatten();
        self.probe.visit(self.node).await;
        let content = first.or_else(|| self.hatch.lock().unwrap().take().map(Content::new));
        match content {
            Some(content) if self.is_sink => *self.hatch.lock().unwrap() = content.get().cloned(),
            Some(content) => _ = outputs.broadcast(content).await,
            None => {}
        }
        Output::empty()
    }
}

impl Contender for Dagrs {
    async fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> anyhow::Result<Vec<Self>> {
        let build = |_| {
            let (mut graph, mut table, hatch) =
                (Graph::new(), NodeTable::default(), Hatch::default());
            let mut ids = Vec::new();
            for (node, parents) in shape.parents.iter().enumerate() {
                let action =
                    Forward { node, is_sink: node + 1 == shape.len(), probe, hatch: hatch.clone() };
                ids.push(graph.add_node(DefaultNode::with_action(
                    node.to_string(),
                    action,
                    &mut table,
                ))?);
                parents.iter().try_for_each(|&parent| graph.add_edge(ids[parent], [ids[node]]))?;
            }
            graph.set_env(EnvVar::new(table));
            Ok(Self { graph, hatch })
        };
        (0..callers).map(build).collect()
    }

    async fn run(&mut self, input: Tensor) -> anyhow::Result<Tensor> {
        *self.hatch.lock().unwrap() = Some(input);
        self.graph.async_start().await?;
        self.graph.reset().await?;
        self.hatch.lock().unwrap().take().context("the sink got nothing")
    }
}
