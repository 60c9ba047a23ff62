//! BERT and its relatives, as an ONNX model whose weights point into the safetensors files.

use std::path::Path;

use fanin::Spec;
use fanin_onnx::build::Setting::Float;
use fanin_onnx::build::{Builder, Edge};

use super::config::Family;
use super::head::Layers;
use super::layout::Layout;
use super::linear::{Activation, Linear};
use super::{
    EncoderConfig, Head, INPUTS, Network, OUTPUT, Pooling, Precision, TOKENS, Weights, output_spec,
};

/// `path` is what messages call the model.
pub(crate) fn build(
    path: &Path,
    config: &EncoderConfig,
    weights: Weights,
    head: &Head,
    precision: Precision,
) -> anyhow::Result<Network> {
    let (model, weights) = (Builder::new(path), weights.without_prefix(config.family.prefix()));
    let inputs @ [_, mask, _] =
        INPUTS.map(|name| model.input(name, Spec::i64().shape(["batch", TOKENS])));
    let reader = Reader { model: &model, weights: &weights, config, precision };
    let (encoder, last_layers) = (reader.encoder()?, reader.head(head)?);

    let [padded, packed] =
        [Layout::padded(&model, mask), Layout::packed(&model, mask)].map(|layout| {
            let pool =
                |pooling: Pooling, x| pooling.apply(&model, layout.to_texts(x, config.width), mask);
            match *head {
                Head::Tokens { labels } => {
                    let hidden = encoder.apply(&layout, inputs, |x| x);
                    layout.to_texts(last_layers.apply(&model, hidden), labels)
                }
                Head::Embedding { pooling: Pooling::Mean, .. } => last_layers
                    .apply(&model, pool(Pooling::Mean, encoder.apply(&layout, inputs, |x| x))),
                Head::Embedding { pooling, .. } => {
                    last_layers.apply(&model, encoder.apply(&layout, inputs, |x| pool(pooling, x)))
                }
                Head::Sequence { .. } => last_layers
                    .apply(&model, encoder.apply(&layout, inputs, |x| pool(Pooling::Cls, x))),
            }
        });
    let width = last_layers.width;
    let spec = output_spec(head, ["batch".into(), TOKENS.into()], width);
    let model = model.finish(OUTPUT, spec, padded, Some(packed))?;
    Ok(Network {
        model,
        width,
        is_packed: true,
        takes_one_row: false,
        has_own_pooling: false,
        fixed_length: None,
    })
}

struct Encoder<'a> {
    model: &'a Builder,
    config: &'a EncoderConfig,
    words: Edge,
    positions: Edge,
    /// With how many there are.
    types: Option<(Edge, usize)>,
    norm: [Edge; 2],
    /// MPNet's bias on attention.
    by_distance: Option<Edge>,
    layers: Vec<Layer>,
}

struct Layer {
    /// Queries, keys and values.
    projections: Linear,
    attention_output: Linear,
    attention_norm: [Edge; 2],
    expand: Linear,
    contract: Linear,
    output_norm: [Edge; 2],
}

impl Encoder<'_> {
    /// A vector for each row of `layout`. After its attention, the last layer computes only the rows that `wanted` picks.
    fn apply(&self, layout: &Layout<'_>, inputs: [Edge; 3], wanted: impl Fn(Edge) -> Edge) -> Edge {
        let Self { model, config, .. } = *self;
        let by_distance = self.by_distance.map(|table| (table, config.most_tokens()));
        let attention = layout.attention(config.heads, config.width / config.heads, by_distance);
        let mut x = self.normalize(self.embed(layout, inputs), self.norm);
        for (index, layer) in self.layers.iter().enumerate() {
            let mut attended = attention.apply(model, layer.projections.apply(model, x));
            if index + 1 == self.layers.len() {
                (x, attended) = (wanted(x), wanted(attended));
            }
            let sum = model.op("Add", [layer.attention_output.apply(model, attended), x]);
            x = self.normalize(sum, layer.attention_norm);
            let inner = config.activation.apply(model, layer.expand.apply(model, x));
            x = self.normalize(
                model.op("Add", [layer.contract.apply(model, inner), x]),
                layer.output_norm,
            );
        }
        x
    }

    fn embed(&self, layout: &Layout<'_>, [ids, mask, types]: [Edge; 3]) -> Edge {
        let model = self.model;
        let count = |flags| model.op("CumSum", [flags, model.scalar(1_i64)]);
        let positions = match self.config.pad_position.map(|pad| model.scalar(pad as i64)) {
            None => model.op("Sub", [count(mask), model.scalar(1_i64)]),
            // A pad token that is written in the text has the padding's position too.
            Some(pad) => {
                let counts =
                    model.op("Where", [model.op("Equal", [ids, pad]), model.scalar(0_i64), mask]);
                model.op("Add", [model.op("Mul", [count(counts), counts]), pad])
            }
        };
        let look_up = |table, keys| model.op("Gather", [table, layout.to_rows(keys)]);
        let sum = model.op("Add", [look_up(self.words, ids), look_up(self.positions, positions)]);
        match self.types {
            None => sum,
            // A tokenizer may give a second type to a model that has only one.
            Some((table, 1)) => model.op("Add", [sum, table]),
            Some((table, _)) => model.op("Add", [sum, look_up(table, types)]),
        }
    }

    fn normalize(&self, x: Edge, [scale, shift]: [Edge; 2]) -> Edge {
        let epsilon = [("epsilon", Float(self.config.epsilon))];
        self.model.op_with("LayerNormalization", [x, scale, shift], &epsilon)
    }
}

