//! MiniLM on the GPU: beside calling tract directly, and with batching beside without.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::ensure;
use fanin::{Batching, Executor, Graph, Plan, Spec};
use fanin_onnx::Tract;
use futures::{StreamExt, TryStreamExt};
use tract::prelude::*;

use crate::measure::{Bench, Sampler};
use crate::model::{INPUTS, OUTPUT, Timed, Tokens, milliseconds_since};

const SHAPES: [[usize; 2]; 4] = [[1, 16], [1, 128], [8, 128], [32, 16]];
const BATCHED: &str = "minilm-batched";

pub(super) fn run(bench: &mut Bench, given: Option<&Path>) -> anyhow::Result<()> {
    let cases = SHAPES.map(|[batch, tokens]| format!("minilm-{batch}x{tokens}"));
    if !bench.wants_case(BATCHED) && !cases.iter().any(|case| bench.wants_case(case)) {
        return Ok(());
    }
    let runtime = bench.runtime.clone();
    let download = fanin_pipeline::hub::fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx");
    let path = given.map(PathBuf::from).map_or_else(|| runtime.block_on(download), Ok)?;
    let plan = runtime.block_on(load(&path, None))?;
    let direct =
        tract::runtime_for_name("cuda")?.prepare(tract::onnx()?.load(&path)?.into_model()?)?;

    for (case, shape) in cases.iter().zip(SHAPES) {
        if !bench.wants_case(case) {
            continue;
        }
        let tokens = Tokens::new(shape)?;
        let (ours, theirs) = (|| tokens.through(&plan, &runtime), || call(&direct, &tokens));
        let agrees = ours()?.1.iter().zip(theirs()?.1).all(|(a, b)| (a - b).abs() < 1e-3);
        ensure!(agrees, "fanin and tract disagree");
        let contenders: Vec<(&str, Sampler<'_>)> =
            vec![("fanin", Box::new(|| Ok(ours()?.0))), ("tract", Box::new(|| Ok(theirs()?.0)))];
        bench.compare(case, "ms", contenders)?;
    }
    if !bench.wants_case(BATCHED) {
        return Ok(());
    }

    let (batched, tokens) = (runtime.block_on(load(&path, Some(32)))?, Tokens::new([1, 16])?);
    let rate = |plan: &Plan, in_flight, count| {
        let requests = futures::stream::repeat(tokens.clone()).take(count).map(|it| it.request());
        let (runs, start) = (plan.stream(requests, in_flight).unordered(), Instant::now());
        runtime.block_on(runtime.spawn(runs.try_for_each(async |_| Ok(()))))??;
        Ok(count as f64 / start.elapsed().as_secs_f64())
    };
    let contenders: Vec<(&str, Sampler<'_>)> = vec![
        ("fanin", Box::new(|| rate(&batched, 64, 1024))),
        ("one-at-a-time", Box::new(|| rate(&plan, 1, 64))),
    ];
    bench.compare(BATCHED, "requests/s", contenders)
}

async fn load(path: &Path, batch: Option<usize>) -> anyhow::Result<Plan> {
    let mut graph = Graph::builder("minilm");
    let inputs = INPUTS.map(|name| graph.input(name, Spec::i64()));
    let node = graph.node("encode", fanin_onnx::file(path)).on("gpu").inputs(inputs);
    let [hidden] = batch
        .into_iter()
        .fold(node, |node, rows| node.batch(Batching::new(rows)))
        .outputs([OUTPUT]);
    graph.output(OUTPUT, hidden);
    Ok(Executor::builder().device("gpu", Tract::cuda()).build()?.load(&graph.build()?).await?)
}

fn call(model: &Runnable, Tokens(inputs): &Tokens) -> anyhow::Result<Timed> {
    let start = Instant::now();
    let copy = |input: &fanin::Tensor| Tensor::from_slice(input.shape(), input.as_slice::<i64>()?);
    let outputs = model.run(inputs.iter().map(copy).collect::<anyhow::Result<Vec<_>>>()?)?;
    let output = outputs[0].as_slice::<f32>()?;
    Ok((milliseconds_since(start), output.to_vec()))
}
