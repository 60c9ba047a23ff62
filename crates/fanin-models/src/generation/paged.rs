//! The decoder that fanin builds. A step is one call, which reads and writes the pages where they lie.

use fanin::{Call, Graph, Plan, Request, Tensor, async_trait};
use fanin_onnx::Model;
use fanin_onnx::decoder::{Batch, Page};
use parking_lot::Mutex;

use super::decoder::{Decoder, Piece};
use crate::network::decoder::{INPUTS, LOGITS};

pub(crate) struct PagedDecoder {
    plan: Plan,
    layers: usize,
    pages: Mutex<Vec<Page>>,
}

impl PagedDecoder {
    pub(crate) fn graph(name: &str, model: &Model, devices: &[String]) -> fanin::Result<Graph> {
        let mut graph = Graph::builder(name);
        let inputs: Vec<_> =
            model.signature().inputs().iter().map(|it| graph.input_for(it)).collect();
        let node = graph.node("model", model.program()).on_any(devices.iter().map(String::as_str));
        let logits = node.inputs(inputs).output();
        graph.output(LOGITS, logits);
        graph.build()
    }

    /// `plan` is of its [graph](Self::graph).
    pub(crate) fn new(plan: Plan, layers: usize) -> Self {
        Self { plan, layers, pages: Mutex::default() }
    }
}

#[async_trait]
impl Decoder for PagedDecoder {
    async fn step(&self, call: &Call, pieces: &[&Piece]) -> fanin::Result<Vec<Tensor>> {
        let (mut batch, mut ids, mut positions, mut rows) =
            (Batch::new(), Vec::new(), Vec::new(), Vec::new());
        for piece in pieces {
            let (cached, tokens) = (piece.cached, &piece.tokens);
            let new = || Page::new(self.layers);
            batch.push(
                cached,
                tokens.len(),
                piece.resolve(&mut self.pages.lock(), new, Page::is_shared),
            );
            ids.extend(tokens.iter().map(|&id| i64::from(id)));
            positions.extend((cached as i64..).take(tokens.len()));
            rows.extend(piece.wants_logits.then_some(ids.len() as i64 - 1));
        }
        let count = rows.len();
        let inputs = INPUTS.into_iter().zip([ids, positions, rows]);
        let request = inputs.fold(Request::new(), |request, (name, it)| request.input(name, it));
        let logits: Tensor = call.run(&self.plan, request.context(batch)).await?.take(LOGITS)?;
        (0..count).map(|row| Ok(logits.rows(row..row + 1)?)).collect()
    }
}
