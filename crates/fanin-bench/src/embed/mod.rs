//! `fanin-bench embed`: MiniLM by its name behind HTTP, beside its engines called directly.

mod direct;
mod server;
mod workload;

use anyhow::ensure;

use self::direct::{Engine, Runtime};
use self::server::{Server, Setup};
use self::workload::Workload;
use crate::measure::{Bench, Sampler};
use crate::report::median;

const MODEL: &str = "hf:sentence-transformers/all-MiniLM-L6-v2";
const CLIENTS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Be the server of this contender.
    #[arg(long, hide = true)]
    be_server: Option<String>,
}

pub fn run(bench: &mut Bench, args: &Args) -> anyhow::Result<()> {
    if let Some(name) = &args.be_server {
        return bench.runtime.block_on(server::be_server(Setup::named(name)?, bench.threads));
    }
    bench.usual_rounds = 11;
    let workload = bench.runtime.block_on(Workload::new())?;
    let mut runtime = Runtime::load(bench)?;
    let expected = runtime.embed_each(&workload.tokens[..20])?;
    let mut servers = Vec::new();
    for setup in Setup::ALL.into_iter().filter(|setup| bench.wants_contender(setup.name)) {
        let server = servers.push_mut(Server::start(setup, bench.threads)?);
        for (text, expected) in workload.texts.iter().zip(&expected) {
            let cosine: f32 = server.embed(text)?.iter().zip(expected).map(|(a, b)| a * b).sum();
            ensure!(
                cosine > setup.least_cosine(),
                "{} is off, with a cosine of {cosine}",
                setup.name
            );
        }
    }

    for (case, unit, figure) in [("ready", "ms", 0), ("memory", "× weights", 1)] {
        let figures: Vec<_> =
            servers.iter().map(|it| (it.setup.name, it.at_start[figure])).collect();
        if bench.wants_case(case) {
            bench.record(case, unit, &figures)?;
        }
    }
    if bench.wants_case("32-clients") {
        many_clients(bench, &workload, &servers, &mut runtime)?;
    }
    if bench.wants_case("1-client") {
        one_client(bench, &workload, &servers, &mut runtime)?;
    }
    Ok(())
}

fn many_clients(
    bench: &mut Bench,
    workload: &Workload,
    servers: &[Server],
    runtime: &mut Runtime,
) -> anyhow::Result<()> {
    let (count, batches) = (workload.texts.len() as f64, workload.sorted_batches());
    let tails: Vec<_> = servers.iter().map(|_| std::cell::RefCell::new(Vec::new())).collect();
    let mut contenders: Vec<(&str, Sampler<'_>)> = Vec::new();
    for (server, tails) in servers.iter().zip(&tails) {
        let sample = move || {
            let (seconds, mut waits) = server.drive(&workload.texts, CLIENTS)?;
            waits.sort_by(f64::total_cmp);
            tails.borrow_mut().push(waits[waits.len() * 99 / 100] / waits[waits.len() / 2]);
            Ok(count / seconds)
        };
        contenders.push((server.setup.name, Box::new(sample)));
    }
    contenders.push(("ort", Box::new(|| Ok(count / runtime.time(&batches)?))));
    bench.compare("32-clients", "texts/s", contenders)?;
    let tails: Vec<_> = servers
        .iter()
        .zip(tails)
        .map(|(it, tails)| (it.setup.name, median(tails.take())))
        .collect();
    bench.record("32-clients-p99", "× median", &tails)
}

/// Samples are short, so that the contenders meet the same noise.
fn one_client(
    bench: &mut Bench,
    workload: &Workload,
    servers: &[Server],
    runtime: &mut Runtime,
) -> anyhow::Result<()> {
    const TEXTS: usize = 20;
    let (texts, engine) = (&workload.texts[..TEXTS], Engine::load(bench)?);
    let alone: Vec<_> = workload.tokens[..TEXTS].chunks(1).map(workload::padded).collect();
    let each = |seconds: f64| seconds * 1e3 / TEXTS as f64;
    let mut contenders: Vec<(&str, Sampler<'_>)> = Vec::new();
    for server in servers {
        contenders.push((server.setup.name, Box::new(move || Ok(each(server.drive(texts, 1)?.0)))));
    }
    contenders.push(("embedded", Box::new(|| engine.time(&alone).map(each))));
    contenders.push(("ort", Box::new(|| runtime.time(&alone).map(each))));
    bench.usual_rounds = 51;
    bench.compare("1-client", "ms", contenders)
}
