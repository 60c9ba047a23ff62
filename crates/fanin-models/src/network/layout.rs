//! How the tokens of a batch become the rows of a matrix: all of them, or without the padding.

use fanin::DType;
use fanin_onnx::build::Setting::{Int, Ints};
use fanin_onnx::build::{Builder, Edge};

pub(super) struct Layout<'a> {
    model: &'a Builder,
    /// `i64[batch, tokens]`
    mask: Edge,
    /// Where the real tokens are among all of the batch's, if only those get a row.
    kept: Option<Edge>,
}

/// What every layer's attention needs beside its own projections.
pub(super) enum Attention {
    Padded { heads: usize, depth: usize, shape: Edge, bias: Edge },
    Packed { heads: usize, lengths: Edge, bias: Option<Edge> },
}

impl<'a> Layout<'a> {
    pub(super) fn padded(model: &'a Builder, mask: Edge) -> Self {
        Self { model, mask, kept: None }
    }

    pub(super) fn packed(model: &'a Builder, mask: Edge) -> Self {
        let kept = model.op("NonZero", [reshape(model, mask, &[-1])]);
        Self { model, mask, kept: Some(reshape(model, kept, &[-1])) }
    }

    /// From `[batch, tokens]` to `[rows]`.
    pub(super) fn to_rows(&self, x: Edge) -> Edge {
        let all = reshape(self.model, x, &[-1]);
        self.kept.map_or(all, |kept| self.model.op("Gather", [all, kept]))
    }

    /// From `[rows, width]` to `[batch, tokens, width]`, with any finite numbers as padding.
    pub(super) fn to_texts(&self, x: Edge, width: usize) -> Edge {
        let model = self.model;
        if self.kept.is_none() {
            return model.op("Reshape", [x, self.shape_with(&[width as i64])]);
        }
        let counts = model.op("CumSum", [reshape(model, self.mask, &[-1]), model.scalar(0_i64)]);
        let rows = model.op("Sub", [counts, model.scalar(1_i64)]);
        model.op("Gather", [x, model.op("Reshape", [rows, model.op("Shape", [self.mask])])])
    }

    /// `by_distance` is a bias as [`Builder::packed_attention`] takes it, with its reach.
    pub(super) fn attention(
        &self,
        heads: usize,
        depth: usize,
        by_distance: Option<(Edge, usize)>,
    ) -> Attention {
        let model = self.model;
        if self.kept.is_some() {
            let axes = model.constant([1_i64]);
            let lengths = model.op_with("ReduceSum", [self.mask, axes], &[("keepdims", Int(0))]);
            return Attention::Packed { heads, lengths, bias: by_distance.map(|(bias, _)| bias) };
        }
        let mask = reshape(model, model.cast(self.mask, DType::F32), &[0, 1, 1, -1]);
        let is_padding = model.op("Sub", [model.scalar(1.0_f32), mask]);
        let mut bias = model.op("Mul", [is_padding, model.scalar(-1e30_f32)]);
        if let Some((table, reach)) = by_distance {
            let length = model.op("Gather", [model.op("Shape", [self.mask]), model.scalar(1_i64)]);
            let keys = model.op("Range", [model.scalar(0_i64), length, model.scalar(1_i64)]);
            let distances = model.op("Sub", [reshape(model, keys, &[-1, 1]), keys]);
            let places = model.op("Add", [distances, model.scalar(reach as i64 - 1)]);
            bias = model
                .op("Add", [bias, model.op_with("Gather", [table, places], &[("axis", Int(1))])]);
        }
        let shape = self.shape_with(&[3, heads as i64, depth as i64]);
        Attention::Padded { heads, depth, shape, bias }
    }

    /// `[batch, tokens]` and then `more`.
    fn shape_with(&self, more: &[i64]) -> Edge {
        let parts = [self.model.op("Shape", [self.mask]), self.model.constant(more.to_vec())];
        self.model.op_with("Concat", parts, &[("axis", Int(0))])
    }
}

impl Attention {
    /// From each row's queries, keys and values to its result.
    pub(super) fn apply(&self, model: &Builder, projections: Edge) -> Edge {
        match *self {
            Self::Packed { heads, lengths, bias } => {
                model.packed_attention(projections, lengths, bias, heads)
            }
            Self::Padded { heads, depth, shape, bias } => {
                let all = model.op("Reshape", [projections, shape]);
                let transpose =
                    |x, order| model.op_with("Transpose", [x], &[("perm", Ints(order))]);
                let part = |index: i64, order| {
                    transpose(
                        model.op_with("Gather", [all, model.scalar(index)], &[("axis", Int(2))]),
                        order,
                    )
                };
                let scores = model.op("MatMul", [part(0, &[0, 2, 1, 3]), part(1, &[0, 2, 3, 1])]);
                let scores = model.op("Div", [scores, model.scalar((depth as f32).sqrt())]);
                let weights = model.op("Softmax", [model.op("Add", [scores, bias])]);
                let results = model.op("MatMul", [weights, part(2, &[0, 2, 1, 3])]);
                reshape(model, transpose(results, &[0, 2, 1, 3]), &[-1, (heads * depth) as i64])
            }
        }
    }
}

/// An extent of 0 stays as it is, and one of -1 takes the rest.
pub(super) fn reshape(model: &Builder, x: Edge, shape: &[i64]) -> Edge {
    model.op("Reshape", [x, model.constant(shape.to_vec())])
}
