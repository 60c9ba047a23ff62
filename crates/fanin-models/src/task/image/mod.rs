//! Labels for each image.

mod decode;
mod prepare;

use std::sync::Arc;
use std::thread::available_parallelism;

use fanin::{Batching, Graph, GraphBuilder, Spec, Tensor};
use fanin_onnx::Model;

pub(super) use self::prepare::Preparation;
use super::ANSWER;
use super::call::CallOptions;
use super::classify::Classes;

/// The most images in one call of the model.
const BATCH: usize = 8;

pub(super) struct ImageModel {
    pub(super) model: Model,
    pub(super) takes_one_row: bool,
    pub(super) preparation: Preparation,
    pub(super) max_pixels: u64,
    pub(super) classes: Classes,
    pub(super) defaults: CallOptions,
}

impl ImageModel {
    pub(super) fn add_to(
        self: &Arc<Self>,
        graph: &mut GraphBuilder,
        devices: &[String],
    ) -> fanin::Result<()> {
        let (mut body, this) = (Graph::builder("encode"), self.clone());
        let file = body.input("image", Spec::bytes().dim(1));
        let max_pixels = self.max_pixels;
        let bytes = body.blocking("measure", file, move |file: Tensor, _| {
            decode::measure(&file.as_slice::<Vec<u8>>()?[0], max_pixels)
        });
        // Large images wait for each other's memory, in a task so that they keep no thread waiting.
        let memory = body
            .task("reserve", bytes, async |bytes, call| Ok(call.memory().reserve(bytes).await?));
        let pixels = body.blocking(
            "prepare",
            (file, memory.shared()),
            move |(file, _memory): (Tensor, _), _| {
                this.preparation.apply(&decode::decode(&file.as_slice::<Vec<u8>>()?[0])?)
            },
        );
        let node = body.node("model", self.model.program()).on_any(devices.to_vec()).input(pixels);
        let logits =
            if self.takes_one_row { node } else { node.batch(Batching::new(BATCH)) }.output();
        body.output("logits", logits);

        let files = graph.input("image", Spec::bytes().dim("batch"));
        let concurrency = BATCH.max(devices.len() * available_parallelism().map_or(1, usize::from));
        let logits = graph
            .map("encode", &body.build()?)
            .each_row(file, files)
            .concurrency(concurrency)
            .stack(logits);
        let this = self.clone();
        let answer = graph.blocking(ANSWER, logits, move |logits: Tensor, call| {
            let (rows, options) = (
                logits.as_slice()?.chunks(this.classes.names.len()),
                this.defaults.overridden_by(call),
            );
            Ok(rows.map(|logits| this.classes.best(logits, &options)).collect())
        });
        self.classes.add_outputs(graph, answer, &self.defaults);
        Ok(())
    }
}
