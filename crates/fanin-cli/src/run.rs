//! `fanin run`.

use std::path::PathBuf;

use anyhow::ensure;
use clap::builder::{PathBufValueParser, TypedValueParser};
use fanin::{Plan, Tensor};
use fanin_onnx::Model;
use fanin_pipeline::{Pipeline, npy};

use crate::arrays::{self, Arrays};
use crate::placing::{self, Placing};
use crate::summary::{self, summarize};

#[derive(clap::Args)]
pub struct Args {
    /// An ONNX model, or a pipeline file, whose name ends in .toml.
    target: PathBuf,

    #[command(flatten)]
    arrays: Arrays,

    /// Save each output in this archive, under its own name.
    #[arg(long, value_name = "FILE.npz", value_parser = PathBufValueParser::new().try_map(archive))]
    output: Option<PathBuf>,

    #[command(flatten)]
    placing: Placing,
}

fn archive(path: PathBuf) -> Result<PathBuf, &'static str> {
    match path.extension() {
        Some(extension) if extension == "npy" => Err("the outputs are saved as a .npz archive"),
        Some(extension)
            if ["onnx", "data", "onnx_data", "toml"].iter().any(|it| extension == *it) =>
        {
            Err("that names a model's file, and the outputs are saved as a .npz archive")
        }
        _ => Ok(path),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(output) = args.output.as_ref().and_then(|path| path.canonicalize().ok()) {
        let mut read = args.arrays.files().chain([&args.target]);
        let is_read = read.any(|path| path.canonicalize().is_ok_and(|path| path == output));
        ensure!(!is_read, "--output would replace {}, which is read", output.display());
    }
    let (plan, inputs) = load(&args).await?;
    let outputs = plan.run(arrays::request(&inputs)).await?;
    let graph = plan.graph();
    let outputs: Vec<(&str, &Tensor)> = (graph.outputs())
        .map(|name| Ok((name, outputs.tensor(name)?)))
        .collect::<fanin::Result<_>>()?;

    // Escaped, because names come from the model's file and may hold terminal controls.
    let lines = outputs
        .iter()
        .map(|(name, tensor)| format!("{}: {}", name.escape_debug(), summarize(tensor)));
    // Printed first, so that the result is not lost if it cannot be saved; and the other way round.
    let printed = crate::print(lines);
    for (name, tensor) in &outputs {
        if let count @ 1.. = summary::nan_count(tensor) {
            let advice = "`fanin check` compares two engines";
            eprintln!(
                "warning: output {name:?} holds NaN in {count} of {} elements; {advice}",
                tensor.len()
            );
        }
    }
    if let Some(path) = &args.output {
        npy::write_archive(path, outputs)?;
    }
    printed
}

/// The inputs are read before the slow part, so that a mistake in them shows at once.
async fn load(args: &Args) -> anyhow::Result<(Plan, Vec<(String, Tensor)>)> {
    let Args { target, arrays, placing, .. } = args;
    if target.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
        ensure!(
            !placing.cuts(),
            "a pipeline file has its own parts: give it one --device at most, and no cuts"
        );
        let engines = placing.devices.iter().copied();
        let pipeline = engines.fold(Pipeline::read(target)?, Pipeline::with_engine);
        let inputs = arrays.read(pipeline.graph())?;
        return Ok((pipeline.load().await?.1, inputs));
    }
    let (graph, kinds) = placing.graph(&Model::read(target)?)?;
    let inputs = arrays.read(&graph)?;
    Ok((placing::load(&graph, &kinds).await?, inputs))
}
