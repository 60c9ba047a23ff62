//! What a benchmark found, as text or JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use fanin::Graph;
use fanin::metrics::{NodeMetrics, PlanMetrics};
use serde::Serialize;

use super::load::Tally;
use crate::output;

#[derive(Serialize)]
pub struct Report {
    succeeded: usize,
    failed: BTreeMap<String, u64>,
    seconds: f64,
    runs_per_second: f64,
    latency_ms: Option<Latency>,
    nodes: Vec<Node>,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

/// Times are means.
#[derive(Serialize)]
struct Node {
    name: String,
    calls: u64,
    batch_size: f64,
    waiting_ms: f64,
    computing_ms: f64,
    share: f64,
}

impl Report {
    /// `before` is what the warm-up left in the metrics.
    pub fn new(graph: &Graph, tally: &Tally, before: &PlanMetrics, after: &PlanMetrics) -> Self {
        let Tally { latencies, failures, elapsed } = tally;
        let at = |share: f64| {
            let rank = (share * latencies.len() as f64).ceil() as usize;
            latencies[rank.max(1) - 1].as_secs_f64() * 1e3
        };
        let mut nodes: Vec<_> = before.nodes.iter().zip(&after.nodes).map(Node::between).collect();
        let order: BTreeMap<_, _> =
            graph.outline().nodes.into_iter().map(|it| it.name).zip(0..).collect();
        nodes.sort_by_key(|node| order.get(&node.name).copied().unwrap_or(usize::MAX));
        let total = nodes.iter().map(|node| node.share).sum::<f64>().max(f64::MIN_POSITIVE);
        nodes.iter_mut().for_each(|node| node.share /= total);
        Self {
            succeeded: latencies.len(),
            failed: failures.iter().map(|(kind, (count, _))| (kind.clone(), *count)).collect(),
            seconds: elapsed.as_secs_f64(),
            runs_per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
            latency_ms: (!latencies.is_empty()).then(|| Latency {
                p50: at(0.5),
                p90: at(0.9),
                p99: at(0.99),
                max: at(1.0),
            }),
            nodes,
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let time = |ms: f64| format!("{:.2?}", Duration::from_secs_f64(ms.max(0.0) / 1e3));
        let Self { succeeded, seconds, runs_per_second, .. } = self;
        let mut lines =
            vec![format!("throughput  {runs_per_second:.1} runs/s: {succeeded} in {seconds:.2}s")];
        lines.extend(self.failed.iter().map(|(kind, count)| format!("failed      {count} {kind}")));
        lines.extend(self.latency_ms.iter().map(|it| {
            let [p50, p90, p99, max] = [it.p50, it.p90, it.p99, it.max].map(time);
            format!("latency     p50 {p50}  p90 {p90}  p99 {p99}  max {max}")
        }));
        let header = ["node", "calls", "batch", "waiting", "computing", "share"].map(String::from);
        let row = |node: &Node| {
            let (batch, share) =
                (format!("{:.1}", node.batch_size), format!("{:.1}%", 100.0 * node.share));
            [
                node.name.clone(),
                node.calls.to_string(),
                batch,
                time(node.waiting_ms),
                time(node.computing_ms),
                share,
            ]
        };
        lines.push(String::new());
        lines.extend(output::table([header].into_iter().chain(self.nodes.iter().map(row))));
        lines
    }
}

impl Node {
    /// Its share is in seconds for now.
    fn between((before, after): (&NodeMetrics, &NodeMetrics)) -> Self {
        let mean = |of: fn(&NodeMetrics) -> &fanin::metrics::Histogram| {
            (of(after).sum() - of(before).sum())
                / (of(after).count() - of(before).count()).max(1) as f64
        };
        Self {
            name: after.name.clone(),
            calls: after.batch_size.count() - before.batch_size.count(),
            batch_size: mean(|it| &it.batch_size),
            waiting_ms: 1e3 * mean(|it| &it.waiting),
            computing_ms: 1e3 * mean(|it| &it.computing),
            share: after.computing.sum() - before.computing.sum(),
        }
    }
}
