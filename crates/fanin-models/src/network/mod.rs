//! The ONNX model of a task on text: written from `config.json` and safetensors, or an export with a head added.
//!
//! Either way it takes `input_ids`, `attention_mask` and `token_type_ids`, padded on the right, and has one output. A
//! [`decoder`] that generates has another form.

mod config;
pub(crate) mod decoder;
mod encoder;
mod export;
mod head;
mod layout;
mod linear;
mod weights;

use fanin::{Dim, Spec};
use fanin_onnx::Model;

pub(crate) use self::config::EncoderConfig;
pub(crate) use self::encoder::build;
#[cfg(feature = "images")]
pub(crate) use self::export::adapt_for_images;
pub(crate) use self::export::{PAST, adapt, cache_shape};
pub use self::head::Pooling;
pub(crate) use self::head::{Dense, Head};
pub use self::linear::Precision;
pub(crate) use self::weights::Weights;

pub(crate) const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
pub(crate) const OUTPUT: &str = "output";
/// The dimension that is padded.
pub(crate) const TOKENS: &str = "tokens";

pub(crate) struct Network {
    pub(crate) model: Model,
    /// How many numbers it gives for a text or a token.
    pub(crate) width: usize,
    /// Whether the engines on the CPU spend nothing on its padding.
    pub(crate) is_packed: bool,
    /// Whether it takes one text at a time, or gives a text another answer beside others.
    pub(crate) takes_one_row: bool,
    /// Whether it is an export that pools by itself.
    pub(crate) has_own_pooling: bool,
    /// The only length of a row that it takes.
    pub(crate) fixed_length: Option<usize>,
}

fn output_spec(head: &Head, [batch, tokens]: [Dim; 2], width: usize) -> Spec {
    match head {
        Head::Tokens { .. } => Spec::f32().dim(batch).dim(tokens).dim(width),
        Head::Embedding { .. } | Head::Sequence { .. } => Spec::f32().dim(batch).dim(width),
    }
}
