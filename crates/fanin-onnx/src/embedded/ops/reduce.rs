//! Operators that combine the elements along some axes.

use rten_simd::SimdOp;
use rten_vecmath as vecmath;

use super::binary::{Arithmetic, add, greater_of, lesser_of, power, select, sub, with_scalar};
use super::join::pad;
use super::node::Node;
use super::unary::{apply, test};
use crate::embedded::array::{Array, Number, Shape, Type, in_parallel, update, with_number};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

/// Reduces over these axes, and keeps each with an extent of 1.
type Reduction = fn(Context<'_>, Array, &[usize]) -> anyhow::Result<Array>;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let reduction: Reduction = match kind {
        "ReduceSum" => sum,
        "ReduceMean" => mean,
        "ReduceMax" => max,
        "ReduceMin" => |cx, x, axes| reduce(cx, Arithmetic::Min, x, axes),
        "ReduceProd" => |cx, x, axes| reduce(cx, Arithmetic::Mul, x, axes),
        "ReduceL1" => |cx, x, axes| norm(cx, x, axes, 1),
        "ReduceL2" => |cx, x, axes| as_floats(cx, x, |x| norm(cx, x, axes, 2)),
        "ReduceSumSquare" => |cx, x, axes| sum(cx, raised(cx, x, 2.0)?, axes),
        "ReduceLogSum" => |cx, x, axes| as_floats(cx, x, |x| apply(cx, "Log", sum(cx, x, axes)?)),
        "ReduceLogSumExp" => |cx, x, axes| as_floats(cx, x, |x| log_sum_exp(cx, x, axes)),
        "GlobalAveragePool" => return Ok(Some(over_positions(mean))),
        "GlobalMaxPool" => return Ok(Some(over_positions(max))),
        "GlobalLpPool" => {
            let p = node.int("p").unwrap_or(2);
            return Ok(Some(over_positions(move |cx, x, axes| norm(cx, x, axes, p))));
        }
        "CumSum" => return Ok(Some(cumulative(node, Arithmetic::Add))),
        "CumProd" => return Ok(Some(cumulative(node, Arithmetic::Mul))),
        "LogCumSumExp" => {
            let axis = node.int("axis").unwrap_or(0);
            return Ok(Some(Kernel::unary(move |cx, x| {
                let (ty, axis) = (x.ty(), x.axis(axis)?);
                scan::<f64>(cx, x.converted_to(cx, Type::F64)?, axis, log_add_exp)?
                    .converted_to(cx, ty)
            })));
        }
        _ => return Ok(None),
    };
    let (listed, keeps_axes) = (node.ints("axes"), node.flag("keepdims", true));
    let none_means_all = !node.flag("noop_with_empty_axes", false);
    Ok(Some(Kernel::new(move |cx, mut inputs| {
        let (x, axes) = (inputs.array(0)?, inputs.ints_or(1, &listed)?.unwrap_or_default());
        let axes = if axes.is_empty() && none_means_all {
            (0..x.rank()).collect()
        } else {
            sorted_axes(&x, &axes)?
        };
        let reduced = reduction(cx, x, &axes)?;
        Ok(if keeps_axes { reduced } else { axes.into_iter().rev().fold(reduced, Array::squeezed) })
    })))
}

/// In order and without repeats, as the functions here expect them.
pub(super) fn sorted_axes(x: &Array, axes: &[i64]) -> anyhow::Result<Shape> {
    let mut axes: Shape = axes.iter().map(|&axis| x.axis(axis)).collect::<Result<_, _>>()?;
    axes.sort_unstable();
    axes.dedup();
    Ok(axes)
}

