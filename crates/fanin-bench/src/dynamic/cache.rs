//! A whole run of one node whose result is in its cache: a short text in, 384 floats out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::ensure;
use fanin::{Cache, Graph, Inputs, Request, Spec, Tensor};

use super::{load, sampler};
use crate::measure::{Bench, Sampler};

const TEXT: &str = "How do I cancel a run that has started?";
const WIDTH: usize = 384;
const TTL: Duration = Duration::from_secs(600);

pub(super) fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let vector = Tensor::from(vec![0.5_f32; WIDTH]);
    let contenders = vec![
        ("fanin", one_node(bench, vector.clone(), Some(Cache::new(64 << 20).ttl(TTL)))?),
        ("empty-node", one_node(bench, vector.clone(), None)?),
        ("lean-tokio", by_hand(bench, vector)?),
    ];
    bench.compare("cache-hit", "ns", contenders)
}

fn one_node(
    bench: &Bench,
    vector: Tensor,
    cache: Option<Cache>,
) -> anyhow::Result<Sampler<'static>> {
    let mut graph = Graph::builder("embed");
    let text = graph.input("text", Spec::bytes());
    let inputs = text.with(|node| cache.into_iter().fold(node, |node, cache| node.cache(cache)));
    let embedding = graph.task("embed", inputs, async move |_, _| Ok(vector));
    graph.output("embedding", embedding);
    let (plan, input) = (load(bench, graph)?, Tensor::from([TEXT]));
    sampler(bench, 1, move || {
        let run = plan.run(Request::new().input(text, input.clone()));
        async move { check(run.await?.get(embedding)?) }
    })
}

/// A task that looks into a map under a lock, which has no bound.
fn by_hand(bench: &Bench, vector: Tensor) -> anyhow::Result<Sampler<'static>> {
    let kept =
        Arc::new(Mutex::new(HashMap::from([(TEXT.to_owned(), (vector, Instant::now() + TTL))])));
    sampler(bench, 1, move || {
        let kept = kept.clone();
        let task = tokio::spawn(async move {
            let (vector, expires) = kept.lock().ok()?.get(TEXT)?.clone();
            (Instant::now() < expires).then_some(vector)
        });
        async move { check(&task.await?.ok_or_else(|| anyhow::anyhow!("a miss"))?) }
    })
}

fn check(vector: &Tensor) -> anyhow::Result<()> {
    ensure!(vector.len() == WIDTH, "a wrong result");
    Ok(())
}
