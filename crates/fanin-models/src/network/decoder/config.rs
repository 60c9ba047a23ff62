//! What `config.json` says about a decoder that fanin can build.

use anyhow::{Context, bail, ensure};
use fanin_onnx::decoder::AttentionShape;
use serde_json::Value;

use super::rotary::Rotary;
use crate::network::config::count;
use crate::network::linear::Activation;

/// Llama, Qwen2 and Qwen3 differ only in their biases, and in whether they normalise queries and keys.
pub(crate) struct DecoderConfig {
    pub(crate) layers: usize,
    pub(crate) attention: AttentionShape,
    /// How many tokens a sequence may have.
    pub(crate) positions: usize,
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    pub(super) inner_width: usize,
    pub(super) activation: Activation,
    pub(super) epsilon: f32,
    pub(super) rotary: Rotary,
    pub(super) has_projection_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) has_feed_forward_bias: bool,
    pub(super) normalizes_heads: bool,
    pub(super) ties_embeddings: bool,
}

impl DecoderConfig {
    /// The error says why this is not a decoder that fanin can build.
    pub(crate) fn new(config: &Value) -> anyhow::Result<Self> {
        let kind = config["model_type"].as_str().context("config.json has no `model_type`")?;
        if !["llama", "qwen2", "qwen3"].contains(&kind) {
            bail!("fanin does not build the architecture {kind:?}");
        }
        ensure!(config["auto_map"].is_null(), "this {kind:?} model is defined by code of its own");
        let mut layer_types = config["layer_types"].as_array().into_iter().flatten();
        for (key, is_set) in [
            ("quantization_config", !config["quantization_config"].is_null()),
            ("rope_interleaved", config["rope_interleaved"] == true),
            ("use_sliding_window", config["use_sliding_window"] == true),
            ("layer_types", layer_types.any(|it| it != "full_attention")),
        ] {
            ensure!(!is_set, "fanin does not implement this model's `{key}`");
        }

        let count_or =
            |key, default| if config[key].is_null() { Ok(default) } else { count(config, key) };
        let (width, heads) = (count(config, "hidden_size")?, count(config, "num_attention_heads")?);
        let attention @ AttentionShape { key_heads, head_width, .. } = AttentionShape {
            heads,
            key_heads: count_or("num_key_value_heads", heads)?,
            head_width: count_or("head_dim", if kind == "qwen3" { 128 } else { width / heads })?,
        };
        ensure!(heads % key_heads == 0, "{heads} heads cannot share {key_heads} heads of keys");
        let inner_width = count(config, "intermediate_size")?;
        for (key, size) in
            [("hidden_size", width), ("intermediate_size", inner_width), ("head_dim", head_width)]
        {
            ensure!(size > 0 && size % 2 == 0, "fanin does not implement a `{key}` of {size}");
        }
        let positions = count(config, "max_position_embeddings")?;
        let rotary = Rotary::new(config, head_width, positions)?;
        let has_attention_bias = kind != "qwen2" && config["attention_bias"] == true;
        Ok(Self {
            layers: count(config, "num_hidden_layers")?,
            attention,
            positions: rotary.positions,
            vocabulary: count(config, "vocab_size")?,
            width,
            inner_width,
            activation: Activation::named(config["hidden_act"].as_str().unwrap_or("silu"))?,
            epsilon: config["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32,
            rotary,
            has_projection_bias: kind == "qwen2" || has_attention_bias,
            has_output_bias: has_attention_bias,
            has_feed_forward_bias: kind == "llama" && config["mlp_bias"] == true,
            normalizes_heads: kind == "qwen3",
            ties_embeddings: config["tie_word_embeddings"] == true,
        })
    }
}
