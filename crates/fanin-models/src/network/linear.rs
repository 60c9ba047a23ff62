//! Dense layers, in `f32` or in 8 bits, and their activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::fmt;
use std::str::FromStr;

use anyhow::bail;
use fanin::{DType, Tensor};
use fanin_onnx::build::Setting::{Int, Ints};
use fanin_onnx::build::{Builder, Edge};

use super::Weights;

/// The arithmetic of a model's dense layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `f32`, whatever type the weights have in their files.
    #[default]
    F32,
    /// `int8`: weights are quantised at load, with a scale for each output. Each token gets a scale of its own, so a
    /// text's answer does not depend on its batch. A generator quantises only its weights.
    ///
    /// For MiniLM, the tests require a cosine similarity of at least 0.995 between a sentence's
    /// vector and the exact one. An empty or one-letter text can fall to 0.99, and other models can
    /// lose more.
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

pub(super) struct Linear {
    /// `f32[outputs, inputs]`, or `i8[inputs, outputs]` if it is quantised.
    weight: Edge,
    quantization: Option<Quantization>,
    bias: Edge,
}

struct Quantization {
    /// For each output, the size of a step of its weights.
    scales: Edge,
    /// For each output, the sum of its weights.
    sums: Edge,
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
        let (weight, quantization) = match precision {
            Precision::F32 => {
                let parts = matrices.iter().map(|matrix| matrix.add_to(model));
                (join(parts.collect::<anyhow::Result<_>>()?), None)
            }
            Precision::Int8 => {
                let parts = matrices.iter().map(|matrix| matrix.read());
                let Quantized { steps, scales, sums } =
                    Quantized::new(&parts.collect::<anyhow::Result<Vec<_>>>()?.concat(), inputs);
                let sums = model.constant(Tensor::new([1, sums.len()], sums)?);
                let steps = model.constant(Tensor::new([inputs, scales.len()], steps)?);
                (steps, Some(Quantization { scales: model.constant(scales), sums }))
            }
        };
        Ok(Self { weight, quantization, bias: join(biases) })
    }

    /// `x` is a matrix.
    pub(super) fn apply(&self, model: &Builder, x: Edge) -> Edge {
        let Some(Quantization { scales, sums }) = self.quantization else {
            // ONNX Runtime would spread a bias inside `Gemm` on one thread, while the others wait.
            let product = model.op_with("Gemm", [x, self.weight], &[("transB", Int(1))]);
            return model.op("Add", [product, self.bias]);
        };
        // Each row is its least element plus whole steps, of which it spans 255.
        let [least, most] = ["ReduceMin", "ReduceMax"]
            .map(|kind| model.op_with(kind, [x], &[("axes", Ints(&[1]))]));
        let span = model.op("Max", [model.op("Sub", [most, least]), model.scalar(1e-20_f32)]);
        let step = model.op("Div", [span, model.scalar(255.0_f32)]);
        let steps = model.op("Div", [model.op("Sub", [x, least]), step]);
        let steps = model.op("QuantizeLinear", [steps, model.scalar(1.0_f32), model.scalar(0_u8)]);
        let products = model.cast(model.op("MatMulInteger", [steps, self.weight]), DType::F32);
        let of_steps = model.op("Mul", [model.op("Mul", [products, scales]), step]);
        model.op("Add", [of_steps, model.op("Gemm", [least, sums, self.bias])])
    }
}

/// A matrix in whole steps, whose size each row chooses.
struct Quantized {
    /// Transposed.
    steps: Vec<i8>,
    scales: Vec<f32>,
    sums: Vec<f32>,
}

impl Quantized {
    /// Two neighbouring weights come to at most 128 steps together. Their products with bytes then fit 16 bits, so a
    /// processor without VNNI can use its fastest instruction too, at the cost of a fraction of a bit.
    fn new(matrix: &[f32], columns: usize) -> Self {
        let rows = matrix.len() / columns;
        let (mut steps, mut scales, mut sums) = (vec![0; matrix.len()], Vec::new(), Vec::new());
        for (index, row) in matrix.chunks(columns).enumerate() {
            let pairs = row.chunks(2).map(|pair| pair.iter().sum());
            let largest = pairs
                .chain(row.iter().copied())
                .fold(1e-20, |largest, x: f32| x.abs().max(largest));
            let (scale, mut sum) = (*scales.push_mut(largest / 127.0), 0);
            for (step, x) in steps[index..].iter_mut().step_by(rows).zip(row) {
                *step = (x / scale + 0.5_f32.copysign(*x)) as i8;
                sum += i32::from(*step);
            }
            sums.push(sum as f32 * scale);
        }
        Self { steps, scales, sums }
    }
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
