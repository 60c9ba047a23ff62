//! The layers that newer language models have in place of attention, or of one dense layer.

use anyhow::{Context as _, ensure};

use super::binary::{add, add_optional, mul, scaled, sub};
use super::gather::take;
use super::join::{concat, stack};
use super::matmul::{matmul, transposed_if};
use super::multi_head::split_heads;
use super::node::Node;
use super::reduce::sum;
use super::unary::apply;
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::value::{Inputs, Kernel, Outputs, Sequence, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "CausalConvWithState" => {
            let dilation = node.count_or("dilation", 1)?;
            let is_gated =
                node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
            Kernel::with_outputs(2, move |cx, inputs| {
                let [y, state] = causal_conv(cx, inputs, dilation)?;
                Ok(outputs([if is_gated { apply(cx, "Swish", y)? } else { y }, state]))
            })
        }
        "GroupedMatMul" => {
            let is_transposed = node.flag("transB", false);
            Kernel::new(move |cx, inputs| by_experts(cx, inputs, is_transposed))
        }
        "LinearAttention" => {
            // Which inputs are given says the same as the rule, and the chunks do not change the result.
            node.ignore(&["update_rule", "chunk_size"]);
            let (queries, keys) = (node.count("q_num_heads")?, node.count("kv_num_heads")?);
            let values = node
                .int("v_num_heads")
                .filter(|&heads| heads > 0)
                .map_or(keys, |heads| heads as usize);
            let (scale, keeps_history) =
                (node.float("scale").filter(|&scale| scale != 0.0), node.wants(2));
            Kernel::with_outputs(3, move |cx, inputs| {
                linear_attention(cx, inputs, [queries, keys, values], scale, keeps_history)
            })
        }
        _ => return Ok(None),
    }))
}

/// A convolution of each channel over its past, and the part of that past that the next call needs.
fn causal_conv(
    cx: Context<'_>,
    mut inputs: Inputs<'_>,
    dilation: usize,
) -> anyhow::Result<[Array; 2]> {
    let (x, weights) = (inputs.array(0)?, inputs.array(1)?);
    let ([batch, channels, steps], [.., size]) = (x.dims()?, weights.dims::<3>()?);
    let remembered = size.checked_sub(1).context("its kernel is empty")?.saturating_mul(dilation);
    let past = inputs.optional(3)?.map_or_else(|| Array::scalar(cx, x.ty(), 0.0), Ok)?;
    let all = concat(cx, &[past.broadcast(&[batch, channels, remembered])?, x], 2)?;
    let y =
        sum(cx, mul(cx, all.clone().windows(2, [steps, 1], [size, dilation])?, weights)?, &[3])?
            .squeezed(3);
    let bias = inputs.optional(2)?.map(|bias| bias.with_trailing_axes(2));
    Ok([add_optional(cx, y, bias)?, all.narrowed(2, steps, remembered)])
}

/// Multiplies each row by the matrices that its indices pick.
fn by_experts(
    cx: Context<'_>,
    mut inputs: Inputs<'_>,
    is_transposed: bool,
) -> anyhow::Result<Array> {
    let (x, experts, picks) =
        (inputs.array(0)?, transposed_if(is_transposed, inputs.array(1)?), inputs.array(2)?);
    let ([rows, each], [.., columns]) = (picks.dims()?, experts.dims::<3>()?);
    ensure!(x.dims::<2>()?[0] == rows, "{picks} does not fit {x}");
    let mut products = Sequence::new(cx)?;
    products.push(Array::new(cx, x.ty(), &[0, columns])?)?;
    for at in 0..rows * each {
        let expert = take(cx, experts.clone(), 0, picks.at(0, at / each).at(0, at % each))?;
        products.push(matmul(cx, x.clone().narrowed(0, at / each, 1), expert)?)?;
    }
    let bias = inputs
        .optional(3)?
        .map(|bias| take(cx, bias.with_trailing_axes(2), 0, picks))
        .transpose()?;
    add_optional(cx, concat(cx, products.items(), 0)?.reshaped(cx, &[rows, each, columns])?, bias)
}

/// Each head keeps a matrix that every token decays, adds to and reads. After the result come the last
/// matrices, and those after each token.
fn linear_attention(
    cx: Context<'_>,
    mut inputs: Inputs<'_>,
    heads: [usize; 3],
    scale: Option<f32>,
    keeps_history: bool,
) -> anyhow::Result<Outputs> {
    let (queries, past) = (inputs.array(0)?, inputs.optional(3)?);
    let ([batch, tokens, _], ty) = (queries.dims()?, queries.ty());
    let (state_type, count) = (past.as_ref().map_or(ty, Array::ty), heads[0].max(heads[2]));
    // Batch, head, token and width, with each head repeated until there are `wanted`.
    let spread = |x: Array, own: usize, wanted: usize| {
        let x = split_heads(x.converted_to(cx, Type::F32)?, own)?;
        take(cx, x, 1, Array::from_fn(cx, &[wanted], |head| (head * own / wanted) as i64)?)
    };
    let (queries, keys) =
        (spread(queries, heads[0], count)?, spread(inputs.array(1)?, heads[1], heads[2])?);
    let values = spread(inputs.array(2)?, heads[2], heads[2])?;
    let decays = inputs
        .optional(4)?
        .map(|decay| apply(cx, "Exp", spread(decay, heads[2], heads[2])?))
        .transpose()?;
    let rates = inputs
        .optional(5)?
        .map(|rate| spread(rate.broadcast(&[batch, tokens, heads[2]])?, heads[2], heads[2]))
        .transpose()?;
    let (key_width, width) = (keys.shape()[3], values.shape()[3]);
    let state = past.map_or_else(
        || Array::scalar(cx, Type::F32, 0.0),
        |past| past.converted_to(cx, Type::F32),
    )?;
    let mut state = state.broadcast(&[batch, heads[2], key_width, width])?;

    let (mut results, mut history) = (Sequence::new(cx)?, Sequence::new(cx)?);
    for token in 0..tokens {
        cx.check_cancelled()?;
        let row = |x: &Array| x.clone().narrowed(2, token, 1);
        if let Some(decays) = &decays {
            state = mul(cx, state, row(decays).transposed())?;
        }
        let update = match &rates {
            Some(rates) => {
                mul(cx, sub(cx, row(&values), matmul(cx, row(&keys), state.clone())?)?, row(rates))?
            }
            None => row(&values),
        };
        state = add(cx, state, mul(cx, row(&keys).transposed(), update)?)?;
        let readers =
            row(&queries).reshaped(cx, &[batch, heads[2], count / heads[2], key_width])?;
        results.push(matmul(cx, readers, state.clone())?.reshaped(cx, &[batch, count * width])?)?;
        if keeps_history {
            history.push(state.clone())?;
        }
    }
    let by_token = |all: &Sequence, shape: &[usize]| match all.items() {
        [] => Array::new(cx, Type::F32, &[&[batch, 0], shape].concat()),
        items => stack(cx, items, 1),
    };
    let y = scaled(
        cx,
        by_token(&results, &[count * width])?,
        scale.map_or((key_width as f64).sqrt().recip(), f64::from),
    )?;
    let history = by_token(&history, &state.shape()[1..])?;
    Ok(outputs([
        y.converted_to(cx, ty)?,
        state.converted_to(cx, state_type)?,
        history.converted_to(cx, state_type)?,
    ]))
}
