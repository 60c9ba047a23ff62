//! ONNX files as programs and as graphs.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use fanin::{Graph, Port, Program, Signature};

use crate::{proto, signature};

/// The payload of [`file`].
pub(crate) struct ModelFile(pub(crate) PathBuf);

/// The model at `path`, as a program for an ONNX device. The file is read when the graph is loaded.
///
/// The node takes and returns what the model declares. If an export declares wrong shapes, as some
/// do, give the right ones with [`Program::with_signature`].
pub fn file(path: impl Into<PathBuf>) -> Program {
    let path = path.into();
    Program::new(path.display().to_string(), ModelFile(path))
}

/// Reads the inputs and outputs that the model at `path` declares. This blocks.
///
/// # Errors
/// If the file cannot be read, is not an ONNX model, or has an input or output that is not a tensor
/// of a type that fanin has. The error names the file.
pub fn read_signature(path: impl AsRef<Path>) -> anyhow::Result<Signature> {
    let path = path.as_ref();
    let read = || signature::declared(&proto::read_graph(std::fs::read(path)?.into())?);
    read().map_err(|cause| in_file(path, &cause))
}

/// A graph of one node, on `device`, with the inputs and outputs of the model at `path`. This
/// blocks, to read them.
///
/// # Errors
/// As [`read_signature`].
pub fn graph(path: impl AsRef<Path>, device: &str) -> anyhow::Result<Graph> {
    let path = path.as_ref();
    let signature = read_signature(path)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut graph = Graph::builder(&*name);

    let declare =
        |port: &Port| graph.input(port.name(), port.ty().spec().cloned().unwrap_or_default());
    let inputs: Vec<_> = signature.inputs().iter().map(declare).collect();
    let names = || signature.outputs().iter().map(Port::name);
    let outputs =
        graph.node(&*name, file(path)).on(device).inputs(inputs.clone()).output_list(names());
    for (name, output) in names().zip(outputs) {
        // In ONNX one name is one value, so an output named like an input is that input.
        let input = signature.inputs().iter().position(|input| input.name() == name);
        graph.output(name, input.map_or(output, |input| inputs[input]));
    }
    graph.build().map_err(|cause| in_file(path, &cause.into()))
}

/// One message with the file and the cause, so that both show wherever only one would.
pub(crate) fn in_file(path: &Path, cause: &anyhow::Error) -> anyhow::Error {
    anyhow!("{}: {cause}", path.display())
}
