//! The element types of the standard operators' outputs.

use super::Facts;
use crate::proto::element::{BOOL, F32, I32, I64, STRING, U8};
use crate::proto::{Graph, Operator};

/// Operators whose one output has the type and the shape of their first input.
pub(super) const UNARY: &[&str] = &[
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "BitwiseNot",
    "Ceil",
    "Celu",
    "Clip",
    "Cos",
    "Cosh",
    "CumProd",
    "CumSum",
    "Elu",
    "Erf",
    "Exp",
    "Expm1",
    "Log1p",
    "Floor",
    "Gelu",
    "GroupNormalization",
    "HardSigmoid",
    "HardSwish",
    "Hardmax",
    "Identity",
    "InstanceNormalization",
    "LRN",
    "LeakyRelu",
    "Log",
    "LogSoftmax",
    "LpNormalization",
    "MeanVarianceNormalization",
    "Mish",
    "Neg",
    "Not",
    "PRelu",
    "Reciprocal",
    "Relu",
    "ReverseSequence",
    "RotaryEmbedding",
    "Round",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "Selu",
    "Shrink",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Softmax",
    "Softplus",
    "Softsign",
    "Sqrt",
    "Swish",
    "Tan",
    "Tanh",
    "TensorScatter",
    "ThresholdedRelu",
    "Trilu",
];

/// Operators that broadcast their inputs, and keep the type of the first.
pub(super) const ARITHMETIC: &[&str] = &[
    "Add",
    "And",
    "BitShift",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Div",
    "Max",
    "Mean",
    "Min",
    "Mod",
    "Mul",
    "Or",
    "Pow",
    "Sub",
    "Sum",
    "Xor",
];

pub(super) const COMPARISONS: &[&str] =
    &["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"];

/// Other operators whose outputs all have the type of their first input.
const TYPE_KEEPING: &[&str] = &[
    "AffineGrid",
    "CausalConvWithState",
    "GeGLU",
    "GroupedMatMul",
    "LogCumSumExp",
    "SwiGLU",
    "AveragePool",
    "CenterCropPad",
    "Col2Im",
    "Compress",
    "Concat",
    "Conv",
    "ConvTranspose",
    "DFT",
    "DeformConv",
    "DepthToSpace",
    "Det",
    "Einsum",
    "Expand",
    "Flatten",
    "GRU",
    "Gather",
    "GatherElements",
    "GatherND",
    "Gemm",
    "GlobalAveragePool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GridSample",
    "LSTM",
    "LpPool",
    "MatMul",
    "MaxRoiPool",
    "MaxUnpool",
    "NegativeLogLikelihoodLoss",
    "Pad",
    "RNN",
    "Range",
    "Reshape",
    "Resize",
    "RoiAlign",
    "STFT",
    "Slice",
    "SoftmaxCrossEntropyLoss",
    "SpaceToDepth",
    "Split",
    "Squeeze",
    "StringConcat",
    "StringNormalizer",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "Upsample",
];

/// One for each output. `None` where it is unknown, or not a tensor.
pub(super) fn of_outputs(operator: &Operator, facts: &Facts<'_>) -> Vec<Option<i32>> {
    let returned = |name| {
        let graph: &Graph = operator.attribute(name)?.graph.as_ref()?;
        let inner = facts.through(graph);
        Some(graph.outputs.iter().map(|output| inner.get(&output.name).element).collect::<Vec<_>>())
    };
    let mut elements = match operator.standard() {
        "If" => returned("then_branch"),
        // The body returns its condition first.
        "Loop" => returned("body").map(|all| all.into_iter().skip(1).collect()),
        "Scan" => returned("body"),
        _ => Some(
            (0..operator.outputs.len()).map(|index| of_output(operator, index, facts)).collect(),
        ),
    }
    .unwrap_or_default();
    elements.resize(operator.outputs.len(), None);
    elements
}

fn of_output(operator: &Operator, index: usize, facts: &Facts<'_>) -> Option<i32> {
    let input = |index| facts.input(operator, index).element;
    let named = |attribute| operator.int(attribute).filter(|&own| own != 0).map(|own| own as i32);
    let kind = operator.standard();
    match (kind, index) {
        ("IsInf" | "IsNaN" | "OptionalHasElement" | "RegexFullMatch", _) => Some(BOOL),
        (
            "ArgMax" | "ArgMin" | "NonMaxSuppression" | "NonZero" | "SequenceLength" | "Shape"
            | "Size",
            _,
        )
        | ("MaxPool" | "StringSplit" | "TopK" | "Unique", 1..) => Some(I64),
        ("ConvInteger" | "MatMulInteger", _) => Some(I32),
        ("DynamicQuantizeLinear", 1) | ("TfIdfVectorizer", _) => Some(F32),
        ("DynamicQuantizeLinear" | "ImageDecoder", _) => Some(U8),
        ("StringSplit", 0) => Some(STRING),
        ("BitCast" | "Cast", _) => named("to"),
        ("CastLike" | "RMSNormalization" | "Where", _) => input(1),
        ("OneHot", _) | ("Attention", 2) => input(2),
        ("BatchNormalization", 1..) => input(3),
        ("QLinearConv" | "QLinearMatMul", _) => input(7),
        ("ConstantOfShape", _) => match operator.attribute("value") {
            Some(value) => Some(value.tensor.as_ref()?.element_type),
            None => Some(F32),
        },
        ("QuantizeLinear", _) if operator.input(2).is_empty() => named("output_dtype").or(Some(U8)),
        ("QuantizeLinear", _) => input(2),
        ("DequantizeLinear", _) => named("output_dtype").or(input(1)),
        ("Bernoulli" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _) => {
            named("dtype").or(input(0))
        }
        ("RandomNormal" | "RandomUniform", _) => named("dtype").or(Some(F32)),
        ("Multinomial", _) => named("dtype").or(Some(I32)),
        ("BlackmanWindow" | "HammingWindow" | "HannWindow" | "MelWeightMatrix", _) => {
            named("output_datatype").or(Some(F32))
        }
        ("LayerNormalization", 1..) => named("stash_type").or(Some(F32)),
        ("Dropout", 1) if facts.opset >= 10 => Some(BOOL),
        (
            "Attention" | "BatchNormalization" | "Dropout" | "LayerNormalization" | "MaxPool"
            | "TopK" | "Unique",
            _,
        ) => input(0),
        _ if COMPARISONS.contains(&kind) => Some(BOOL),
        _ if kind.starts_with("Reduce")
            || [UNARY, ARITHMETIC, TYPE_KEEPING].iter().any(|list| list.contains(&kind)) =>
        {
            input(0)
        }
        _ => None,
    }
}
