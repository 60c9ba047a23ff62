//! `fanin-bench dynamic`: maps, streams, caches and tenants, beside the same jobs in plain Tokio.

mod cache;
mod emit;
mod map;
mod tenants;

use std::time::{Duration, Instant};

use fanin::{Executor, GraphBuilder, Plan};

use crate::measure::{Bench, Sampler, per_operation};

pub fn run(bench: &mut Bench) -> anyhow::Result<()> {
    type Case = fn(&mut Bench) -> anyhow::Result<()>;
    let cases: [(&str, Case); 4] = [
        ("map-200", map::run),
        ("emit", emit::run),
        ("cache-hit", cache::run),
        ("tenants", tenants::run),
    ];
    for (name, case) in cases {
        if bench.wants_case(name) {
            case(bench)?;
        }
    }
    Ok(())
}

fn load(bench: &Bench, graph: GraphBuilder) -> anyhow::Result<Plan> {
    Ok(bench.runtime.block_on(Executor::builder().build()?.load(&graph.build()?))?)
}

/// Nanoseconds for each of the `operations` that one `job` does, with one caller on a worker.
fn sampler<F>(
    bench: &Bench,
    operations: usize,
    job: impl Fn() -> F + Clone + Send + 'static,
) -> anyhow::Result<Sampler<'static>>
where
    F: Future<Output = anyhow::Result<()>> + Send,
{
    let runtime = bench.runtime.clone();
    per_operation(operations, move |repeats| -> anyhow::Result<Duration> {
        let job = job.clone();
        runtime.block_on(runtime.spawn(async move {
            let start = Instant::now();
            for _ in 0..repeats {
                job().await?;
            }
            Ok(start.elapsed())
        }))?
    })
}
