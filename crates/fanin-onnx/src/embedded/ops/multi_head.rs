//! Attention with several heads, as ONNX Runtime's optimiser fuses it.

use anyhow::{bail, ensure};

use super::attention::Attention;
use super::binary::{Bitwise, Comparison, add, add_optional, bitwise, comparison, select};
use super::generate::{counting, matrix_mask};
use super::join::{concat, stack};
use super::layout::{extents, split};
use super::matmul::Weights;
use super::matmul_int::IntWeights;
use super::node::Node;
use super::quantized::{product_step, quantized, rescale};
use crate::embedded::array::{Array, Shape, Type};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::value::{Kernel, Outputs, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "com.microsoft.Attention" => {
            node.refuse_input(6, "past_sequence_length")?;
            let (layer, weights) = (SelfAttention::read(node)?, Weights::read(node, 1, false)?);
            Kernel::with_outputs(2, move |cx, mut inputs| {
                let (x, bias) = (inputs.array(0)?, inputs.optional(2)?);
                let projected = weights.factor(&mut inputs)?.apply(cx, x, 1.0, bias)?;
                let masks = Masks { padding: inputs.optional(3)?, bias: inputs.optional(5)? };
                layer.apply(cx, projected, masks, inputs.optional(4)?)
            })
        }
        "com.microsoft.QAttention" => {
            let layer = SelfAttention::read(node)?;
            let weights = IntWeights::read(node, [1, 7], false)?;
            Kernel::with_outputs(2, move |cx, mut inputs| {
                let sums = weights.apply(cx, quantized(cx, &mut inputs, [0, 6])?, &mut inputs)?;
                let (step, bias) =
                    (product_step(cx, inputs.array(3)?, inputs.array(4)?)?, inputs.array(2)?);
                let projected =
                    add(cx, rescale(cx, sums, step)?.converted_to(cx, bias.ty())?, bias)?;
                let masks = Masks { padding: inputs.optional(5)?, bias: None };
                layer.apply(cx, projected, masks, inputs.optional(8)?)
            })
        }
        "com.microsoft.MultiHeadAttention" => multi_head(node)?,
        _ => return Ok(None),
    }))
}

/// Its queries, keys and values are projected already. After the result come all the keys and the values.
fn multi_head(node: &Node<'_>) -> anyhow::Result<Kernel> {
    node.refuse_input(8, "past_sequence_length").and(node.refuse_input(9, "cache_indirection"))?;
    let heads = Heads::read(node)?;
    Ok(Kernel::with_outputs(3, move |cx, mut inputs| {
        let (queries, bias) = (inputs.array(0)?, inputs.optional(3)?);
        let parts = match (queries.rank(), inputs.optional(1)?, inputs.optional(2)?) {
            (3, Some(keys), Some(values)) => [queries, keys, values],
            (5, None, None) if queries.shape()[3] == 3 => {
                [0, 1, 2].map(|part| queries.at(3, part).moved(2, 1))
            }
            _ => unsupported!("with keys and values packed together"),
        };
        // Those of four axes are split into heads already. Keys and values that are so come from a cache, with their bias.
        let (is_packed, mut start) = (parts[0].rank() == 4, 0);
        let [queries, keys, values] = parts.map(|part| {
            let is_cached = part.rank() == 4 && !is_packed;
            let part = if part.rank() == 4 { part } else { split_heads(part, heads.count)? };
            let Some(bias) = bias.clone().filter(|_| !is_cached) else { return Ok(part) };
            let (width, [all]) = (heads.count * part.shape()[3], bias.dims()?);
            ensure!(start + width <= all, "the bias {bias} is too short");
            start += width;
            let own = bias
                .narrowed(0, start - width, width)
                .reshaped(cx, &[heads.count, 1, part.shape()[3]])?;
            add(cx, part, own)
        });
        let keys = after_past(cx, inputs.optional(6)?, keys?)?;
        let values = after_past(cx, inputs.optional(7)?, values?)?;
        let masks = Masks { padding: inputs.optional(4)?, bias: inputs.optional(5)? };
        Ok(outputs([
            heads.attend(cx, [queries?, keys.clone(), values.clone()], masks)?,
            keys,
            values,
        ]))
    }))
}

/// Attention among the tokens of each text, from their queries, keys and values side by side.
struct SelfAttention {
    heads: Heads,
    /// The widths of the three, if they differ.
    widths: Option<Shape>,
    wants_cache: bool,
}

