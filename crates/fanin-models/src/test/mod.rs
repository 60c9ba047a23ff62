//! Writes tiny repositories, so that tests need no downloads.

mod decoder;

use std::path::{Path, PathBuf};

use fanin::{DType, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

pub use self::decoder::TinyDecoder;

const WIDTH: usize = 8;
const INNER_WIDTH: usize = 12;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const POSITIONS: usize = 40;

/// An encoder of two layers, with a width of 8 and 40 positions. Each letter of a text is a token.
///
/// Its weights follow from their names, so its answers mean nothing and are always the same.
///
/// ```
/// let folder = tempfile::tempdir()?;
/// let path = fanin_models::test::TinyModel::new("BertModel").write(folder.path().join("tiny"))?;
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TinyModel {
    class: String,
    labels: Vec<String>,
    dtype: DType,
    shards: usize,
}

impl TinyModel {
    /// `class` is one of transformers, such as `BertModel` or `RobertaForSequenceClassification`, for BERT, RoBERTa,
    /// DistilBERT or MPNet. A classifier has one label unless it is given others, and so reranks.
    pub fn new(class: &str) -> Self {
        Self { class: class.into(), labels: vec!["LABEL_0".into()], dtype: DType::F32, shards: 1 }
    }

    /// Names a classifier's classes.
    pub fn labels<const N: usize>(self, labels: [&str; N]) -> Self {
        Self { labels: labels.map(String::from).into(), ..self }
    }

    /// Stores the weights as `F16` or `BF16`, in this many files.
    pub fn stored_as(self, dtype: DType, shards: usize) -> Self {
        Self { dtype, shards, ..self }
    }

    /// Writes `config.json`, `vocab.txt` and the weights into `folder`, which it makes and returns.
    ///
    /// # Errors
    /// If they cannot be written.
    pub fn write(&self, folder: impl Into<PathBuf>) -> anyhow::Result<PathBuf> {
        let folder = folder.into();
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join("config.json"), self.config().to_string())?;
        std::fs::write(
            folder.join("tokenizer_config.json"),
            r#"{"tokenizer_class": "BertTokenizer"}"#,
        )?;
        std::fs::write(folder.join("vocab.txt"), vocabulary().join("\n"))?;

        let (shapes, mut files) = (self.shapes(), serde_json::Map::new());
        for (index, shard) in shapes.chunks(shapes.len().div_ceil(self.shards)).enumerate() {
            let file = if self.shards == 1 {
                "model.safetensors".into()
            } else {
                format!("part-{index}.safetensors")
            };
            write_weights(&folder.join(&file), shard, self.dtype)?;
            files.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file))));
        }
        if self.shards > 1 {
            std::fs::write(
                folder.join("model.safetensors.index.json"),
                json!({ "weight_map": files }).to_string(),
            )?;
        }
        Ok(folder)
    }

    fn family(&self) -> String {
        self.class.split("For").next().unwrap_or_default().trim_end_matches("Model").to_lowercase()
    }

    fn config(&self) -> Value {
        let labels = self.labels.iter().enumerate().map(|(id, name)| (id.to_string(), json!(name)));
        let mut config = match &*self.family() {
            "distilbert" => {
                json!({ "dim": WIDTH, "hidden_dim": INNER_WIDTH, "n_layers": LAYERS, "n_heads": HEADS })
            }
            _ => json!({
                "hidden_size": WIDTH, "intermediate_size": INNER_WIDTH, "num_hidden_layers": LAYERS,
                "num_attention_heads": HEADS, "layer_norm_eps": 1e-5,
            }),
        };
        (config["model_type"], config["architectures"]) =
            (json!(self.family()), json!([self.class]));
        (config["vocab_size"], config["pad_token_id"]) = (json!(vocabulary().len()), json!(1));
        (config["max_position_embeddings"], config["id2label"]) =
            (json!(POSITIONS), labels.collect());
        config
    }

    /// The name and the shape of each weight.
    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let family = self.family();
        let prefix = if self.class.contains("For") { format!("{family}.") } else { String::new() };
        let mut tables = vec![
            ("embeddings.word_embeddings", [vocabulary().len(), WIDTH]),
            ("embeddings.position_embeddings", [POSITIONS, WIDTH]),
        ];
        let (stack, attention, others) = match &*family {
            "distilbert" => (
                "transformer",
                ["q_lin", "k_lin", "v_lin", "out_lin"],
                ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"],
            ),
            "mpnet" => {
                tables.push(("encoder.relative_attention_bias", [32, HEADS]));
                let others = [
                    "attention.LayerNorm",
                    "intermediate.dense",
                    "output.dense",
                    "output.LayerNorm",
                ];
                ("encoder", ["attn.q", "attn.k", "attn.v", "attn.o"], others)
            }
            _ => {
                tables.push(("embeddings.token_type_embeddings", [2, WIDTH]));
                let others = [
                    "attention.output.LayerNorm",
                    "intermediate.dense",
                    "output.dense",
                    "output.LayerNorm",
                ];
                ("encoder", ["self.query", "self.key", "self.value", "output.dense"], others)
            }
        };

        // Each of these has a bias too.
        let mut layers = vec![(format!("{prefix}embeddings.LayerNorm"), vec![WIDTH])];
        for layer in (0..LAYERS).map(|index| format!("{prefix}{stack}.layer.{index}")) {
            layers.extend(
                attention.map(|name| (format!("{layer}.attention.{name}"), vec![WIDTH; 2])),
            );
            let shapes =
                [vec![WIDTH], vec![INNER_WIDTH, WIDTH], vec![WIDTH, INNER_WIDTH], vec![WIDTH]];
            layers.extend(others.map(|name| format!("{layer}.{name}")).into_iter().zip(shapes));
        }
        let head: &[_] = match &*family {
            _ if self.class.ends_with("TokenClassification") => &["classifier"],
            _ if !self.class.ends_with("SequenceClassification") => &[],
            "bert" => &["bert.pooler.dense", "classifier"],
            "distilbert" => &["pre_classifier", "classifier"],
            _ => &["classifier.dense", "classifier.out_proj"],
        };
        let outputs = [self.labels.len(), WIDTH];
        layers.extend(
            head.iter()
                .rev()
                .zip(outputs)
                .map(|(&name, outputs)| (name.into(), vec![outputs, WIDTH])),
        );

        let tables = tables
            .into_iter()
            .map(|(name, shape)| (format!("{prefix}{name}.weight"), shape.into()));
        let with_bias = |(name, shape): (String, Vec<usize>)| {
            [(format!("{name}.bias"), vec![shape[0]]), (format!("{name}.weight"), shape)]
        };
        tables.chain(layers.into_iter().flat_map(with_bias)).collect()
    }
}

