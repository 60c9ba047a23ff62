//! Matrix products, on rten's kernels for `f32`.

use std::sync::Arc;

use anyhow::{Context as _, ensure};
use rayon::prelude::*;
use rten_gemm::{BiasVector, GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedBMatrix};
use rten_tensor::{Layout, Matrix};

use super::binary::{add_optional, check_same_type, scaled};
use super::join::concat;
use super::matrices::Matrices;
use super::node::Node;
use super::unary::function;
use crate::embedded::arena::Charge;
use crate::embedded::array::{Array, Number, Shape, Type, broadcast_shapes, with_number};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::value::{Inputs, Kernel};

/// A longer product is done in pieces of about this many multiplications, so that it can be cancelled.
pub(super) const PIECE: usize = 1 << 32;
/// The widest panel that a kernel packs a matrix in.
pub(super) const PANEL: usize = 32;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "MatMul" | "fanin.MatMulAdd" => {
            let weights = Weights::read(node, 1, false)?;
            Kernel::new(move |cx, mut inputs| {
                weights.factor(&mut inputs)?.apply(cx, inputs.array(0)?, 1.0, inputs.optional(2)?)
            })
        }
        "Gemm" | "com.microsoft.FusedGemm" => gemm(node)?,
        "com.microsoft.FusedMatMul" => {
            let ([flips_a, flips_b, rotates_a, rotates_b], alpha) = (
                ["transA", "transB", "transBatchA", "transBatchB"]
                    .map(|name| node.flag(name, false)),
                node.float("alpha").unwrap_or(1.0),
            );
            let rotate = |x: Array, wanted: bool| match x.rank() {
                rank @ 3.. if wanted => x.moved(0, rank - 2),
                _ => x,
            };
            let weights = if rotates_b { None } else { Some(Weights::read(node, 1, flips_b)?) };
            Kernel::new(move |cx, mut inputs| {
                let factor = match &weights {
                    Some(weights) => weights.factor(&mut inputs)?,
                    None => Factor::Plain(transposed_if(flips_b, rotate(inputs.array(1)?, true))),
                };
                factor.apply(
                    cx,
                    transposed_if(flips_a, rotate(inputs.array(0)?, rotates_a)),
                    alpha,
                    None,
                )
            })
        }
        _ => return Ok(None),
    }))
}

pub(super) fn transposed_if(is_wanted: bool, x: Array) -> Array {
    if is_wanted { x.transposed() } else { x }
}

fn gemm(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let [alpha, beta] = ["alpha", "beta"].map(|name| node.float(name).unwrap_or(1.0));
    let (flips_a, weights) =
        (node.flag("transA", false), Weights::read(node, 1, node.flag("transB", false))?);
    let activation = match node.text("activation") {
        Some(kind) => match function(kind, &mut |name| node.float(&format!("activation_{name}"))) {
            None => unsupported!("with the activation {kind:?}"),
            known => known,
        },
        None => None,
    };
    Ok(Kernel::new(move |cx, mut inputs| {
        let a = inputs.array(0)?;
        let bias = inputs
            .optional(2)?
            .filter(|_| beta != 0.0)
            .map(|c| scaled(cx, c, beta.into()))
            .transpose()?;
        let y = weights.factor(&mut inputs)?.apply(cx, transposed_if(flips_a, a), alpha, bias)?;
        match &activation {
            Some(activation) => activation(cx, y),
            None => Ok(y),
        }
    }))
}

/// The input that is a product's right-hand side. A constant matrix is packed at load, and kept only so.
pub(super) enum Weights {
    Packed(Arc<Packed>),
    Input { index: usize, is_transposed: bool },
}

pub(super) struct Packed {
    matrix: PackedBMatrix<f32>,
    _charge: Charge,
}

