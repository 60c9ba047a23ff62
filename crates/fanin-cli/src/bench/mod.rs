//! `fanin bench`.

mod load;
mod report;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use fanin::trace::{Level, Trace};
use fanin_pipeline::Draft;

use self::load::{Extent, Pace};
use self::report::Report;
use crate::inputs::{self, Inputs};
use crate::memory::Memory;
use crate::terms::{self, Terms};
use crate::{output, target};

#[derive(clap::Args)]
pub struct Args {
    /// Keep this many runs in flight.
    #[arg(long, short, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    concurrency: u32,

    /// Start this many runs a second, whatever becomes of earlier ones.
    #[arg(long, value_name = "N", conflicts_with = "concurrency", value_parser = rate)]
    rate: Option<f64>,

    /// For how long to start runs.
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = terms::duration)]
    duration: Duration,

    /// Make exactly this many runs.
    #[arg(long, short = 'n', value_name = "N", conflicts_with = "duration", value_parser = clap::value_parser!(u64).range(1..))]
    runs: Option<u64>,

    /// The extent of a named dimension in made-up inputs [default: 1 on the first axis, and else 32].
    #[arg(long = "dim", value_name = "NAME=N", value_parser = extent)]
    extents: Vec<(String, usize)>,

    /// Print the figures as JSON.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    terms: Terms,

    #[command(flatten)]
    memory: Memory,

    #[command(flatten)]
    inputs: Inputs,

    #[command(flatten)]
    target: target::Args,
}

fn rate(text: &str) -> anyhow::Result<f64> {
    Some(text.parse()?)
        .filter(|rate| (1e-3..=1e7).contains(rate))
        .context("expected 0.001 to 10000000")
}

fn extent(text: &str) -> anyhow::Result<(String, usize)> {
    let (name, extent) = text.rsplit_once('=').context("expected NAME=N")?;
    Ok((name.into(), extent.parse()?))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let target = args.memory.overrule(args.target.read().await?);
    output::check_writable(
        &args.terms.trace,
        args.inputs.files().chain([&args.target.target]),
        &target,
    )?;
    let inputs = inputs::complete(target.graph(), target.inputs(&args.inputs)?, &args.extents)?;
    let (executor, plan) = target.load(args.memory.executor().measure(true)).await?;
    plan.run(inputs::request(&inputs)).await.context("the first run, which warms up, failed")?;
    let metrics =
        || executor.metrics().plans.into_iter().find(|it| it.name == target.graph().name());
    let before = metrics().context("the plan has no metrics")?;

    let (trace, timeout) = (Trace::new(Level::Kernels), args.terms.timeout);
    let _period = args.terms.trace.as_ref().map(|_| executor.trace(&trace));
    let requests = Arc::new(move || terms::limited(inputs::request(&inputs), timeout));
    let pace = args.rate.map_or(Pace::Callers(args.concurrency as usize), Pace::Rate);
    let extent = args.runs.map_or(Extent::Time(args.duration), Extent::Runs);
    let tally = load::offer(plan.clone(), requests, pace, extent).await?;

    let report = Report::new(
        target.graph(),
        &tally,
        &before,
        &metrics().context("the plan has no metrics")?,
    );
    if args.json {
        output::print([serde_json::to_string(&report)?])
    } else {
        output::print(report.lines())
    }?;
    args.terms.trace.iter().try_for_each(|path| terms::save(&trace, Draft::create(path)?))?;
    tally.failures.values().for_each(|(count, first)| {
        output::warning(format_args!("{count} runs failed like this: {first:#}"))
    });
    ensure!(!tally.latencies.is_empty(), "no run succeeded");
    Ok(())
}
