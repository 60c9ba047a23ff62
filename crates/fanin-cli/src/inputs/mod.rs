//! The inputs that a command is given.

mod generate;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use fanin::{DType, Graph, Port, Request, Spec, Tensor};
use fanin_pipeline::npy;
pub use generate::complete;

pub type Named = Vec<(String, Tensor)>;

#[derive(clap::Args)]
#[command(next_help_heading = "Inputs")]
pub struct Inputs {
    /// One input, from a .npy file. Repeat it for each input.
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named_file)]
    input: Vec<(String, PathBuf)>,

    /// Inputs from an archive, each under its own name.
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,

    /// A text for an input of strings. Repeat it with one name for a batch.
    #[arg(long, value_name = "NAME=STRING", value_parser = named)]
    text: Vec<(String, String)>,

    /// A JPEG or PNG file for an input of images. Repeat it with one name for a batch.
    #[arg(long, value_name = "NAME=FILE", value_parser = named_file)]
    image: Vec<(String, PathBuf)>,
}

pub fn named(argument: &str) -> Result<(String, String), &'static str> {
    let parts = argument.split_once('=').filter(|(name, _)| !name.is_empty());
    parts
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected the input's name and = first")
}

pub fn named_file(argument: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) = named(argument)?;
    if file.is_empty() { Err("expected a file after =") } else { Ok((name, file.into())) }
}

impl Inputs {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.input.iter().chain(&self.image).map(|(_, path)| path).chain(&self.inputs)
    }

    /// What people would call each row of the input `name`: its text, or its file's name.
    pub fn captions(&self, name: &str) -> Vec<String> {
        let images = self.image.iter().map(|(own, path)| (own, path.display().to_string()));
        let all = self.text.iter().map(|(own, text)| (own, text.clone())).chain(images);
        all.filter(|(own, _)| *own == name).map(|(_, caption)| caption).collect()
    }

    pub fn read(&self, graph: &Graph) -> anyhow::Result<Named> {
        let mut given = Vec::new();
        if let Some(path) = &self.inputs {
            let arrays = npy::read_archive(path)?.into_iter();
            given.extend(arrays.map(|(name, array)| (name, array, path.display().to_string())));
        }
        for (name, path) in &self.input {
            let array = npy::read(path).with_context(|| format!("input {name:?}"))?;
            given.push((name.clone(), array, path.display().to_string()));
        }
        for (name, all) in by_name(&self.text) {
            let tensor = texts(find(graph, name).context("--text")?, all.cloned().collect())?;
            given.push((name.into(), tensor, "--text".into()));
        }
        for (name, paths) in by_name(&self.image) {
            let port = find(graph, name).context("--image")?;
            let takes_files =
                port.ty().spec().is_some_and(|spec| spec.overlaps(&Spec::bytes().dim("batch")));
            ensure!(
                takes_files,
                "input {name:?} takes {}, not an image's file; a model by name can decode it",
                port.ty()
            );
            let read = |path: &PathBuf| {
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
            };
            given.push((
                name.into(),
                paths.map(read).collect::<anyhow::Result<Vec<_>>>()?.into(),
                "--image".into(),
            ));
        }

        let (mut sources, mut inputs) = (HashMap::new(), Vec::new());
        for (name, array, source) in given {
            let port = find(graph, &name).context(source.clone())?;
            if let Some(first) = sources.insert(name.clone(), source.clone()) {
                bail!("input {name:?} is given by both {first} and {source}");
            }
            inputs.push((name, to_fit(port, array).context(source)?));
        }
        Ok(inputs)
    }
}

/// Each name once, with all that is given for it.
fn by_name<T>(given: &[(String, T)]) -> impl Iterator<Item = (&str, impl Iterator<Item = &T>)> {
    let is_first =
        |&(index, (name, _)): &(usize, &(String, T))| given[..index].iter().all(|it| it.0 != *name);
    given.iter().enumerate().filter(is_first).map(move |(_, (name, _))| {
        (name.as_str(), given.iter().filter(move |(own, _)| own == name).map(|(_, value)| value))
    })
}

fn to_fit(port: &Port, array: Tensor) -> anyhow::Result<Tensor> {
    let (name, given) = (port.name(), array.dtype());
    let Some(wanted) = port.ty().spec().and_then(Spec::dtype).filter(|&it| it != given) else {
        return Ok(array);
    };
    let converted = array
        .cast(wanted)
        .with_context(|| format!("input {name:?} is {given}, and does not convert"))?;
    crate::output::note(format_args!("input {name:?} is converted from {given} to {wanted}"));
    Ok(converted)
}

/// A request may supply any value, so an array named like an output would stand in for it.
pub fn find<'a>(graph: &'a Graph, name: &str) -> anyhow::Result<&'a Port> {
    graph.inputs().find(|input| input.name() == name).with_context(|| {
        let inputs: Vec<_> =
            graph.inputs().map(|it| format!("{:?} {}", it.name(), it.ty())).collect();
        let inputs = if inputs.is_empty() { "none".into() } else { inputs.join(", ") };
        format!("the model has no input {name:?} (inputs: {inputs})")
    })
}

/// One text in each row of a tensor of the port's rank.
pub fn texts(port: &Port, texts: Vec<String>) -> anyhow::Result<Tensor> {
    let spec = port.ty().spec().filter(|spec| spec.dtype().is_none_or(|it| it == DType::Bytes));
    ensure!(
        spec.is_some(),
        "input {:?} takes {}, not text; a pipeline can tokenize it",
        port.name(),
        port.ty()
    );
    let rank = spec.and_then(Spec::dims).map_or(1, <[_]>::len).max(usize::from(texts.len() > 1));
    let shape: Vec<_> = [texts.len()].into_iter().chain(std::iter::repeat(1)).take(rank).collect();
    Ok(Tensor::from(texts).reshape(shape)?)
}

pub fn request(inputs: &[(String, Tensor)]) -> Request {
    inputs.iter().fold(Request::new(), |request, (name, array)| request.input(name, array.clone()))
}
