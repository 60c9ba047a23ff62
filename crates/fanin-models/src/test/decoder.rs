//! A tiny language model.

use std::path::PathBuf;

use fanin::DType;
use serde_json::{Map, Value, json};

use super::write_weights;
use crate::tokenizer::byte_alphabet;

const WIDTH: usize = 16;
const INNER_WIDTH: usize = 24;
const HEAD_WIDTH: usize = 8;
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const LAYERS: usize = 2;
/// As in published models, a few of these have no token.
const VOCABULARY: usize = 260;

const TEMPLATE: &str = "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\
                        {% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

/// A decoder of two layers with 256 positions and a chat template. Each byte of a text is the token of that number,
/// `<|start|>` is 256, and `<|end|>`, which ends a text, is 257.
///
/// Its weights follow from their names, so its texts mean nothing and are always the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct TinyDecoder {
    config: Value,
    dtype: DType,
}

impl TinyDecoder {
    /// `family` is `Llama`, `Qwen2` or `Qwen3`.
    pub fn new(family: &str) -> Self {
        let config = json!({
            "model_type": family.to_lowercase(), "architectures": [format!("{family}ForCausalLM")],
            "hidden_size": WIDTH, "intermediate_size": INNER_WIDTH, "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD_WIDTH,
            "vocab_size": VOCABULARY, "max_position_embeddings": 256, "eos_token_id": 257,
        });
        Self { config, dtype: DType::F32 }
    }

    /// Stores the weights as `F16` or `BF16`.
    pub fn stored_as(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Writes its configuration, its tokenizer and its weights into `folder`, which it makes and returns.
    ///
    /// # Errors
    /// If they cannot be written.
    pub fn write(&self, folder: impl Into<PathBuf>) -> anyhow::Result<PathBuf> {
        let folder = folder.into();
        std::fs::create_dir_all(&folder)?;
        let of_tokenizer = json!({ "chat_template": TEMPLATE, "eos_token": "<|end|>" });
        for (name, value) in [
            ("config", &self.config),
            ("tokenizer", &tokenizer()),
            ("tokenizer_config", &of_tokenizer),
        ] {
            std::fs::write(folder.join(format!("{name}.json")), value.to_string())?;
        }
        write_weights(&folder.join("model.safetensors"), &shapes(), self.dtype)?;
        Ok(folder)
    }
}

/// Of every weight that any of the families may have. `config.json` says which of them count.
fn shapes() -> Vec<(String, Vec<usize>)> {
    let mut all = vec![
        ("model.embed_tokens.weight".into(), vec![VOCABULARY, WIDTH]),
        ("model.norm.weight".into(), vec![WIDTH]),
        ("lm_head.weight".into(), vec![VOCABULARY, WIDTH]),
    ];
    for layer in (0..LAYERS).map(|index| format!("model.layers.{index}")) {
        for (name, outputs, inputs) in [
            ("self_attn.q_proj", HEADS * HEAD_WIDTH, WIDTH),
            ("self_attn.k_proj", KEY_HEADS * HEAD_WIDTH, WIDTH),
            ("self_attn.v_proj", KEY_HEADS * HEAD_WIDTH, WIDTH),
            ("self_attn.o_proj", WIDTH, HEADS * HEAD_WIDTH),
            ("mlp.gate_proj", INNER_WIDTH, WIDTH),
            ("mlp.up_proj", INNER_WIDTH, WIDTH),
            ("mlp.down_proj", WIDTH, INNER_WIDTH),
        ] {
            all.push((format!("{layer}.{name}.weight"), vec![outputs, inputs]));
            all.push((format!("{layer}.{name}.bias"), vec![outputs]));
        }
        let norms = [
            ("input_layernorm", WIDTH),
            ("post_attention_layernorm", WIDTH),
            ("self_attn.q_norm", HEAD_WIDTH),
            ("self_attn.k_norm", HEAD_WIDTH),
        ];
        all.extend(norms.map(|(name, len)| (format!("{layer}.{name}.weight"), vec![len])));
    }
    all
}

fn tokenizer() -> Value {
    let vocabulary: Map<_, _> =
        byte_alphabet().into_iter().map(|(it, byte)| (it.into(), byte.into())).collect();
    let special = |(content, id)| {
        json!({
            "id": id, "content": content, "special": true,
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    json!({
        "added_tokens": ([("<|start|>", 256), ("<|end|>", 257)].map(special)),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}
