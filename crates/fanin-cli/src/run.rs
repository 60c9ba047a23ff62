//! `fanin run`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use fanin::{Executor, Graph, Request, Tensor};
use fanin_pipeline::npy;

use crate::summary::summarize;

#[derive(clap::Args)]
pub struct Args {
    /// The model to run.
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,

    /// One input, from a .npy file. Repeat it for each input.
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named_file)]
    input: Vec<(String, PathBuf)>,

    /// Inputs from an archive, each under its own name.
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,

    /// Save each output in this archive, under its own name.
    #[arg(long, value_name = "FILE.npz", value_parser = PathBufValueParser::new().try_map(archive))]
    output: Option<PathBuf>,

    /// What runs the model.
    #[arg(long, value_enum, default_value_t = DeviceKind::Embedded)]
    device: DeviceKind,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceKind {
    /// The built-in CPU engine.
    Embedded,
}

fn named_file(argument: &str) -> Result<(String, PathBuf), &'static str> {
    match argument.split_once('=') {
        Some((name, file)) if !name.is_empty() && !file.is_empty() => {
            Ok((name.into(), file.into()))
        }
        _ => Err("expected NAME=FILE.npy"),
    }
}

fn archive(path: PathBuf) -> Result<PathBuf, &'static str> {
    match path.extension() {
        Some(extension) if extension == "npy" => Err("the outputs are saved as a .npz archive"),
        _ => Ok(path),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    const DEVICE: &str = "onnx";
    let graph = fanin_onnx::graph(&args.model, DEVICE)?;
    let request = read_inputs(&args, &graph)?;

    let executor = match args.device {
        DeviceKind::Embedded => Executor::builder().device(DEVICE, fanin_onnx::Embedded::new()),
    };
    let outputs = executor.build()?.load(&graph).await?.run(request).await?;
    let outputs: Vec<(&str, &Tensor)> = graph
        .outputs()
        .map(|name| Ok((name, outputs.tensor(name)?)))
        .collect::<fanin::Result<_>>()?;

    // Printed first, so that the result is not lost if it cannot be saved; and the other way round.
    let printed = print(&outputs);
    if let Some(path) = &args.output {
        npy::write_archive(path, outputs)?;
    }
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot print the summary"),
    }
}

fn read_inputs(args: &Args, graph: &Graph) -> anyhow::Result<Request> {
    let mut arrays: Vec<(String, Tensor, &Path)> = Vec::new();
    if let Some(path) = &args.inputs {
        arrays.extend(
            npy::read_archive(path)?.into_iter().map(|(name, array)| (name, array, &**path)),
        );
    }
    for (name, path) in &args.input {
        arrays.push((
            name.clone(),
            npy::read(path).with_context(|| format!("input {name:?}"))?,
            path,
        ));
    }

    let mut request = Request::new();
    let mut sources = HashMap::new();
    for (name, array, path) in arrays {
        // A request may supply any value, so an array named like an output would stand in for it.
        ensure!(
            graph.inputs().any(|input| input.name() == name),
            "{}: the model has no input {name:?} (inputs: {})",
            path.display(),
            describe_inputs(graph),
        );
        request = request.input(&name, array);
        if let Some(first) = sources.insert(name.clone(), path) {
            bail!("input {name:?} is given by both {} and {}", first.display(), path.display());
        }
    }
    Ok(request)
}

fn describe_inputs(graph: &Graph) -> String {
    let inputs: Vec<_> =
        graph.inputs().map(|input| format!("{:?} {}", input.name(), input.ty())).collect();
    if inputs.is_empty() { "none".to_owned() } else { inputs.join(", ") }
}

fn print(outputs: &[(&str, &Tensor)]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    // Escaped, because names come from the model's file and may hold terminal controls.
    outputs.iter().try_for_each(|(name, tensor)| {
        writeln!(stdout, "{}: {}", name.escape_debug(), summarize(tensor))
    })
}