/// Finds each weight under the name that its family gives it.
struct Reader<'a> {
    model: &'a Builder,
    weights: &'a Weights,
    config: &'a EncoderConfig,
    precision: Precision,
}

impl<'a> Reader<'a> {
    fn encoder(&self) -> anyhow::Result<Encoder<'a>> {
        let Self { model, weights, config, .. } = *self;
        let table = |name: &str, rows: Option<usize>| {
            let name = format!("embeddings.{name}_embeddings.weight");
            let rows = rows.map_or_else(|| weights.rows(&name), Ok)?;
            anyhow::Ok((weights.get(&name, &[rows, config.width])?.add_to(model)?, rows))
        };
        let has_types = matches!(config.family, Family::Bert | Family::Roberta);
        Ok(Encoder {
            model,
            config,
            words: table("word", None)?.0,
            positions: table("position", Some(config.positions))?.0,
            types: has_types.then(|| table("token_type", None)).transpose()?,
            norm: self.norm("embeddings.LayerNorm")?,
            by_distance: (config.family == Family::MpNet)
                .then(|| self.bias_by_distance())
                .transpose()?,
            layers: (0..config.layers)
                .map(|index| self.layer(index))
                .collect::<anyhow::Result<_>>()?,
        })
    }

    fn layer(&self, index: usize) -> anyhow::Result<Layer> {
        let EncoderConfig { family, width, inner_width, .. } = *self.config;
        let (stack, attention) = match family {
            Family::Bert | Family::Roberta => {
                ("encoder", ["self.query", "self.key", "self.value", "output.dense"])
            }
            Family::DistilBert => ("transformer", ["q_lin", "k_lin", "v_lin", "out_lin"]),
            Family::MpNet => ("encoder", ["attn.q", "attn.k", "attn.v", "attn.o"]),
        };
        let others = match family {
            Family::Bert | Family::Roberta => [
                "attention.output.LayerNorm",
                "intermediate.dense",
                "output.dense",
                "output.LayerNorm",
            ],
            Family::DistilBert => ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"],
            Family::MpNet => {
                ["attention.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"]
            }
        };
        let [projections @ .., attention_output] =
            attention.map(|name| format!("{stack}.layer.{index}.attention.{name}"));
        let [attention_norm, expand, contract, output_norm] =
            others.map(|name| format!("{stack}.layer.{index}.{name}"));
        let linear = |names: &[String], shape| {
            Linear::read(self.model, self.weights, names, shape, self.precision)
        };
        Ok(Layer {
            projections: linear(&projections, [width, width])?,
            attention_output: linear(&[attention_output], [width, width])?,
            attention_norm: self.norm(&attention_norm)?,
            expand: linear(&[expand], [inner_width, width])?,
            contract: linear(&[contract], [width, inner_width])?,
            output_norm: self.norm(&output_norm)?,
        })
    }

    fn norm(&self, name: &str) -> anyhow::Result<[Edge; 2]> {
        let [scale, shift] = ["weight", "bias"].map(|part| {
            self.weights.get(&format!("{name}.{part}"), &[self.config.width])?.add_to(self.model)
        });
        Ok([scale?, shift?])
    }

    /// MPNet learns a bias for each of 32 ranges of distance: 16 in each direction, of which 8 are single distances
    /// and the others grow by a factor of √2.
    fn bias_by_distance(&self) -> anyhow::Result<Edge> {
        let (model, reach) = (self.model, self.config.most_tokens() as i64);
        let range = |distance: i64| {
            let size = distance.abs();
            let range =
                if size < 8 { size } else { (8 + i64::from((size * size / 64).ilog2())).min(15) };
            if distance < 0 { range + 16 } else { range }
        };
        let ranges: Vec<_> = (1 - reach..reach).map(range).collect();
        let table =
            self.weights.get("encoder.relative_attention_bias.weight", &[32, self.config.heads])?;
        Ok(model
            .op("Transpose", [model.op("Gather", [table.add_to(model)?, model.constant(ranges)])]))
    }

    fn head(&self, head: &Head) -> anyhow::Result<Layers> {
        let Self { model, weights, config, .. } = *self;
        let none = Layers::new(config.width);
        match *head {
            Head::Embedding { ref dense, .. } => Layers::of_modules(model, config.width, dense),
            Head::Tokens { labels } => {
                none.then(model, weights, "classifier", labels, Activation::Identity)
            }
            Head::Sequence { labels } => {
                let (first, activation, second) = match config.family {
                    Family::Bert => ("pooler.dense", Activation::Tanh, "classifier"),
                    Family::DistilBert => ("pre_classifier", Activation::Relu, "classifier"),
                    Family::Roberta | Family::MpNet => {
                        ("classifier.dense", Activation::Tanh, "classifier.out_proj")
                    }
                };
                let layers = none.then(model, weights, first, config.width, activation)?;
                layers.then(model, weights, second, labels, Activation::Identity)
            }
        }
    }
}