impl Packed {
    /// `b` is a matrix that is not empty.
    pub(super) fn new(cx: Context<'_>, b: Array) -> anyhow::Result<Self> {
        let [depth, columns] = b.expect::<f32>().and(b.dims())?;
        let _charge =
            cx.arena.charge((depth * columns.next_multiple_of(PANEL) * size_of::<f32>()) as u64)?;
        Ok(Self {
            matrix: GemmExecutor::<f32>::new().prepack_b(Matrices::new(cx, b, &[])?.at(0)),
            _charge,
        })
    }
}

impl Weights {
    pub(super) fn read(node: &Node<'_>, index: usize, is_transposed: bool) -> anyhow::Result<Self> {
        match node.constant(index).and_then(|constant| constant.type_and_shape()) {
            Some((ty, shape))
                if ty.stored() == Type::F32 && shape.len() == 2 && !shape.contains(&0) =>
            {
                let pack = |b| Packed::new(node.cx, transposed_if(is_transposed, b));
                node.prepare(index, format!("transposed: {is_transposed}"), pack).map(Self::Packed)
            }
            _ => Ok(Self::Input { index, is_transposed }),
        }
    }

    pub(super) fn factor(&self, inputs: &mut Inputs<'_>) -> anyhow::Result<Factor<'_>> {
        Ok(match *self {
            Self::Packed(ref packed) => Factor::Packed(packed),
            Self::Input { index, is_transposed } => {
                Factor::Plain(transposed_if(is_transposed, inputs.array(index)?))
            }
        })
    }
}

/// A product's right-hand side.
pub(super) enum Factor<'a> {
    Packed(&'a Packed),
    Plain(Array),
}

/// With NumPy's rules for vectors and batches.
pub(super) fn matmul(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    Factor::Plain(b).apply(cx, a, 1.0, None)
}

/// The shapes of a product, in which a vector stands for a matrix of one row or column.
pub(super) struct Product {
    pub(super) batch: Shape,
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    /// Without the axis of any vector.
    pub(super) result: Shape,
}

impl Product {
    pub(super) fn of(a: &[usize], b: &[usize]) -> anyhow::Result<Self> {
        let misfit = || format!("cannot multiply {a:?} by {b:?}");
        let (&depth, a_outer) = a.split_last().with_context(misfit)?;
        let (rows, a_batch) =
            a_outer.split_last().map_or((None, a_outer), |(&rows, batch)| (Some(rows), batch));
        let (b_batch, b_depth, columns) = match *b {
            [ref batch @ .., depth, columns] => (batch, Some(depth), Some(columns)),
            _ => (&[][..], b.first().copied(), None),
        };
        ensure!(b_depth == Some(depth), misfit());
        let batch = broadcast_shapes(a_batch, b_batch)?;
        let result = batch.iter().copied().chain(rows).chain(columns).collect();
        Ok(Self { batch, rows: rows.unwrap_or(1), depth, columns: columns.unwrap_or(1), result })
    }
}

impl Factor<'_> {
    /// `alpha * a * self + bias`, where the bias is broadcast.
    pub(super) fn apply(
        self,
        cx: Context<'_>,
        a: Array,
        alpha: f32,
        mut bias: Option<Array>,
    ) -> anyhow::Result<Array> {
        let (ty, product) = match &self {
            Self::Packed(Packed { matrix: b, .. }) => {
                a.expect::<f32>().and(Product::of(a.shape(), &[b.rows(), b.cols()]))
            }
            Self::Plain(b) => check_same_type(&a, b).and(Product::of(a.shape(), b.shape())),
        }
        .map(|product| (a.ty(), product))?;
        if product.depth == 0 || product.result.contains(&0) {
            return add_optional(cx, Array::full(cx, ty, &product.result, 0.0)?, bias);
        }
        let (mut a, mut batch) =
            (if a.rank() == 1 { a.unsqueezed(0) } else { a }.widened(cx)?, &product.batch[..]);
        // Against one matrix, a batch is just more rows.
        if !batch.is_empty() && !matches!(&self, Self::Plain(b) if b.rank() > 2) {
            let rows = a.len() / product.depth;
            (a, batch) = (a.reshaped(cx, &[rows, product.depth])?, &[]);
        }
        let (mut y, a) = (Array::new(cx, a.ty(), &product.result)?, Matrices::new(cx, a, batch)?);
        let (packed, b) = match self {
            Self::Packed(packed) => (Some(&packed.matrix), None),
            Self::Plain(b) => {
                (None, Some(Matrices::new(cx, b.widened(cx)?.with_trailing_axes(2), batch)?))
            }
        };
        let each = y.len() / batch.iter().product::<usize>();

        if let Some(b) = b.as_ref().filter(|_| y.ty() != Type::F32) {
            with_number!(ty, T => {
                let results = y.elements_mut::<T>()?.par_chunks_mut(each).enumerate();
                results.try_for_each(|(index, out)| multiply_plainly(cx, a.at(index), b.at(index), out))?;
            });
            return add_optional(cx, scaled(cx, y.converted_to(cx, ty)?, alpha.into())?, bias);
        }
        let is_row = |bias: &mut Array| {
            bias.shape() == [product.columns] && product.result.last() == Some(&product.columns)
        };
        let row_bias = bias.take_if(is_row).map(|bias| bias.contiguous(cx)).transpose()?;
        let options = GemmOptions {
            alpha,
            bias: row_bias.as_ref().map(Array::elements).transpose()?.map(BiasVector::Row),
            ..Default::default()
        };
        y.elements_mut()?.par_chunks_mut(each).enumerate().try_for_each(|(index, out)| {
            let b = packed
                .map(GemmInputB::Packed)
                .or(b.as_ref().map(|b| GemmInputB::Unpacked(b.at(index))));
            multiply(cx, a.at(index), b.expect("a factor is packed or plain"), &options, out)
        })?;
        add_optional(cx, y.typed(ty), bias)
    }
}

