//! The time of a model in parts: on one device, and streamed over two.

use std::path::Path;
use std::time::Instant;

use fanin::{Executor, Graph, Plan};
use fanin_onnx::{Model, Strategy};
use futures::{TryStreamExt, future, stream};

use super::{Engine, Tokens, milliseconds_since};
use crate::measure::{Bench, Sampler};

pub(super) const SHAPE: [usize; 2] = [1, 128];
/// Each contender, and its number of parts.
pub(super) const CUTS: [(&str, usize); 4] =
    [("fanin", 4), ("whole", 1), ("2-parts", 2), ("8-parts", 8)];

pub(super) fn time(
    bench: &mut Bench,
    engine: &Engine,
    precision: &str,
    path: &Path,
) -> anyhow::Result<()> {
    let case = format!("parts-{}-{precision}", engine.name());
    if !bench.wants_case(&case) {
        return Ok(());
    }
    let (runtime, tokens) = (&bench.runtime.clone(), &Tokens::new(SHAPE)?);
    let mut contenders: Vec<(_, Sampler<'_>)> = Vec::new();
    for (name, parts) in CUTS {
        let plan = engine.load(bench, path, parts)?;
        tokens.through(&plan, runtime)?;
        contenders.push((name, Box::new(move || Ok(tokens.through(&plan, runtime)?.0))));
    }
    bench.compare(&case, "ms", contenders)
}

/// Two parts on a one-thread device each, beside the whole model on one such device and on both.
pub(super) fn stream(bench: &mut Bench, engine: &Engine, path: &Path) -> anyhow::Result<()> {
    let case = format!("stream-{}", engine.name());
    if !bench.wants_case(&case) {
        return Ok(());
    }
    let (runtime, tokens) = (&bench.runtime.clone(), &Tokens::new(SHAPE)?);
    let (model, devices) = (Model::read(path)?, ["first", "second"]);
    let add = |builder, name| engine.add_to(builder, name, 1);
    let executor = devices.into_iter().fold(Executor::builder(), add).build()?;
    let sampler = |graph: Graph| -> anyhow::Result<Sampler<'_>> {
        let plan = runtime.block_on(executor.load(&graph))?;
        Ok(Box::new(move || runtime.block_on(per_item(&plan, tokens))))
    };
    let parts = |count| model.partition(&Strategy::parts(count));
    let contenders = vec![
        ("fanin", sampler(parts(2)?.on(devices).graph()?)?),
        ("one-device", sampler(model.graph(devices[0])?)?),
        ("two-replicas", sampler(parts(1)?.saturate(devices).graph()?)?),
    ];
    bench.compare(&case, "ms", contenders)
}

async fn per_item(plan: &Plan, tokens: &Tokens) -> anyhow::Result<f64> {
    const ITEMS: usize = 32;
    const IN_FLIGHT: usize = 4;
    let start = Instant::now();
    let requests = stream::iter((0..ITEMS).map(|_| tokens.request()));
    plan.stream(requests, IN_FLIGHT).try_for_each(|_| future::ok(())).await?;
    Ok(milliseconds_since(start) / ITEMS as f64)
}
