//! `fanin-bench scale`: whether a node costs more in a larger graph.

use std::time::Instant;

use crate::dag::{Fanin, Shape, drive, forwarding_graph};
use crate::measure::{Bench, Sampler};

const PHASES: [&str; 3] = ["load", "first-run", "run"];

pub fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let sizes = [1000_usize, 10_000, 100_000];
    let shapes = [
        sizes.map(Shape::chain),
        sizes.map(Shape::fan),
        sizes.map(|nodes| Shape::wave(nodes.isqrt())),
    ];
    for shape in shapes.iter().flatten() {
        for (phase, name) in PHASES.iter().enumerate() {
            let case = format!("{name}/{}", shape.name);
            if bench.wants_case(&case) {
                let sample: Sampler<'_> =
                    Box::new(|| Ok(runtime.block_on(life_of_a_plan(shape))?[phase]));
                bench.compare(&case, "ns/node", vec![("fanin", sample)])?;
            }
        }
    }
    Ok(())
}

/// Nanoseconds a node for each of `PHASES`. Loading includes building the graph.
async fn life_of_a_plan(shape: &Shape) -> anyhow::Result<[f64; 3]> {
    let start = Instant::now();
    let (executor, caller) =
        Fanin::<false>::load(&forwarding_graph(shape, Default::default(), false)?).await?;
    let loading = start.elapsed();
    let mut callers = vec![caller];
    let times =
        [loading, drive(&mut callers, 1, None).await?, drive(&mut callers, 3, None).await? / 3];
    executor.shutdown().await;
    Ok(times.map(|time| time.as_nanos() as f64 / shape.len() as f64))
}
