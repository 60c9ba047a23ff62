//! `fanin-bench limits`: how soon what is past a limit is refused, and whether ten times the usual size
//! costs ten times as much.

mod tasks;

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use anyhow::ensure;
use axum::Router;
use axum::body::{Body, Bytes};
use fanin::{Executor, Graph, Request, Spec, Tensor};
use fanin_oip::Server;
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Model, Ort, Strategy};
use fanin_pipeline::{Pipeline, npy};
use tokio::runtime::Runtime;
use tower::ServiceExt;

use crate::measure::{Bench, Sampler};

const ECHO: &str = "/v2/models/echo/infer";

type Attempt<'a> = Box<dyn Fn() -> anyhow::Result<()> + 'a>;
type Make = for<'a> fn(&'a Runtime, &Path, usize) -> anyhow::Result<Attempt<'a>>;

pub fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let (runtime, folder) = (&*bench.runtime.clone(), tempfile::tempdir()?);
    bench.usual_rounds = 11;
    if bench.wants_case("refusal") {
        bench.compare("refusal", "ms", refusals(runtime, folder.path())?)?;
    }
    let inputs: [(_, _, Make); _] = [
        ("pipeline-nodes", 100, pipeline),
        ("onnx-operators", 1000, onnx),
        ("npy-elements", 150_000, array),
        ("json-elements", 150_000, json),
        ("map-items", 2000, map),
        ("tenants", 1000, tenants),
        ("embed-texts", 200, tasks::texts),
        ("entity-words", 1000, tasks::entities),
        ("image-pixels", 1_000_000, tasks::image),
    ];
    for (case, usual, make) in inputs {
        if !bench.wants_case(case) {
            continue;
        }
        let sampler = |size: usize| -> anyhow::Result<Sampler<'_>> {
            let attempt = make(runtime, &folder.path().join(size.to_string()), size)?;
            Ok(Box::new(move || {
                let start = Instant::now();
                attempt().map(|()| start.elapsed().as_nanos() as f64 / size as f64)
            }))
        };
        bench.compare(
            case,
            "ns each",
            vec![("usual", sampler(usual)?), ("tenfold", sampler(10 * usual)?)],
        )?;
    }
    Ok(())
}

fn refusals<'a>(
    runtime: &'a Runtime,
    folder: &Path,
) -> anyhow::Result<Vec<(&'static str, Sampler<'a>)>> {
    let [vast, text, missing] = ["vast", "text", "missing"].map(|name| folder.join(name));
    File::create(&vast)?.set_len(8 << 30)?;
    fs::write(&text, "not a library")?;
    let (model, server) = (vast.clone(), echo(runtime)?);
    let request = Bytes::from(vec![0; 1 << 30]);
    let attempts: [(_, _, Attempt<'_>); 5] = [
        (
            "pipeline-file",
            "16777216 bytes",
            Box::new(move || runtime.block_on(Pipeline::read(&vast)).map(drop)),
        ),
        ("onnx-file", "2 GiB", Box::new(move || Model::read(&model).map(drop))),
        (
            "request",
            "413",
            Box::new(move || runtime.block_on(post(server.router(), ECHO, request.clone()))),
        ),
        ("missing-library", "missing", Box::new(move || Ort::new().library(&missing).check())),
        ("wrong-library", "text", Box::new(move || Ort::new().library(&text).check())),
    ];
    let timed =
        |(name, cause, attempt): (&'static str, &'static str, Attempt<'a>)| -> (_, Sampler<'a>) {
            let sample = move || {
                let start = Instant::now();
                let result = attempt().map_err(|error| format!("{error:#}"));
                ensure!(result.as_ref().is_err_and(|it| it.contains(cause)), "{name}: {result:?}");
                Ok(start.elapsed().as_secs_f64() * 1e3)
            };
            (name, Box::new(sample))
        };
    Ok(attempts.map(timed).into())
}

/// Reads and loads a chain of steps.
fn pipeline<'a>(runtime: &'a Runtime, path: &Path, nodes: usize) -> anyhow::Result<Attempt<'a>> {
    let mut text = format!("format = 1\ninputs.n0.type = 'f32'\noutputs.y = 'n{nodes}'\n");
    for node in 1..=nodes {
        writeln!(text, "nodes.n{node} = {{ step = 'softmax', inputs = ['n{}'] }}", node - 1)?;
    }
    fs::write(path, text)?;
    let path = path.to_owned();
    Ok(Box::new(move || runtime.block_on(fanin_pipeline::load(&path)).map(drop)))
}

