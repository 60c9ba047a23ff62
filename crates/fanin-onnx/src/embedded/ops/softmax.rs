//! Softmax, and the losses that go with it.

use anyhow::ensure;
use rten_simd::SimdOp;
use rten_vecmath as vecmath;

use super::binary::{Comparison, comparison, div, mul, select, sub};
use super::gather::{take, take_along};
use super::layout::flatten;
use super::node::Node;
use super::reduce::{max, sum};
use super::unary::apply;
use crate::embedded::array::{Array, Shape, Type, update};
use crate::embedded::context::Context;
use crate::embedded::value::{Inputs, Kernel, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Softmax" => along_axis(node, softmax),
        "LogSoftmax" => along_axis(node, log_softmax),
        "NegativeLogLikelihoodLoss" => {
            let loss = Loss::read(node)?;
            Kernel::new(move |cx, mut inputs| loss.of(cx, inputs.array(0)?, inputs))
        }
        "SoftmaxCrossEntropyLoss" => {
            let loss = Loss::read(node)?;
            Kernel::with_outputs(2, move |cx, mut inputs| {
                let scores = inputs.array(0)?;
                let axis = scores.axis(1)?;
                let log_chances = log_softmax(cx, scores, axis)?;
                Ok(outputs([loss.of(cx, log_chances.clone(), inputs)?, log_chances]))
            })
        }
        _ => return Ok(None),
    }))
}

type AlongAxis = fn(Context<'_>, Array, usize) -> anyhow::Result<Array>;

pub(super) fn along_axis(node: &Node<'_>, compute: AlongAxis) -> Kernel {
    let (opset, axis) = (node.opset(), node.int("axis"));
    Kernel::unary(move |cx, x| as_in_opset(cx, x, opset, axis, compute))
}

/// Before opset 13 these operators span all axes from `axis` on, and that is 1 by default.
pub(super) fn as_in_opset(
    cx: Context<'_>,
    x: Array,
    opset: i64,
    axis: Option<i64>,
    compute: AlongAxis,
) -> anyhow::Result<Array> {
    if opset >= 13 {
        let axis = x.axis(axis.unwrap_or(-1))?;
        return compute(cx, x, axis);
    }
    let shape = Shape::from(x.shape());
    compute(cx, flatten(cx, x, axis.unwrap_or(1))?, 1)?.reshaped(cx, &shape)
}

pub(super) fn softmax(cx: Context<'_>, x: Array, axis: usize) -> anyhow::Result<Array> {
    if x.ty() != Type::F64 {
        return update_rows(cx, x, axis, |row| _ = vecmath::Softmax::new_mut(row).dispatch());
    }
    let largest = max(cx, x.clone(), &[axis])?;
    let powers = apply(cx, "Exp", sub(cx, x, largest)?)?;
    let total = sum(cx, powers.clone(), &[axis])?;
    div(cx, powers, total)
}

fn log_softmax(cx: Context<'_>, x: Array, axis: usize) -> anyhow::Result<Array> {
    if x.ty() != Type::F64 {
        return update_rows(cx, x, axis, |row| _ = vecmath::LogSoftmax::new_mut(row).dispatch());
    }
    let largest = max(cx, x.clone(), &[axis])?;
    let shifted = sub(cx, x, largest)?;
    let total = sum(cx, apply(cx, "Exp", shifted.clone())?, &[axis])?;
    sub(cx, shifted, apply(cx, "Log", total)?)
}

fn update_rows(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    change: fn(&mut [f32]),
) -> anyhow::Result<Array> {
    let (len, last) = (x.shape()[axis], x.rank() - 1);
    let rows =
        update(cx, x.moved(axis, last), len, &|_, rows| rows.chunks_mut(len).for_each(change));
    Ok(rows?.moved(last, axis))
}

#[derive(Clone, Copy)]
enum Total {
    Mean,
    Sum,
    None,
}

/// The negative log likelihood of the right classes.
struct Loss {
    total: Total,
    ignored_class: Option<i64>,
}

impl Loss {
    fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        let total = node.choice(
            "reduction",
            &[("mean", Total::Mean), ("sum", Total::Sum), ("none", Total::None)],
        )?;
        Ok(Self { total, ignored_class: node.int("ignore_index") })
    }

    /// The inputs after the first are the right classes, and each class's weight.
    fn of(
        &self,
        cx: Context<'_>,
        log_chances: Array,
        mut inputs: Inputs<'_>,
    ) -> anyhow::Result<Array> {
        let (ty, classes) = (log_chances.ty(), inputs.array(1)?.converted_to(cx, Type::I64)?);
        ensure!(
            classes.rank() > 0 && classes.rank() + 1 == log_chances.rank(),
            "{classes} does not fit {log_chances}"
        );
        let is_ignored = match self.ignored_class {
            Some(class) => comparison(
                cx,
                Comparison::Equal,
                classes.clone(),
                Array::from_slice(cx, &[], &[class])?,
            )?,
            None => Array::scalar(cx, Type::Bool, 0.0)?,
        };
        let unless_ignored =
            |x: Array| select(cx, is_ignored.clone(), Array::scalar(cx, x.ty(), 0.0)?, x);
        let classes = unless_ignored(classes)?;
        let weights = unless_ignored(match inputs.optional(2)? {
            Some(weights) => take(cx, weights.with_trailing_axes(1), 0, classes.clone())?,
            None => Array::full(cx, ty, classes.shape(), 1.0)?,
        })?;
        let picked = take_along(cx, log_chances, 1, classes.unsqueezed(1))?.squeezed(1);
        let losses = mul(cx, unless_ignored(apply(cx, "Neg", picked)?)?, weights.clone())?;

        let total = |x: Array| {
            let axes: Shape = (0..x.rank()).collect();
            sum(cx, x, &axes)?.reshaped(cx, &[])
        };
        match self.total {
            Total::Mean => div(cx, total(losses)?, total(weights)?),
            Total::Sum => total(losses),
            Total::None => Ok(losses),
        }
    }
}
