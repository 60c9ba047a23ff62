//! 200 trivial items, 32 at a time, with their results in order.

use anyhow::ensure;
use fanin::{Graph, Request};
use tokio::task::JoinSet;

use super::{load, sampler};
use crate::measure::Bench;

const ITEMS: u64 = 200;
const CONCURRENCY: usize = 32;

async fn double(item: u64) -> anyhow::Result<u64> {
    Ok(item * 2)
}

fn check(results: &[u64]) -> anyhow::Result<()> {
    ensure!(results.iter().copied().eq((0..ITEMS).map(|item| item * 2)), "wrong results");
    Ok(())
}

pub(super) fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let mut body = Graph::builder("double");
    let item = body.input_value::<u64>("item");
    let doubled = body.task("double", item, |item, _| double(item));
    body.output("doubled", doubled);
    let mut graph = Graph::builder("map");
    let items = graph.input_value::<Vec<u64>>("items");
    let all = graph
        .map("all", &body.build()?)
        .each(item, items)
        .concurrency(CONCURRENCY)
        .collect(doubled);
    graph.output("all", all);
    let plan = load(bench, graph)?;

    let ours = move || {
        let run = plan.run(Request::new().value(items, (0..ITEMS).collect()));
        async move { check(run.await?.get(all)?) }
    };
    let theirs = async || check(&with_join_set((0..ITEMS).collect()).await?);
    let each = ITEMS as usize;
    let contenders =
        vec![("fanin", sampler(bench, each, ours)?), ("lean-tokio", sampler(bench, each, theirs)?)];
    bench.compare("map-200", "ns", contenders)
}

async fn with_join_set(items: Vec<u64>) -> anyhow::Result<Vec<u64>> {
    let (mut results, mut running) = (vec![0; items.len()], JoinSet::new());
    let mut unstarted = items.into_iter().enumerate();
    loop {
        for (index, item) in unstarted.by_ref().take(CONCURRENCY - running.len()) {
            running.spawn(async move { (index, double(item).await) });
        }
        let Some(joined) = running.join_next().await else { return Ok(results) };
        let (index, result) = joined?;
        results[index] = result?;
    }
}