/// Reads a chain of operators, and cuts it in four.
fn onnx<'a>(_: &'a Runtime, path: &Path, operators: usize) -> anyhow::Result<Attempt<'a>> {
    let (name, spec) = (|index| format!("t{index}"), Spec::f32().dim(64));
    let ends = ModelBuilder::new().input("t0", spec.clone()).output(&name(operators), spec);
    let chain =
        (0..operators).fold(ends, |model, at| model.operator("Tanh", [&name(at)], &name(at + 1)));
    fs::write(path, chain.to_bytes())?;
    let path = path.to_owned();
    Ok(Box::new(move || Model::read(&path)?.partition(&Strategy::parts(4)).map(drop)))
}

fn array<'a>(_: &'a Runtime, path: &Path, elements: usize) -> anyhow::Result<Attempt<'a>> {
    npy::write(path, &Tensor::from(vec![0.5_f32; elements]))?;
    let path = path.to_owned();
    Ok(Box::new(move || npy::read(&path).map(drop)))
}

/// A REST request and its answer.
fn json<'a>(runtime: &'a Runtime, _: &Path, elements: usize) -> anyhow::Result<Attempt<'a>> {
    let input = serde_json::json!({"name": "x", "datatype": "FP32", "shape": [elements], "data": vec![0.5; elements]});
    let body = Bytes::from(serde_json::json!({ "inputs": [input] }).to_string());
    let server = echo(runtime)?;
    Ok(Box::new(move || runtime.block_on(post(server.router(), ECHO, body.clone()))))
}

fn map<'a>(runtime: &'a Runtime, _: &Path, count: usize) -> anyhow::Result<Attempt<'a>> {
    let mut body = Graph::builder("item");
    let item = body.input_value::<usize>("item");
    let same = body.task("same", item, async |item, _| Ok(item));
    body.output("same", same);
    let mut graph = Graph::builder("map");
    let items = graph.input_value::<Vec<usize>>("items");
    let all = graph.map("all", &body.build()?).each(item, items).collect(same);
    graph.output("all", all);
    let plan = runtime.block_on(Executor::builder().build()?.load(&graph.build()?))?;
    let run = async move || plan.run(Request::new().value(items, (0..count).collect())).await;
    Ok(Box::new(move || Ok(runtime.block_on(run()).map(drop)?)))
}

/// One request of each tenant, all at once.
fn tenants<'a>(runtime: &'a Runtime, _: &Path, count: usize) -> anyhow::Result<Attempt<'a>> {
    let mut graph = Graph::builder("tenants");
    let done = graph.task("done", (), async |(), _| Ok(()));
    graph.output("done", done);
    let executor = Executor::builder().limits(fanin::Limits::new().running(8)).build()?;
    let plan = runtime.block_on(executor.load(&graph.build()?))?;
    let run = move |tenant: usize| plan.run(Request::new().tenant(tenant.to_string()));
    let run_all = async move || futures::future::try_join_all((0..count).map(&run)).await;
    Ok(Box::new(move || Ok(runtime.block_on(run_all()).map(drop)?)))
}

fn echo(runtime: &Runtime) -> anyhow::Result<Server> {
    let mut graph = Graph::builder("echo");
    let x = graph.input("x", Spec::f32());
    graph.output("y", x);
    let plan = runtime.block_on(Executor::builder().build()?.load(&graph.build()?))?;
    Server::builder().model("echo", plan).build()
}

async fn post(router: Router, path: &str, body: Bytes) -> anyhow::Result<()> {
    let response = router.oneshot(axum::http::Request::post(path).body(Body::from(body))?).await?;
    ensure!(response.status().is_success(), "the status is {}", response.status());
    Ok(axum::body::to_bytes(response.into_body(), usize::MAX).await.map(drop)?)
}
