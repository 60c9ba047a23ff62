//! The inputs that a command is given.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fanin::{Graph, Request, Tensor};
use fanin_pipeline::npy;

#[derive(clap::Args)]
pub struct Arrays {
    /// One input, from a .npy file. Repeat it for each input.
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named_file)]
    input: Vec<(String, PathBuf)>,

    /// Inputs from an archive, each under its own name.
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,
}

fn named_file(argument: &str) -> Result<(String, PathBuf), &'static str> {
    match argument.split_once('=') {
        Some((name, file)) if !name.is_empty() && !file.is_empty() => {
            Ok((name.into(), file.into()))
        }
        _ => Err("expected NAME=FILE.npy"),
    }
}

impl Arrays {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.input.iter().map(|(_, path)| path).chain(&self.inputs)
    }

    pub fn read(&self, graph: &Graph) -> anyhow::Result<Vec<(String, Tensor)>> {
        let mut arrays: Vec<(String, Tensor, &Path)> = Vec::new();
        if let Some(path) = &self.inputs {
            arrays.extend(
                npy::read_archive(path)?.into_iter().map(|(name, array)| (name, array, &**path)),
            );
        }
        for (name, path) in &self.input {
            let array = npy::read(path).with_context(|| format!("input {name:?}"))?;
            arrays.push((name.clone(), array, path));
        }

        let mut sources = HashMap::new();
        for (name, _, path) in &arrays {
            // A request may supply any value, so an array named like an output would stand in for it.
            ensure!(
                graph.inputs().any(|input| input.name() == name),
                "{}: the model has no input {name:?} (inputs: {})",
                path.display(),
                describe_inputs(graph),
            );
            if let Some(first) = sources.insert(name, path) {
                bail!("input {name:?} is given by both {} and {}", first.display(), path.display());
            }
        }
        Ok(arrays.into_iter().map(|(name, array, _)| (name, array)).collect())
    }
}

pub fn request(inputs: &[(String, Tensor)]) -> Request {
    inputs.iter().fold(Request::new(), |request, (name, array)| request.input(name, array.clone()))
}

fn describe_inputs(graph: &Graph) -> String {
    let inputs: Vec<_> =
        graph.inputs().map(|input| format!("{:?} {}", input.name(), input.ty())).collect();
    if inputs.is_empty() { "none".to_owned() } else { inputs.join(", ") }
}