impl SelfAttention {
    fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        node.require_default("do_rotary", 0)?;
        node.require_default("past_present_share_buffer", 0)?;
        node.ignore(&["rotary_embedding_dim"]);
        let widths = node.ints("qkv_hidden_sizes").filter(|widths| !widths.is_empty());
        let widths = widths.as_deref().map(extents).transpose()?;
        Ok(Self { heads: Heads::read(node)?, widths, wants_cache: node.wants(1) })
    }

    /// The second output is the cache: the keys and the values, with those of the `past` first.
    fn apply(
        &self,
        cx: Context<'_>,
        projected: Array,
        masks: Masks,
        past: Option<Array>,
    ) -> anyhow::Result<Outputs> {
        let even = [projected.dims::<3>()?[2] / 3; 3];
        let widths = self.widths.as_deref().unwrap_or(&even);
        let parts = split(&projected, 2, widths)?.map(|part| split_heads(part, self.heads.count));
        let Ok([queries, keys, values]) =
            <[_; 3]>::try_from(parts.collect::<anyhow::Result<Vec<_>>>()?)
        else {
            bail!("expected three widths, got {widths:?}");
        };
        if let Some(past) = past.as_ref().filter(|past| past.shape().first() != Some(&2)) {
            bail!("expected past keys and values, got {past}");
        }
        let keys = after_past(cx, past.as_ref().map(|past| past.at(0, 0)), keys)?;
        let values = after_past(cx, past.as_ref().map(|past| past.at(0, 1)), values)?;
        let cache =
            self.wants_cache.then(|| stack(cx, &[keys.clone(), values.clone()], 0)).transpose()?;
        Ok(outputs(
            [self.heads.attend(cx, [queries, keys, values], masks)?].into_iter().chain(cache),
        ))
    }
}

/// From batch, token and width to batch, head, token and the head's width.
pub(super) fn split_heads(x: Array, heads: usize) -> anyhow::Result<Array> {
    let [_, _, width] = x.dims()?;
    ensure!(heads > 0 && width.is_multiple_of(heads), "{x} does not make {heads} heads");
    let each = width / heads;
    Ok(x.windows(2, [heads, each], [each, 1])?.moved(2, 1))
}

pub(super) fn join_heads(cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
    let [batch, heads, tokens, width] = x.dims()?;
    x.moved(1, 2).reshaped(cx, &[batch, tokens, heads * width])
}

/// The keys or values of a cache, and then the `new` ones.
pub(super) fn after_past(
    cx: Context<'_>,
    past: Option<Array>,
    new: Array,
) -> anyhow::Result<Array> {
    match past {
        Some(past) => concat(cx, &[past, new], 2),
        None => Ok(new),
    }
}

struct Masks {
    /// Says which keys are tokens, as [`seen_keys`] reads it.
    padding: Option<Array>,
    /// Is added to the scores.
    bias: Option<Array>,
}

/// The attributes that all these operators have.
struct Heads {
    count: usize,
    scale: Option<f32>,
    is_causal: bool,
    /// What is added to the score of a key that is padding.
    penalty: f32,
}

impl Heads {
    fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            count: node.count("num_heads")?,
            scale: node.float("scale").filter(|&scale| scale != 0.0),
            is_causal: node.flag("unidirectional", false),
            penalty: node.float("mask_filter_value").unwrap_or(-10000.0),
        })
    }

    /// The three are split into heads, and the result is joined again.
    fn attend(
        &self,
        cx: Context<'_>,
        [queries, keys, values]: [Array; 3],
        masks: Masks,
    ) -> anyhow::Result<Array> {
        let ([batch, _, tokens, width], [_, _, total, _], ty) =
            (queries.dims()?, keys.dims()?, queries.ty());
        let penalize = |is_seen: Array, penalty: f32| {
            select(cx, is_seen, Array::scalar(cx, ty, 0.0)?, Array::scalar(cx, ty, penalty.into())?)
        };
        let mut mask = masks.bias;
        if let Some(padding) = masks.padding {
            mask = Some(add_optional(
                cx,
                penalize(seen_keys(cx, padding, batch, total)?, self.penalty)?,
                mask,
            )?);
        }
        if self.is_causal {
            let is_earlier =
                matrix_mask(cx, [tokens, total], |ahead| ahead <= total as i64 - tokens as i64)?;
            mask = Some(add_optional(cx, penalize(is_earlier, f32::MIN)?, mask)?);
        }
        let scale = self.scale.unwrap_or_else(|| (width as f32).sqrt().recip());
        let y =
            Attention { queries, keys: keys.transposed(), values, mask, scale, zeroes_nan: false }
                .compute(cx)?;
        join_heads(cx, y)
    }
}

/// Which keys may be attended to, in a shape that is broadcast over batch, heads, queries and keys.
///
/// The mask has a flag for each key, or for each query and key; or the end of each text, and then perhaps its start.
fn seen_keys(cx: Context<'_>, mask: Array, batch: usize, keys: usize) -> anyhow::Result<Array> {
    let mask = mask.converted_to(cx, Type::I64)?;
    let bounds = |half: usize| mask.clone().narrowed(0, half * batch, batch).with_trailing_axes(4);
    let before_end = || comparison(cx, Comparison::Less, counting(cx, keys)?, bounds(0));
    let is_set =
        |flags: Array| comparison(cx, Comparison::Less, Array::scalar(cx, Type::I64, 0.0)?, flags);
    match *mask.shape() {
        [len] if len == batch => before_end(),
        [len] if len == 2 * batch => {
            let from_start =
                comparison(cx, Comparison::LessOrEqual, bounds(1), counting(cx, keys)?)?;
            bitwise(cx, Bitwise::And, from_start, before_end()?)
        }
        [_, _] => is_set(mask.unsqueezed(1).unsqueezed(1)),
        [_, _, _] => is_set(mask.unsqueezed(1)),
        _ => bail!("the mask {mask} does not fit a batch of {batch}"),
    }
}