/// How many rows of a product of this size make a piece.
pub(super) fn rows_per_piece(depth: usize, columns: usize) -> usize {
    (PIECE / depth / columns).max(64)
}

/// Applies `compute` to `rows` of the first axis of `x` at a time, so that it can be cancelled in between.
pub(super) fn in_pieces(
    cx: Context<'_>,
    x: Array,
    rows: usize,
    compute: impl Fn(Array) -> anyhow::Result<Array>,
) -> anyhow::Result<Array> {
    let all = x.shape()[0];
    if all <= rows {
        return compute(x);
    }
    let piece = |first| {
        cx.check_cancelled()?;
        compute(x.clone().narrowed(0, first, rows.min(all - first)))
    };
    concat(cx, &(0..all).step_by(rows).map(piece).collect::<anyhow::Result<Vec<_>>>()?, 0)
}

fn multiply(
    cx: Context<'_>,
    a: Matrix<'_>,
    b: GemmInputB<'_, f32>,
    options: &GemmOptions<'_, f32, f32, f32>,
    out: &mut [f32],
) -> anyhow::Result<()> {
    let (gemm, step) = (GemmExecutor::new(), rows_per_piece(b.rows(), b.cols()));
    for (first, out) in (0..).step_by(step).zip(out.chunks_mut(step * b.cols())) {
        cx.check_cancelled()?;
        let rows = a.slice(first..first + out.len() / b.cols());
        gemm.gemm(out, GemmInputA::Unpacked(rows), b, options.clone())?;
    }
    Ok(())
}

/// For the types that rten has no kernel for.
fn multiply_plainly<T: Number>(
    cx: Context<'_>,
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    out: &mut [T],
) -> anyhow::Result<()> {
    out.par_chunks_mut(b.size(1)).enumerate().try_for_each(|(row, sums)| {
        sums.fill(T::ZERO);
        for step in 0..b.size(0) {
            let factor = a[[row, step]];
            sums.iter_mut()
                .enumerate()
                .for_each(|(column, sum)| *sum = sum.plus(factor.times(b[[step, column]])));
        }
        cx.check_cancelled()
    })
}
