//! One model, loaded by rten.

use std::path::Path;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use fanin::{Call, DType, Port, Reply, Signature};
use prost::bytes::Bytes;
use rten::{ModelOptions, NodeId, RunOptions, ThreadPool};

use super::convert;
use crate::{external, proto, signature};

pub(super) struct Session {
    model: rten::Model,
    inputs: Vec<Endpoint>,
    outputs: Vec<Endpoint>,
    threads: Arc<ThreadPool>,
}

/// A model's input or output, as declared and as rten knows it.
struct Endpoint {
    name: String,
    dtype: DType,
    id: NodeId,
}

impl Session {
    pub(super) fn load(
        path: &Path,
        given: Option<Signature>,
        threads: Arc<ThreadPool>,
    ) -> anyhow::Result<(Self, Signature)> {
        let file = Bytes::from(std::fs::read(path)?);
        let graph = proto::read_graph(file.clone())?;
        let declared = signature::declared(&graph)?;

        let mut options = ModelOptions::with_all_ops();
        options.prepack_weights(true);
        let signature = given.unwrap_or_else(|| declared.clone());
        // rten's optimiser believes that the file's shapes are right, and that equal names mean equal
        // extents. Where they may not, it would give wrong answers.
        options
            .enable_optimization(signature == declared && !signature::repeats_placeholders(&graph));
        for location in external::locations(&graph) {
            let weights = external::resolve(path, location)?;
            let extension = location.rsplit_once('.').map_or("", |(_, extension)| extension);
            ensure!(
                !location.contains('/')
                    && ["data", "onnx_data"].iter().any(|start| extension.starts_with(start)),
                "its weights are in {location:?}, but the embedded device needs them beside the model, \
                 in a file whose name ends in .data or .onnx_data"
            );
            options.external_data(location, std::fs::read(weights)?);
        }
        // So that the file's memory moves to rten without a copy.
        drop(graph);
        let model = options.load(file.into())?;

        let inputs = endpoints("input", &model, signature.inputs(), declared.inputs())?;
        let outputs = endpoints("output", &model, signature.outputs(), declared.outputs())?;
        Ok((Self { model, inputs, outputs, threads }, signature))
    }

    pub(super) fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (index, input) in self.inputs.iter().enumerate() {
            inputs.push((input.id, convert::narrow(&input.name, call.input(index)?)?));
        }
        let wanted: Vec<_> = self.outputs.iter().map(|output| output.id).collect();
        let options = RunOptions::default().with_thread_pool(Some(self.threads.clone()));
        let values = self.model.run(inputs, &wanted, Some(options))?;

        let outputs = values.into_iter().zip(&self.outputs).enumerate();
        outputs
            .map(|(index, (value, output))| convert::widen(value, output.dtype, call, index))
            .collect()
    }
}

/// Looks up `ports`, which may be a caller's correction of the `declared` ones.
fn endpoints(
    side: &str,
    model: &rten::Model,
    ports: &[Port],
    declared: &[Port],
) -> anyhow::Result<Vec<Endpoint>> {
    let dtype = |port: &Port| port.ty().spec()?.dtype();
    let endpoint = |port: &Port| {
        let name = port.name();
        let missing = || anyhow!("the model has no {side} {name:?}");
        let own =
            declared.iter().find(|own| own.name() == name).and_then(dtype).ok_or_else(missing)?;
        ensure!(dtype(port) == Some(own), "{side} {name:?} is of type {own}, not {}", port.ty());
        ensure!(
            convert::supports(own),
            "{side} {name:?} is of type {own}, which the embedded device cannot compute"
        );
        Ok(Endpoint {
            name: name.to_owned(),
            dtype: own,
            id: model.find_node(name).ok_or_else(missing)?,
        })
    };
    ports.iter().map(endpoint).collect()
}
