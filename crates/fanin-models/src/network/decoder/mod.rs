//! The ONNX model of a decoder, written from `config.json` and safetensors.
//!
//! It takes the new tokens of several sequences as one flat list, and keeps their keys and values in pages: see
//! [`fanin_onnx::decoder`]. It computes logits only for the rows that are asked for.

mod config;
mod rotary;

use std::path::Path;

use fanin::{DType, Spec};
use fanin_onnx::Model;
use fanin_onnx::build::Setting::{Int, Ints};
use fanin_onnx::build::{Builder, Edge};

pub(crate) use self::config::DecoderConfig;
use super::{Precision, Weights};

/// Each token, its position in its sequence, and the places in those lists whose logits are wanted.
pub(crate) const INPUTS: [&str; 3] = ["input_ids", "position_ids", "rows"];
pub(crate) const LOGITS: &str = "logits";

pub(crate) fn build(
    path: &Path,
    config: &DecoderConfig,
    weights: Weights,
    precision: Precision,
) -> anyhow::Result<Model> {
    let (model, weights) = (Builder::new(path), weights.without_prefix("model"));
    let is_quantized = precision == Precision::Int8;
    let writer = Writer { model: &model, weights: &weights, config, is_quantized };
    let [ids, positions] = [0, 1].map(|at| model.input(INPUTS[at], Spec::i64().dim("tokens")));
    let rows = model.input(INPUTS[2], Spec::i64().dim("rows"));

    let table = |name| weights.get(name, &[config.vocabulary, config.width])?.stored(&model);
    let (embeddings, rotations) = (table("embed_tokens.weight")?, writer.rotations(positions));
    let mut x = model.lookup(ids, embeddings, is_quantized);
    for layer in 0..config.layers {
        let mut attended = writer.attend(layer, x, rotations)?;
        // Later tokens need nothing more of the other rows.
        if layer + 1 == config.layers {
            [x, attended] = [x, attended].map(|all| model.op("Gather", [all, rows]));
        }
        x = writer.finish_layer(layer, x, attended)?;
    }
    let head = if config.ties_embeddings { embeddings } else { table("lm_head.weight")? };
    let logits = model.linear(writer.normalize("norm", x)?, &[head], is_quantized);
    model.finish(LOGITS, Spec::f32().dim("rows").dim(config.vocabulary), logits, None)
}

struct Writer<'a> {
    model: &'a Builder,
    weights: &'a Weights,
    config: &'a DecoderConfig,
    is_quantized: bool,
}

impl Writer<'_> {
    fn rotations(&self, positions: Edge) -> Edge {
        let (model, rotary) = (self.model, &self.config.rotary);
        let column =
            model.op("Unsqueeze", [model.cast(positions, DType::F32), model.constant([1_i64])]);
        let angles = model.op("Mul", [column, model.constant(rotary.frequencies.clone())]);
        let both = self.join(["Cos", "Sin"].map(|kind| model.op(kind, [angles])), 1);
        model.op("Mul", [both, model.scalar(rotary.amplitude)])
    }

    fn attend(&self, layer: usize, x: Edge, rotations: Edge) -> anyhow::Result<Edge> {
        let (config, shape) = (self.config, self.config.attention);
        let name = |part| format!("layers.{layer}.self_attn.{part}");
        let parts =
            [("q_proj", shape.heads), ("k_proj", shape.key_heads), ("v_proj", shape.key_heads)]
                .map(|(part, heads)| (name(part), heads * shape.head_width));
        let x = self.normalize(&format!("layers.{layer}.input_layernorm"), x)?;
        let projections = self.dense(x, config.width, &parts, config.has_projection_bias)?;
        let norm = |part| self.vector(&name(part), shape.head_width);
        let norms = match config.normalizes_heads {
            true => Some((
                self.join([norm("q_norm.weight")?, norm("k_norm.weight")?], 0),
                config.epsilon,
            )),
            false => None,
        };
        Ok(self.model.paged_attention([projections, rotations], norms, layer, shape))
    }

    /// What follows the attention.
    fn finish_layer(&self, layer: usize, x: Edge, attended: Edge) -> anyhow::Result<Edge> {
        let (model, config) = (self.model, self.config);
        let &DecoderConfig { width, inner_width, attention, .. } = config;
        let name = |part| format!("layers.{layer}.{part}");
        let (heads_width, output) =
            (attention.heads * attention.head_width, [(name("self_attn.o_proj"), width)]);
        let x = model
            .op("Add", [self.dense(attended, heads_width, &output, config.has_output_bias)?, x]);

        let normal = self.normalize(&name("post_attention_layernorm"), x)?;
        let layers = ["mlp.gate_proj", "mlp.up_proj"].map(|part| (name(part), inner_width));
        let both = self.dense(normal, width, &layers, config.has_feed_forward_bias)?;
        let [gate, up] = [0, inner_width as i64].map(|start| {
            let [start, end, axis] =
                [start, start + inner_width as i64, 1].map(|it| model.constant([it]));
            model.op("Slice", [both, start, end, axis])
        });
        let inner = model.op("Mul", [config.activation.apply(model, gate), up]);
        let down = [(name("mlp.down_proj"), width)];
        Ok(model
            .op("Add", [self.dense(inner, inner_width, &down, config.has_feed_forward_bias)?, x]))
    }

    /// The outputs of several layers side by side. Each has its name and its number of outputs.
    fn dense(
        &self,
        x: Edge,
        inputs: usize,
        layers: &[(String, usize)],
        has_bias: bool,
    ) -> anyhow::Result<Edge> {
        let matrix = |(name, outputs): &(_, _)| {
            self.weights.get(&format!("{name}.weight"), &[*outputs, inputs])?.stored(self.model)
        };
        let matrices = layers.iter().map(matrix).collect::<anyhow::Result<Vec<_>>>()?;
        let product = self.model.linear(x, &matrices, self.is_quantized);
        if !has_bias {
            return Ok(product);
        }
        let biases = layers.iter().map(|(name, len)| self.vector(&format!("{name}.bias"), *len));
        let bias = self.join(biases.collect::<anyhow::Result<Vec<_>>>()?, 0);
        Ok(self.model.op("Add", [product, bias]))
    }

    /// An RMS normalisation, in the operators that engines know how to fuse.
    fn normalize(&self, name: &str, x: Edge) -> anyhow::Result<Edge> {
        let (model, config) = (self.model, self.config);
        let squares = model.op("Pow", [x, model.scalar(2.0_f32)]);
        let mean = model.op_with("ReduceMean", [squares], &[("axes", Ints(&[-1]))]);
        let root = model.op("Sqrt", [model.op("Add", [mean, model.scalar(config.epsilon)])]);
        let scale = self.vector(&format!("{name}.weight"), config.width)?;
        Ok(model.op("Mul", [model.op("Div", [x, root]), scale]))
    }

    fn vector(&self, name: &str, len: usize) -> anyhow::Result<Edge> {
        self.weights.get(name, &[len])?.add_to(self.model)
    }

    fn join(&self, parts: impl IntoIterator<Item = Edge>, axis: i64) -> Edge {
        self.model.op_with("Concat", parts, &[("axis", Int(axis))])
    }
}
