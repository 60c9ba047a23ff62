//! 1,000 items from one producer to its caller, with room for 32.

use anyhow::ensure;
use fanin::{Graph, Request};
use futures::StreamExt;
use tokio::sync::mpsc;

use super::{load, sampler};
use crate::measure::Bench;

const ITEMS: u64 = 1000;

fn check(sum: u64) -> anyhow::Result<()> {
    ensure!(sum == ITEMS * (ITEMS - 1) / 2, "an item was lost");
    Ok(())
}

pub(super) fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let mut graph = Graph::builder("emit");
    let items = graph.channel::<u64>("items");
    let done = graph.task("count", items, async |items, _| {
        for item in 0..ITEMS {
            items.emit(item).await?;
        }
        Ok(())
    });
    graph.output("done", done);
    let plan = load(bench, graph)?;

    let ours = move || {
        let mut stream = plan.run_streaming(Request::new(), items);
        async move {
            let mut sum = 0;
            while let Some(item) = stream.next().await {
                sum += item?;
            }
            check(sum)
        }
    };
    let theirs = async || {
        let (sender, mut receiver) = mpsc::channel(32);
        let producer = tokio::spawn(async move {
            for item in 0..ITEMS {
                sender.send(item).await?;
            }
            anyhow::Ok(())
        });
        let mut sum = 0;
        while let Some(item) = receiver.recv().await {
            sum += item;
        }
        producer.await??;
        check(sum)
    };
    let each = ITEMS as usize;
    let contenders =
        vec![("fanin", sampler(bench, each, ours)?), ("lean-tokio", sampler(bench, each, theirs)?)];
    bench.compare("emit", "ns", contenders)
}
