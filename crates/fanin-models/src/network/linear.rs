//! Dense layers, in `f32` or in 8 bits, and their activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::fmt;
use std::str::FromStr;

use anyhow::bail;
use fanin::{DType, Tensor};
use fanin_onnx::build::Setting::{Int, Ints};
use fanin_onnx::build::{Builder, Edge};

use super::Weights;

/// The arithmetic of an encoder's dense layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `f32`, whatever type the weights have in their files.
    #[default]
    F32,
    /// `int8`: weights are quantised at load, with a scale for each output. Each token gets a scale of its own, so a
    /// text's answer does not depend on its batch.
    Int8,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Int8 => "int8",
        })
    }
}

impl FromStr for Precision {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        crate::choice::parse("precision", &[Self::F32, Self::Int8], text)
    }
}

/// The largest quantised weight. With one bit less than a byte has, no sum of two products leaves 16 bits, so
/// processors without VNNI can use their fastest instruction too.
const LARGEST_WEIGHT: f32 = 64.0;

pub(super) struct Linear {
    /// `f32[outputs, inputs]`, or `i8[inputs, outputs]` if there are scales.
    weight: Edge,
    scales: Option<Edge>,
    bias: Edge,
}

impl Linear {
    /// One layer whose outputs are those of all `layers`, side by side. Each of them has `[outputs, inputs]` weights.
    pub(super) fn read(
        model: &Builder,
        weights: &Weights,
        layers: &[impl AsRef<str>],
        [outputs, inputs]: [usize; 2],
        precision: Precision,
    ) -> anyhow::Result<Self> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for layer in layers.iter().map(AsRef::as_ref) {
            matrices.push(weights.get(&format!("{layer}.weight"), &[outputs, inputs])?);
            biases.push(match format!("{layer}.bias") {
                name if weights.has(&name) => weights.get(&name, &[outputs])?.add_to(model)?,
                _ => model.constant(vec![0.0_f32; outputs]),
            });
        }
        let join = |parts: Vec<Edge>| match parts[..] {
            [only] => only,
            _ => model.op_with("Concat", parts, &[("axis", Int(0))]),
        };
        let (weight, scales) = match precision {
            Precision::F32 => {
                let parts = matrices.iter().map(|matrix| matrix.add_to(model));
                (join(parts.collect::<anyhow::Result<_>>()?), None)
            }
            Precision::Int8 => {
                let parts = matrices.iter().map(|matrix| matrix.read());
                let (steps, scales) =
                    quantize(&parts.collect::<anyhow::Result<Vec<_>>>()?.concat(), inputs);
                let steps = Tensor::new([inputs, scales.len()], steps)?;
                (model.constant(steps), Some(model.constant(scales)))
            }
        };
        Ok(Self { weight, scales, bias: join(biases) })
    }

    /// `x` is a matrix.
    pub(super) fn apply(&self, model: &Builder, x: Edge) -> Edge {
        let Some(scales) = self.scales else {
            return model.op_with("Gemm", [x, self.weight, self.bias], &[("transB", Int(1))]);
        };
        let largest = model.op_with("ReduceMax", [model.op("Abs", [x])], &[("axes", Ints(&[1]))]);
        let largest = model.op("Max", [largest, model.scalar(1e-20_f32)]);
        let step = model.op("Div", [largest, model.scalar(127.0_f32)]);
        let zero = model.scalar(128_u8);
        let steps =
            model.op("QuantizeLinear", [model.op("Div", [x, step]), model.scalar(1.0_f32), zero]);
        let sums = model.cast(model.op("MatMulInteger", [steps, self.weight, zero]), DType::F32);
        model.op("Add", [model.op("Mul", [model.op("Mul", [sums, scales]), step]), self.bias])
    }
}

/// The transpose of a matrix in whole steps, and the size of a step in each of its rows.
fn quantize(matrix: &[f32], columns: usize) -> (Vec<i8>, Vec<f32>) {
    let rows = matrix.len() / columns;
    let (mut steps, mut scales) = (vec![0; matrix.len()], Vec::with_capacity(rows));
    for (index, row) in matrix.chunks(columns).enumerate() {
        let largest = row.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
        let scale = *scales.push_mut(largest / LARGEST_WEIGHT);
        for (step, x) in steps[index..].iter_mut().step_by(rows).zip(row) {
            *step = (x / scale + 0.5_f32.copysign(*x)) as i8;
        }
    }
    (steps, scales)
}

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Identity,
    Gelu,
    ApproximateGelu,
    Relu,
    Silu,
    Tanh,
}

impl Activation {
    /// By its name in transformers, or that of its class in PyTorch.
    pub(super) fn named(name: &str) -> anyhow::Result<Self> {
        Ok(match name.rsplit('.').next().unwrap_or(name).to_lowercase().as_str() {
            "identity" | "linear" => Self::Identity,
            "gelu" => Self::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Self::ApproximateGelu,
            "relu" => Self::Relu,
            "silu" | "swish" => Self::Silu,
            "tanh" => Self::Tanh,
            _ => bail!("fanin does not build the activation {name:?}"),
        })
    }

    /// In the operators that exporters write, which engines know how to fuse.
    pub(super) fn apply(self, model: &Builder, x: Edge) -> Edge {
        let with = |kind, x, number: f32| model.op(kind, [x, model.scalar(number)]);
        let gated_by = |curve| with("Mul", model.op("Mul", [x, with("Add", curve, 1.0)]), 0.5);
        match self {
            Self::Identity => x,
            Self::Gelu => gated_by(model.op("Erf", [with("Div", x, SQRT_2)])),
            Self::ApproximateGelu => {
                let sum = model.op("Add", [x, with("Mul", with("Pow", x, 3.0), 0.044715)]);
                gated_by(model.op("Tanh", [with("Mul", sum, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)]))
            }
            Self::Relu => model.op("Relu", [x]),
            Self::Silu => model.op("Mul", [x, model.op("Sigmoid", [x])]),
            Self::Tanh => model.op("Tanh", [x]),
        }
    }
}