fn vocabulary() -> Vec<String> {
    let letters = ('a'..='z').flat_map(|letter| [letter.to_string(), format!("##{letter}")]);
    ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", ".", ":"]
        .map(String::from)
        .into_iter()
        .chain(letters)
        .collect()
}

/// Writes a safetensors file with weights of these names and shapes, as a [`TinyModel`] has them.
///
/// # Errors
/// If it cannot be written.
pub fn write_weights(
    path: &Path,
    shapes: &[(String, Vec<usize>)],
    dtype: DType,
) -> anyhow::Result<()> {
    let (stored, encode): (_, fn(f32) -> Vec<u8>) = match dtype {
        DType::F16 => (Dtype::F16, |x| f16::from_f32(x).to_le_bytes().into()),
        DType::BF16 => (Dtype::BF16, |x| bf16::from_f32(x).to_le_bytes().into()),
        _ => (Dtype::F32, |x| x.to_le_bytes().into()),
    };
    let bytes = |(name, shape): &(String, Vec<usize>)| -> Vec<u8> {
        let seed = name.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % 1009);
        let centre = if name.to_lowercase().ends_with("norm.weight") { 1.0 } else { 0.0 };
        let value = |index: usize| {
            centre + ((seed + 37 * index + 11 * index * index) % 101) as f32 / 100.0 - 0.5
        };
        (0..shape.iter().product()).map(value).flat_map(encode).collect()
    };
    let contents: Vec<_> = shapes.iter().map(bytes).collect();
    let views = shapes
        .iter()
        .zip(&contents)
        .map(|((name, shape), bytes)| Ok((name, TensorView::new(stored, shape.clone(), bytes)?)));
    Ok(std::fs::write(
        path,
        safetensors::serialize(views.collect::<anyhow::Result<Vec<_>>>()?, None)?,
    )?)
}
