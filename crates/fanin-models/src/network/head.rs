//! What follows an encoder: pooling and dense layers, or a classifier.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};
use fanin::DType;
use fanin_onnx::build::Setting::Int;
use fanin_onnx::build::{Builder, Edge};
use serde_json::Value;

use super::layout::reshape;
use super::linear::{Activation, Linear};
use super::{Precision, Weights};

/// How the vectors of a text's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// `mean`: their mean.
    Mean,
    /// `cls`: that of the first token.
    Cls,
    /// `last-token`: that of the last.
    LastToken,
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mean => "mean",
            Self::Cls => "cls",
            Self::LastToken => "last-token",
        })
    }
}

impl FromStr for Pooling {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        crate::choice::parse("pooling", &[Self::Mean, Self::Cls, Self::LastToken], text)
    }
}

impl Pooling {
    /// From `[batch, tokens, width]` to `[batch, width]`, in operators that are the same in every opset from 11 on.
    pub(super) fn apply(self, model: &Builder, hidden: Edge, mask: Edge) -> Edge {
        let shares = match self {
            Self::Cls => {
                return model.op_with("Gather", [hidden, model.scalar(0_i64)], &[("axis", Int(1))]);
            }
            Self::Mean => {
                let mask = model.cast(mask, DType::F32);
                let (row, column) =
                    (reshape(model, mask, &[0, 1, -1]), reshape(model, mask, &[0, -1, 1]));
                model.op("Div", [row, model.op("MatMul", [row, column])])
            }
            Self::LastToken => {
                let to_end =
                    model.op_with("CumSum", [mask, model.scalar(1_i64)], &[("reverse", Int(1))]);
                let is_last = model.op("Equal", [to_end, model.scalar(1_i64)]);
                reshape(model, model.cast(is_last, DType::F32), &[0, 1, -1])
            }
        };
        reshape(model, model.op("MatMul", [shares, hidden]), &[0, -1])
    }
}

pub(crate) enum Head {
    Embedding {
        pooling: Pooling,
        /// Whether nothing has named that pooling, so that an export's own is better.
        is_guessed: bool,
        dense: Vec<Dense>,
    },
    /// Logits for each text.
    Sequence { labels: usize },
    /// Logits for each token.
    Tokens { labels: usize },
}

/// A `Dense` module of sentence-transformers.
pub(crate) struct Dense {
    pub(crate) config: Value,
    pub(crate) weights: Weights,
}

/// Dense layers in a row, and the width of the last.
pub(super) struct Layers {
    all: Vec<(Linear, Activation)>,
    pub(super) width: usize,
}

impl Layers {
    /// None yet, for vectors of this width.
    pub(super) fn new(width: usize) -> Self {
        Self { all: Vec::new(), width }
    }

    pub(super) fn of_modules(
        model: &Builder,
        width: usize,
        modules: &[Dense],
    ) -> anyhow::Result<Self> {
        modules.iter().try_fold(Self::new(width), |layers, Dense { config, weights }| {
            let activation =
                Activation::named(config["activation_function"].as_str().unwrap_or("tanh"))?;
            let outputs = weights.rows("linear.weight")?;
            let layers = layers.then(model, weights, "linear", outputs, activation);
            layers.context("cannot read a Dense module")
        })
    }

    pub(super) fn then(
        mut self,
        model: &Builder,
        weights: &Weights,
        name: &str,
        outputs: usize,
        activation: Activation,
    ) -> anyhow::Result<Self> {
        ensure!(outputs > 0, "layer {name:?} has no outputs");
        let linear = Linear::read(model, weights, &[name], [outputs, self.width], Precision::F32)?;
        self.all.push((linear, activation));
        Ok(Self { width: outputs, ..self })
    }

    pub(super) fn apply(&self, model: &Builder, x: Edge) -> Edge {
        self.all
            .iter()
            .fold(x, |x, (linear, activation)| activation.apply(model, linear.apply(model, x)))
    }
}
