//! What `config.json` says about an encoder that fanin can build.

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::linear::Activation;

/// Encoders that differ only in their weights' names, their positions and their classifiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Bert,
    /// XLM-R and CamemBERT too.
    Roberta,
    DistilBert,
    MpNet,
}

impl Family {
    /// What the encoder's weights start with in a model that has a head.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Bert => "bert",
            Self::Roberta => "roberta",
            Self::DistilBert => "distilbert",
            Self::MpNet => "mpnet",
        }
    }
}

pub(crate) struct EncoderConfig {
    pub(super) family: Family,
    pub(super) width: usize,
    pub(super) inner_width: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) activation: Activation,
    pub(super) epsilon: f32,
    pub(super) positions: usize,
    /// The pad token's id, in a family that numbers its positions from the next one.
    pub(super) pad_position: Option<usize>,
}

impl EncoderConfig {
    /// The error says why this is not an encoder that fanin can build.
    pub(crate) fn new(config: &Value) -> anyhow::Result<Self> {
        let kind = config["model_type"].as_str().context("config.json has no `model_type`")?;
        let family = match kind {
            "bert" => Family::Bert,
            "roberta" | "xlm-roberta" | "camembert" => Family::Roberta,
            "distilbert" => Family::DistilBert,
            "mpnet" => Family::MpNet,
            _ => bail!("fanin does not build the architecture {kind:?}"),
        };
        ensure!(config["auto_map"].is_null(), "this {kind:?} model is defined by code of its own");
        ensure!(config["is_decoder"] != true, "this {kind:?} model is a decoder");
        if let Some(other) =
            config["position_embedding_type"].as_str().filter(|&it| it != "absolute")
        {
            bail!("this {kind:?} model has positions of the type {other:?}");
        }

        let is_distilled = family == Family::DistilBert;
        let key = |usual, distilled| if is_distilled { distilled } else { usual };
        let count = |key| count(config, key);
        let activation = config[key("hidden_act", "activation")].as_str().unwrap_or("gelu");
        let encoder = Self {
            family,
            width: count(key("hidden_size", "dim"))?,
            inner_width: count(key("intermediate_size", "hidden_dim"))?,
            layers: count(key("num_hidden_layers", "n_layers"))?,
            heads: count(key("num_attention_heads", "n_heads"))?,
            activation: Activation::named(activation)?,
            epsilon: config["layer_norm_eps"].as_f64().filter(|_| !is_distilled).unwrap_or(1e-12)
                as f32,
            positions: count("max_position_embeddings")?,
            pad_position: match family {
                Family::Bert | Family::DistilBert => None,
                Family::Roberta => Some(config["pad_token_id"].as_u64().unwrap_or(1) as usize),
                Family::MpNet => Some(1),
            },
        };
        let Self { width, heads, .. } = encoder;
        ensure!(width.is_multiple_of(heads), "a width of {width} cannot have {heads} heads");
        ensure!(encoder.most_tokens() > 0, "config.json leaves no position for a token");
        Ok(encoder)
    }

    /// How many tokens it has positions for.
    pub(crate) fn most_tokens(&self) -> usize {
        self.positions.saturating_sub(self.pad_position.map_or(0, |pad| pad.saturating_add(1)))
    }
}

pub(super) fn count(config: &Value, key: &str) -> anyhow::Result<usize> {
    let count = config[key].as_u64().filter(|count| (1..1 << 24).contains(count));
    count.map(|it| it as usize).with_context(|| format!("config.json has no usable `{key}`"))
}
