//! `fanin graph`.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use fanin::outline::Outline;
use fanin_pipeline::Draft;
use serde::Deserialize;

use crate::{output, target};

#[derive(clap::Args)]
pub struct Args {
    /// The kind of picture [default: what the name of --output says, or else dot].
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// Show each node's mean time in a trace that `fanin run` or `fanin bench` saved.
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,

    /// Save the picture in place of printing it.
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    target: target::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Dot,
    Mermaid,
    Svg,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let format =
        match (args.format, args.output.as_ref().and_then(|path| path.extension()?.to_str())) {
            (Some(format), _) => format,
            (None, None | Some("dot" | "gv")) => Format::Dot,
            (None, Some("mmd" | "mermaid")) => Format::Mermaid,
            (None, Some("svg")) => Format::Svg,
            (None, Some(_)) => {
                crate::usage("the name of --output says no kind of picture; give --format")
            }
        };
    let target = args.target.read().await?;
    let mut outline = target.graph().outline();
    if let Some(path) = &args.trace {
        add_times(&mut outline, path)
            .with_context(|| format!("cannot use the trace {}", path.display()))?;
    }
    let picture = match format {
        Format::Dot => outline.dot(),
        Format::Mermaid => outline.mermaid(),
        Format::Svg => outline.svg(),
    };
    let Some(path) = &args.output else { return output::print([picture.trim_end()]) };
    output::check_writable([path], args.trace.iter().chain([&args.target.target]), &target)?;
    Draft::create(path)?.finish(|file| Ok(file.write_all(picture.as_bytes())?)).map(drop)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TraceFile {
    trace_events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: String,
    cat: String,
    dur: f64,
    args: Place,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Place {
    graph: String,
    node: String,
}

/// Each node's time in calls and downloads, for each run. A device's own copies are inside its calls.
fn add_times(outline: &mut Outline, path: &Path) -> anyhow::Result<()> {
    let file: TraceFile = serde_json::from_slice(&std::fs::read(path)?)?;
    let mut totals = HashMap::<_, (f64, u32)>::new();
    for Event { name, cat, dur, args } in
        file.trace_events.into_iter().filter(|it| it.args.graph == outline.name)
    {
        let (micros, runs) = totals.entry(args.node).or_default();
        *micros += if cat == "compute" || cat == "copy" && name == "download" { dur } else { 0.0 };
        *runs += u32::from(cat == "node");
    }
    for node in &mut outline.nodes {
        let mean =
            totals.get(&node.name).map(|&(micros, runs)| micros / 1e6 / f64::from(runs.max(1)));
        node.time =
            mean.map(|seconds| Duration::try_from_secs_f64(seconds.min(1e9))).transpose()?;
    }
    ensure!(
        outline.nodes.iter().any(|node| node.time.is_some()),
        "it has no node of the graph {:?}",
        outline.name
    );
    Ok(())
}
