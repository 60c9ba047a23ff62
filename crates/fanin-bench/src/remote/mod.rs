//! `fanin-bench remote`: calls over loopback, beside a bare tonic echo and MLServer.

mod echo;
mod servers;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fanin::{Executor, Graph, Plan, Request, Signature, Spec, Tensor};
use fanin_oip::Remote;
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;

use crate::measure::{Bench, Sampler, per_operation};
use crate::model::{INPUTS, OUTPUT, Tokens};
use crate::process::Process;

const SMALL: [f32; 16] = [1.5; 16];
const IN_FLIGHT: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// MiniLM's ONNX file, in place of the download.
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Be the child process that serves.
    #[arg(long, hide = true)]
    be_server: bool,
}

pub fn run(bench: &mut Bench, args: Args) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    if args.be_server {
        return runtime.block_on(servers::be_server(args.model.as_deref(), bench.threads));
    }
    if bench.wants_case("echo") {
        round_trip(bench)?;
    }
    if !bench.wants_case("identity") && !bench.wants_case("minilm") {
        return Ok(());
    }
    let download = fanin_pipeline::hub::fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx");
    let model = args.model.map_or_else(|| runtime.block_on(download), Ok)?;
    let (ours, theirs) =
        (servers::ours(Some(&model), bench.threads)?, servers::mlserver(&model, bench.threads)?);

    let (small, tokens) = (|| Request::new().input("x", SMALL), Tokens::new([1, 16])?);
    let contenders = [("fanin", &ours, "identity"), ("mlserver", &theirs, "identity")];
    throughput(bench, "identity", &contenders, (&["x"], "y"), &small)?;
    let contenders = [
        ("fanin", &ours, "minilm"),
        ("mlserver", &theirs, "minilm"),
        ("mlserver-batched", &theirs, "minilm-batched"),
    ];
    throughput(bench, "minilm", &contenders, (&INPUTS, OUTPUT), &|| tokens.request())
}

/// One call after another, with fanin on both sides or tonic on both.
fn round_trip(bench: &mut Bench) -> anyhow::Result<()> {
    let (runtime, server) = (bench.runtime.clone(), servers::ours(None, bench.threads)?);
    let plan = runtime.block_on(client(&server.words[0], "identity", (&["x"], "y")))?;
    let bare = runtime.block_on(echo::Client::connect(&server.words[1]))?;
    let ours = |repeats| {
        let plan = plan.clone();
        timed(&runtime, async move {
            for _ in 0..repeats {
                let outputs = plan.run(Request::new().input("x", SMALL)).await?;
                ensure!(outputs.tensor("y")?.as_slice::<f32>()? == SMALL, "a wrong echo");
            }
            Ok(())
        })
    };
    let theirs = |repeats| {
        let mut bare = bare.clone();
        timed(&runtime, async move {
            for _ in 0..repeats {
                ensure!(bare.echo(SMALL.into()).await? == SMALL, "a wrong echo");
            }
            Ok(())
        })
    };
    bench.usual_rounds = 101;
    bench.compare(
        "echo",
        "us",
        vec![("fanin", per_operation(1000, ours)?), ("tonic", per_operation(1000, theirs)?)],
    )
}

/// The names of a model's inputs and of its output.
type Ports<'a> = (&'a [&'a str], &'a str);

/// The same client for every server.
fn throughput(
    bench: &mut Bench,
    case: &str,
    servers: &[(&str, &Process, &str)],
    ports: Ports<'_>,
    request: &dyn Fn() -> Request,
) -> anyhow::Result<()> {
    if !bench.wants_case(case) {
        return Ok(());
    }
    let runtime = &*bench.runtime.clone();
    let (mut contenders, mut first) = (Vec::<(_, Sampler<'_>)>::new(), None);
    for &(name, server, model) in servers {
        let plan = runtime.block_on(client(&server.words[0], model, ports))?;
        let answer: Tensor =
            runtime.block_on(async { plan.run(request()).await })?.take(ports.1)?;
        let (answer, expected) =
            (answer.as_slice::<f32>()?, first.get_or_insert(answer.clone()).as_slice::<f32>()?);
        ensure!(answer.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{name} disagrees");
        let rate = move |count: usize| {
            let requests = futures::stream::iter((0..count).map(|_| request()).collect::<Vec<_>>());
            let runs = plan.stream(requests, IN_FLIGHT).unordered().map(|run| Ok(run.map(drop)?));
            anyhow::Ok(count as f64 / timed(runtime, runs.try_collect())?.as_secs_f64())
        };
        // About a second's worth, in whole batches.
        let count = (rate(4 * IN_FLIGHT)? as usize).next_multiple_of(IN_FLIGHT);
        contenders.push((name, Box::new(move || rate(count))));
    }
    bench.usual_rounds = 11;
    bench.compare(case, "requests/s", contenders)
}

/// Waits for the server to come up.
async fn client(address: &str, model: &str, (inputs, output): Ports<'_>) -> anyhow::Result<Plan> {
    let signature = inputs.iter().fold(Signature::new(), |all, &name| all.input(name, Spec::any()));
    let program = fanin_oip::model(model).with_signature(signature.output(output, Spec::f32()));
    let mut graph = Graph::builder("client");
    let inputs: Vec<_> = inputs.iter().map(|&name| graph.input(name, Spec::any())).collect();
    let value = graph.node("there", program).on("server").inputs(inputs).output();
    graph.output(output, value);
    let (graph, start) = (graph.build()?, Instant::now());
    loop {
        let loaded =
            Executor::builder().device("server", Remote::new(address)?).build()?.load(&graph).await;
        match loaded.and_then(|plan| plan.check_ready().map(|()| plan)) {
            Err(_) if start.elapsed() < Duration::from_secs(120) => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            loaded => return Ok(loaded?),
        }
    }
}

/// From a task, as in a service.
fn timed(
    runtime: &Runtime,
    work: impl Future<Output = anyhow::Result<()>> + Send + 'static,
) -> anyhow::Result<Duration> {
    runtime.block_on(runtime.spawn(async move {
        let start = Instant::now();
        work.await.map(|()| start.elapsed())
    }))?
}
