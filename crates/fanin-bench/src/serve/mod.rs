//! `fanin-bench serve`: an embedding service under open-loop traffic.

mod engine;
mod hand_tuned;
mod on_fanin;
mod traffic;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fanin::async_trait;
use fanin_pipeline::hub;

use self::engine::Engine;
use self::hand_tuned::{HandTuned, Tuning};
use self::traffic::{Texts, Traffic};
use crate::measure::{Bench, Sampler};
use crate::model::milliseconds_since;
use crate::process;
use crate::report::median;

const MEMORY: &str = "memory-tenfold";
const SPAN: Duration = Duration::from_secs(2);
/// A deadline for requests that must be answered.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// The ONNX file, in place of the download.
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Its tokenizer.json, in place of the download.
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    tuning: Tuning,
}

#[async_trait]
trait Service: Send + Sync {
    /// `None` if the request was refused or has expired.
    async fn embed(&self, text: Arc<str>, deadline: Instant) -> anyhow::Result<Option<Vec<f32>>>;

    /// Waits for work that goes on after its caller has left.
    async fn drain(&self);
}

type Contenders = [(&'static str, Arc<dyn Service>); 3];

pub fn run(bench: &mut Bench, args: Args) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let find = |given: Option<PathBuf>, file| {
        given.map_or_else(|| runtime.block_on(hub::fetch("Xenova/all-MiniLM-L6-v2", file)), Ok)
    };
    let model = find(args.model, "onnx/model.onnx")?;
    let tokenizer = find(args.tokenizer, "tokenizer.json")?;
    let engine = Arc::new(Engine::load(&model, &tokenizer, bench.threads)?);
    let ours = runtime.block_on(on_fanin::OnFanin::load(&model, &tokenizer, bench.threads))?;
    let contenders: Contenders = [
        ("fanin", Arc::new(ours)),
        ("hand-tuned", Arc::new(HandTuned::start(&engine, args.tuning, bench.threads))),
        ("spawn-blocking", Arc::new(engine::SpawnBlocking::new(&engine))),
    ];
    let texts = Texts::new(&engine)?;
    for (name, service) in &contenders {
        let agrees = runtime.block_on(agrees(&**service, &engine, &texts))?;
        ensure!(agrees, "{name} and the engine disagree");
    }

    if bench.wants_case("latency-light") {
        latency(bench, &contenders[0].1, &engine, &texts)?;
    }
    // Measured anew for each case, since a shared machine's speed drifts by a third within minutes.
    let traffic = |bench: &mut Bench, case: &str, load: f64| {
        let capacity = texts.capacity(&engine, bench.threads)?;
        bench.record(&format!("capacity-{case}"), "requests/s", &[("rten", capacity)])?;
        anyhow::Ok(Traffic { texts: &texts, rate: load * capacity, span: SPAN })
    };
    // First, while no other contender has grown the process.
    if bench.wants_case(MEMORY) {
        let traffic = traffic(bench, MEMORY, 10.0)?;
        memory(bench, &contenders[0].1, traffic)?;
    }
    for (case, load) in [("light", 0.5), ("full", 1.0), ("overload", 2.0), ("tenfold", 10.0)] {
        let cases = [case, &format!("short-{case}"), &format!("long-{case}")];
        if cases.iter().any(|case| bench.wants_case(case)) {
            let traffic = traffic(bench, case, load)?;
            on_time(bench, cases, &contenders, traffic)?;
        }
    }
    Ok(())
}

/// Whether requests that arrive together each get what the engine gives for them alone.
async fn agrees(service: &dyn Service, engine: &Engine, texts: &Texts) -> anyhow::Result<bool> {
    let (texts, deadline) = (&texts.mix()[..22], Instant::now() + PATIENCE);
    let answers = texts.iter().map(|text| service.embed(text.clone(), deadline));
    for (answer, text) in futures::future::try_join_all(answers).await?.iter().zip(texts) {
        let expected = engine.embed(text)?;
        let cosine: f32 = answer.iter().flatten().zip(expected).map(|(a, b)| a * b).sum();
        // Every queue has room for the first few.
        if (cosine - 1.0).abs() > 1e-4 && (answer.is_some() || Arc::ptr_eq(text, &texts[0])) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn on_time(
    bench: &mut Bench,
    cases: [&str; 3],
    contenders: &Contenders,
    traffic: Traffic<'_>,
) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let sampler = |service| -> Sampler<'_, [f64; 3]> {
        let (mut seeds, runtime) = (0.., &runtime);
        Box::new(move || {
            let [short, long] =
                traffic.offer(service, runtime, seeds.next().unwrap_or_default())?;
            Ok([short + long, short, long].map(f64::from))
        })
    };
    // A round takes seconds, and is itself hundreds of requests.
    bench.usual_rounds = 11;
    let samplers = contenders.iter().map(|(name, service)| (*name, sampler(service)));
    bench.compare_figures(cases, "on time", samplers.collect())
}

/// Resident memory after one span of `traffic`, and after ten more.
fn memory(bench: &mut Bench, ours: &Arc<dyn Service>, traffic: Traffic<'_>) -> anyhow::Result<()> {
    let resident_after = |span| {
        Traffic { span, ..traffic }.offer(ours, &bench.runtime, 0)?;
        anyhow::Ok(process::status("VmRSS:")? / 1024.0)
    };
    let figures = [("fanin", resident_after(SPAN)?), ("fanin-later", resident_after(10 * SPAN)?)];
    bench.record(MEMORY, "MiB", &figures)
}

/// One request after another, from a task or from a thread. A sample is the median of eleven.
fn latency(
    bench: &mut Bench,
    ours: &Arc<dyn Service>,
    engine: &Engine,
    texts: &Texts,
) -> anyhow::Result<()> {
    let (runtime, texts) = (bench.runtime.clone(), &texts.mix()[..11]);
    let through_fanin = || {
        let (ours, texts, mut times) = (ours.clone(), texts.to_vec(), Vec::new());
        runtime.block_on(runtime.spawn(async move {
            for text in texts {
                let start = Instant::now();
                ensure!(ours.embed(text, start + PATIENCE).await?.is_some(), "no answer");
                times.push(milliseconds_since(start));
            }
            Ok(median(times))
        }))?
    };
    let direct = || {
        let time = |text: &Arc<str>| {
            let start = Instant::now();
            engine.embed(text).map(|_| milliseconds_since(start))
        };
        texts.iter().map(time).collect::<anyhow::Result<Vec<_>>>().map(median)
    };
    bench.usual_rounds = 201;
    let contenders: Vec<(&str, Sampler<'_>)> =
        vec![("fanin", Box::new(through_fanin)), ("rten", Box::new(direct))];
    bench.compare("latency-light", "ms", contenders)
}
