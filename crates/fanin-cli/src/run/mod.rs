//! `fanin run`.

mod answers;
mod json;
mod lines;
mod pieces;
mod summary;

use std::io::Write;
use std::path::PathBuf;

use fanin::Outputs;
use fanin::trace::{Level, Trace};
use fanin_models::TaskKind;
use fanin_pipeline::{Draft, npy};

use crate::inputs::{self, Inputs};
use crate::memory::Memory;
use crate::output;
use crate::target::{self, Target};
use crate::terms::{self, Terms};

#[derive(clap::Args)]
pub struct Args {
    /// Run once for each line of a UTF-8 file, or of standard input for -, and write JSON Lines.
    #[arg(long, value_name = "NAME=FILE", value_parser = inputs::named_file)]
    lines: Option<(String, PathBuf)>,

    /// Print the outputs whole, as JSON.
    #[arg(long)]
    json: bool,

    /// Save the outputs: as a .npz archive, as JSON if the name ends in .json, or the results of --lines.
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    terms: Terms,

    #[command(flatten)]
    memory: Memory,

    #[command(flatten)]
    inputs: Inputs,

    #[command(flatten)]
    target: target::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match (extension(&args).as_deref(), &args.lines) {
        _ if args.output.as_ref().is_some_and(|path| path.as_os_str() == "-") => {
            crate::usage("leave --output out to write to standard output")
        }
        (Some("npy" | "npz"), Some(_)) => crate::usage("--lines writes JSON Lines, not arrays"),
        (Some("npz" | "json") | None, None) | (_, Some(_)) => {}
        (Some(_), None) => crate::usage("--output saves a .npz archive or a .json file"),
    }
    // The inputs are read before the slow part, so that a mistake in them shows at once.
    let target = args.memory.overrule(args.target.read().await?);
    let read =
        args.inputs.files().chain([&args.target.target]).chain(args.lines.iter().map(|it| &it.1));
    output::check_writable(args.output.iter().chain(&args.terms.trace), read, &target)?;
    let (graph, inputs) = (target.graph(), target.inputs(&args.inputs)?);
    let text = args
        .lines
        .as_ref()
        .map(|(name, path)| lines::Text::open(graph, name, path, &inputs))
        .transpose()?;
    let (executor, plan) = target.load(args.memory.executor()).await?;
    let trace = Trace::new(Level::Kernels);
    let _period = args.terms.trace.as_ref().map(|_| executor.trace(&trace));

    let result = match text {
        Some(text) => {
            text.run(
                &plan,
                &inputs,
                args.terms.timeout,
                args.output.as_ref().map(Draft::create).transpose()?,
            )
            .await
        }
        None => {
            let request = terms::limited(inputs::request(&inputs), args.terms.timeout);
            let outputs = match target.kind() {
                Some(TaskKind::Generate) if !args.json => pieces::print(&plan, request).await,
                _ => plan.run(request).await.map(Some).map_err(Into::into),
            };
            outputs.and_then(|all| all.map_or(Ok(()), |all| deliver(&args, &target, &all)))
        }
    };
    // The trace of a run that failed is the most wanted.
    let saved = args.terms.trace.as_ref().map(|path| {
        _ = write!(std::io::stderr(), "{}", trace.summary());
        terms::save(&trace, Draft::create(path)?)
    });
    result.and(saved.unwrap_or(Ok(())))
}

fn extension(args: &Args) -> Option<String> {
    Some(args.output.as_ref()?.extension()?.to_string_lossy().to_lowercase())
}

fn deliver(args: &Args, target: &Target, outputs: &Outputs) -> anyhow::Result<()> {
    let graph = target.graph();
    let all = || graph.output_names().map(|name| (name, outputs.tensor(name).ok()));
    let present = || all().filter_map(|(name, tensor)| Some((name, tensor?)));
    let json = || serde_json::to_string(&json::Named { graph, outputs });
    let describe = |(name, tensor): (&str, _)| {
        format!(
            "{}: {}",
            name.escape_debug(),
            Option::map_or(tensor, "skipped".into(), summary::summarize)
        )
    };
    // Printed first, so that the result is not lost if it cannot be saved; and the other way round.
    let printed = match target.kind() {
        _ if args.json => output::print([json()?]),
        Some(TaskKind::Generate) => Ok(()),
        Some(kind) if let Some(table) = answers::table(kind, &args.inputs, outputs)? => {
            output::print(table)
        }
        _ => output::print(all().map(describe)),
    };
    for failure in outputs.failures() {
        output::warning(format_args!("the run went on without {failure:#}"));
    }
    for (name, tensor) in present() {
        if let count @ 1.. = summary::nan_count(tensor) {
            let (len, advice) = (tensor.len(), "`fanin check` compares two engines");
            output::warning(format_args!(
                "output {name:?} holds NaN in {count} of {len} elements; {advice}"
            ));
        }
    }
    match &args.output {
        Some(path) if extension(args).map_or(args.json, |it| it == "json") => {
            Draft::create(path)?.finish(|file| Ok(writeln!(file, "{}", json()?)?))?;
        }
        Some(path) => npy::write_archive(path, present())?,
        None => {}
    }
    printed
}
