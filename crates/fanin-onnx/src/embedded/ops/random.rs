//! Operators that draw random numbers. One with a seed draws the same ones on every call, and new ones in each
//! pass of a loop.

use std::f64::consts::TAU;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, ensure};
use fastrand::Rng;

use super::binary::{Comparison, comparison, mul, scaled};
use super::layout::extents;
use super::node::Node;
use super::reduce::cumulative_sum;
use super::softmax::softmax;
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::{Kernel, outputs};

/// Their results must not be computed once, at load.
pub(crate) fn is_random(kind: &str) -> bool {
    kind.starts_with("Random") || matches!(kind, "Bernoulli" | "Dropout" | "Multinomial")
}

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if !is_random(kind) {
        return Ok(None);
    }
    let seed = node
        .attribute("seed")
        .map(|seed| seed.float.map_or(seed.int.unwrap_or(0) as u64, |own| own.to_bits().into()));
    let rng = move |cx: Context<'_>| match seed {
        Some(seed) => {
            Rng::with_seed(seed ^ Rng::with_seed(cx.seeded_draws.fetch_add(1, Relaxed)).u64(..))
        }
        None => Rng::new(),
    };
    let ty = node.ty("dtype")?;
    let or = |name, default| node.float(name).map_or(default, f64::from);
    Ok(Some(match kind {
        "RandomUniform" | "RandomUniformLike" | "RandomNormal" | "RandomNormalLike" => {
            let (draw, least, spread): (fn(&mut Rng) -> f64, _, _) =
                if kind.starts_with("RandomUniform") {
                    (Rng::f64, or("low", 0.0), or("high", 1.0) - or("low", 0.0))
                } else {
                    (normal, or("mean", 0.0), or("scale", 1.0))
                };
            let shape = node.ints("shape").as_deref().map(extents).transpose()?;
            Kernel::new(move |cx, mut inputs| {
                let (like, mut rng) = (inputs.optional(0)?, rng(cx));
                let shape = like
                    .as_ref()
                    .map(Array::shape)
                    .or(shape.as_deref())
                    .context("it has no shape")?;
                let ty = ty.or(like.as_ref().map(Array::ty)).unwrap_or(Type::F32);
                Array::from_fn(cx, shape, |_| least + spread * draw(&mut rng))?.cast(cx, ty)
            })
        }
        "Bernoulli" => Kernel::unary(move |cx, chances| {
            let ty = ty.unwrap_or(chances.ty());
            bernoulli(cx, chances, rng(cx))?.cast(cx, ty)
        }),
        "Multinomial" => {
            let count = usize::try_from(node.int("sample_size").unwrap_or(1))?;
            Kernel::unary(move |cx, logits| {
                multinomial(cx, logits, count, rng(cx))?.cast(cx, ty.unwrap_or(Type::I32))
            })
        }
        "Dropout" => {
            // Before opset 12 it drops nothing in inference.
            node.ignore(&["ratio", "is_test"]);
            let has_flags = node.opset() >= 10;
            Kernel::with_outputs(2, move |cx, mut inputs| {
                let (x, ratio) =
                    (inputs.array(0)?, inputs.optional(1)?.map_or(Ok(0.5), |own| own.to_float())?);
                if inputs.optional(2)?.map_or(Ok(0), |is_training| is_training.to_int())? == 0 {
                    let all = Array::full(
                        cx,
                        if has_flags { Type::Bool } else { x.ty() },
                        x.shape(),
                        1.0,
                    )?;
                    return Ok(outputs([x, all]));
                }
                if !(0.0..1.0).contains(&ratio) {
                    return Err(invalid_input(format!("the ratio {ratio} is not from 0 up to 1")));
                }
                let kept =
                    bernoulli(cx, Array::full(cx, Type::F64, x.shape(), 1.0 - ratio)?, rng(cx))?;
                let factors = scaled(cx, kept.clone().cast(cx, x.ty())?, 1.0 / (1.0 - ratio))?;
                Ok(outputs([mul(cx, x, factors)?, kept]))
            })
        }
        _ => return Ok(None),
    }))
}

/// The Box–Muller transform.
fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

fn bernoulli(cx: Context<'_>, chances: Array, mut rng: Rng) -> anyhow::Result<Array> {
    let draws = Array::from_fn(cx, chances.shape(), |_| rng.f64())?;
    comparison(cx, Comparison::Less, draws, chances.converted_to(cx, Type::F64)?)
}

fn multinomial(
    cx: Context<'_>,
    logits: Array,
    count: usize,
    mut rng: Rng,
) -> anyhow::Result<Array> {
    let [batch, classes] = logits.dims()?;
    ensure!(classes > 0, "there are no classes to draw from");
    let chances = softmax(cx, logits.converted_to(cx, Type::F64)?, 1)?;
    let bounds = cumulative_sum(cx, chances, 1)?.contiguous(cx)?;
    let bounds = bounds.elements::<f64>()?;
    Array::from_fn(cx, &[batch, count], |at| {
        let (own, draw) = (&bounds[at / count * classes..][..classes - 1], rng.f64());
        own.partition_point(|&bound| bound <= draw) as i64
    })
}