/// Reduces over all axes after the batch and the channels.
fn over_positions(
    reduction: impl Fn(Context<'_>, Array, &[usize]) -> anyhow::Result<Array> + Send + Sync + 'static,
) -> Kernel {
    Kernel::unary(move |cx, x| {
        let axes: Shape = (2..x.rank()).collect();
        reduction(cx, x, &axes)
    })
}

/// Computes in `f64` for integers, and cuts the result to a whole number.
fn as_floats(
    cx: Context<'_>,
    x: Array,
    compute: impl Fn(Array) -> anyhow::Result<Array>,
) -> anyhow::Result<Array> {
    match x.ty() {
        ty if ty.is_float() => compute(x),
        ty => compute(x.converted_to(cx, Type::F64)?)?.converted_to(cx, ty),
    }
}

pub(super) fn raised(cx: Context<'_>, x: Array, exponent: f64) -> anyhow::Result<Array> {
    let exponent = Array::scalar(cx, x.ty(), exponent)?;
    power(cx, x, exponent)
}

pub(super) fn sum(cx: Context<'_>, x: Array, axes: &[usize]) -> anyhow::Result<Array> {
    reduce(cx, Arithmetic::Add, x, axes)
}

pub(super) fn max(cx: Context<'_>, x: Array, axes: &[usize]) -> anyhow::Result<Array> {
    reduce(cx, Arithmetic::Max, x, axes)
}

pub(super) fn mean(cx: Context<'_>, x: Array, axes: &[usize]) -> anyhow::Result<Array> {
    let (ty, count) = (x.ty(), axes.iter().map(|&axis| x.shape()[axis]).product::<usize>());
    if ty.is_float() {
        return with_scalar(cx, Arithmetic::Div, sum(cx, x, axes)?, count as f64);
    }
    // The mean of integers fits their type even where their sum does not.
    let total = sum(cx, x.converted_to(cx, if ty == Type::U64 { ty } else { Type::I64 })?, axes)?;
    with_scalar(cx, Arithmetic::Div, total, count.max(1) as f64)?.converted_to(cx, ty)
}

/// The `p`-norm.
pub(super) fn norm(cx: Context<'_>, x: Array, axes: &[usize], p: i64) -> anyhow::Result<Array> {
    match p {
        1 => sum(cx, apply(cx, "Abs", x)?, axes),
        2 => apply(cx, "Sqrt", sum(cx, raised(cx, x, 2.0)?, axes)?),
        _ => {
            raised(cx, sum(cx, raised(cx, apply(cx, "Abs", x)?, p as f64)?, axes)?, 1.0 / p as f64)
        }
    }
}

fn log_sum_exp(cx: Context<'_>, x: Array, axes: &[usize]) -> anyhow::Result<Array> {
    let (largest, zero) = (max(cx, x.clone(), axes)?, Array::scalar(cx, x.ty(), 0.0)?);
    let shift = select(cx, test(cx, &largest, f64::is_finite)?, largest, zero)?;
    let total = sum(cx, apply(cx, "Exp", sub(cx, x, shift.clone())?)?, axes)?;
    add(cx, apply(cx, "Log", total)?, shift)
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    if a == b {
        a + std::f64::consts::LN_2
    } else {
        greater_of(a, b) + (-(a - b).abs()).exp().ln_1p()
    }
}

/// The result of `op` over no elements.
pub(super) fn identity(cx: Context<'_>, op: Arithmetic, ty: Type) -> anyhow::Result<Array> {
    let value = match op {
        Arithmetic::Max => f64::NEG_INFINITY,
        Arithmetic::Min if ty != Type::Bool => f64::INFINITY,
        Arithmetic::Min | Arithmetic::Mul => 1.0,
        _ => 0.0,
    };
    Array::scalar(cx, ty, value)
}

/// `op` is one of `Add`, `Mul`, `Max` and `Min`.
pub(super) fn reduce(
    cx: Context<'_>,
    op: Arithmetic,
    x: Array,
    axes: &[usize],
) -> anyhow::Result<Array> {
    let (ty, mut shape) = (x.ty(), Shape::from(x.shape()));
    axes.iter().for_each(|&axis| shape[axis] = 1);
    let (Some(&first), Some(&last)) = (axes.first(), axes.last()) else { return Ok(x) };
    if x.is_empty() {
        return identity(cx, op, ty)?.broadcast(&shape);
    }
    // Neighbouring axes are reduced where they are. Others are moved to the end first.
    let (x, width) = if last - first + 1 == axes.len() {
        (x, shape[last + 1..].iter().product())
    } else {
        let order: Shape =
            (0..x.rank()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
        (x.permuted(&order), 1)
    };
    let x = x.widened(cx)?.contiguous(cx)?;
    let mut y = Array::new(cx, x.ty(), &shape)?;
    match (op, x.ty(), width) {
        (Arithmetic::Add, Type::F32, 1) => {
            fold_rows(x.elements()?, y.elements_mut()?, |row| vecmath::Sum::new(row).dispatch())
        }
        (_, _, 1) => {
            with_number!(ty, T => fold_rows::<T>(x.elements()?, y.elements_mut()?, row_folder(op)))
        }
        _ => {
            with_number!(ty, T => fold_columns::<T>(x.elements()?, y.elements_mut()?, width, op.kernel()))
        }
    }
    y.converted_to(cx, ty)
}

fn row_folder<T: Number>(op: Arithmetic) -> fn(&[T]) -> T {
    fn fold<T: Copy>(row: &[T], combine: impl Fn(T, T) -> T) -> T {
        row[1..].iter().copied().fold(row[0], combine)
    }
    match op {
        Arithmetic::Mul => |row| fold(row, T::times),
        Arithmetic::Max => |row| fold(row, greater_of),
        Arithmetic::Min => |row| fold(row, lesser_of),
        _ => |row| fold(row, T::plus),
    }
}

/// Each element of `y` comes from one row of `x`.
fn fold_rows<T: Number>(x: &[T], y: &mut [T], fold: fn(&[T]) -> T) {
    use rayon::prelude::*;
    const SMALLEST_TASK: usize = 32 << 10;
    let len = x.len() / y.len();
    let rows = y.par_iter_mut().zip(x.par_chunks(len)).with_min_len(SMALLEST_TASK.div_ceil(len));
    rows.for_each(|(y, row)| *y = fold(row));
}

/// Each row of `y` comes from the rows of one matrix of `x`.
fn fold_columns<T: Number>(x: &[T], y: &mut [T], width: usize, accumulate: fn(&mut [T], &[T])) {
    let count = x.len() / y.len();
    in_parallel(y, width, &|start, block| {
        for (result, matrix) in
            block.chunks_mut(width).zip(x[start * count..].chunks(count * width))
        {
            result.copy_from_slice(&matrix[..width]);
            matrix[width..].chunks(width).for_each(|row| accumulate(result, row));
        }
    });
}

fn cumulative(node: &Node<'_>, op: Arithmetic) -> Kernel {
    let (is_exclusive, is_reversed) = (node.flag("exclusive", false), node.flag("reverse", false));
    Kernel::binary(move |cx, x, axis| {
        let (ty, axis) = (x.ty(), x.axis(axis.to_int()?)?);
        let orient = |x: Array| if is_reversed { x.reversed(axis) } else { x };
        let mut x = orient(x);
        if is_exclusive && !x.is_empty() {
            x = pad(cx, x, axis, [1, -1], &identity(cx, op, ty)?)?;
        }
        let x = x.widened(cx)?;
        let scanned = with_number!(ty, T => scan::<T>(cx, x, axis, if op == Arithmetic::Mul { T::times } else { T::plus }));
        orient(scanned?).converted_to(cx, ty)
    })
}

/// For an array of `f64`s.
pub(super) fn cumulative_sum(cx: Context<'_>, x: Array, axis: usize) -> anyhow::Result<Array> {
    scan(cx, x, axis, f64::plus)
}

/// Replaces each element with the combination of all along `axis` up to it.
fn scan<T: Number>(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    combine: fn(T, T) -> T,
) -> anyhow::Result<Array> {
    let width: usize = x.shape()[axis + 1..].iter().product();
    let len = x.shape()[axis] * width;
    update::<T>(cx, x, len, &|_, block| {
        for matrix in block.chunks_mut(len) {
            (width..len).for_each(|at| matrix[at] = combine(matrix[at - width], matrix[at]));
        }
    })
}
