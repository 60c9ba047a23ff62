//! ONNX Runtime's `GroupQueryAttention`: causal attention over a cache that each text fills to its own length.

use anyhow::ensure;

use super::binary::{add, mul, sub};
use super::gather::take;
use super::grouped_attention::Layer;
use super::join::{concat, stack};
use super::multi_head::{join_heads, split_heads};
use super::node::Node;
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::{Inputs, Kernel, Outputs, Value, outputs};

/// Queries that attend at once. It bounds the mask, and spares the early ones the keys that follow them.
const QUERIES: usize = 256;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if kind != "com.microsoft.GroupQueryAttention" {
        return Ok(None);
    }
    (11..node.operator.inputs.len())
        .try_for_each(|index| node.refuse_input(index, node.operator.input(index)))?;
    // Exports write either for "no".
    if node.int("smooth_softmax") != Some(-1) {
        node.require_default("smooth_softmax", 0)?;
    }
    let window = node.int("local_window_size").filter(|&size| size > 0);
    let attention = CachedAttention {
        layer: Layer {
            heads: [node.count("num_heads")?, node.count("kv_num_heads")?],
            scale: node.float("scale").filter(|&scale| scale != 0.0),
            cap: node.float("softcap").filter(|&cap| cap > 0.0).map(f64::from),
            window: [window.map(|size| size - 1), Some(0)],
            shown_stage: None,
        },
        rotates: node.flag("do_rotary", false),
        is_interleaved: node.flag("rotary_interleaved", false),
    };
    Ok(Some(Kernel::with_outputs(3, move |cx, inputs| attention.apply(cx, inputs))))
}

struct CachedAttention {
    layer: Layer,
    rotates: bool,
    /// Whether the pairs that rotate are neighbours, and not one from each half.
    is_interleaved: bool,
}

impl CachedAttention {
    /// After the result come the caches of keys and of values.
    fn apply(&self, cx: Context<'_>, mut inputs: Inputs<'_>) -> anyhow::Result<Outputs> {
        let [mut queries, mut keys, values] = self.by_heads(&mut inputs)?;
        let ([batch, _, tokens, _], caches) =
            (queries.dims()?, [inputs.optional(3)?, inputs.optional(4)?]);
        ensure!(batch > 0 && tokens > 0, "there are no queries in {queries}");
        let capacity = caches[0].as_ref().map_or(Ok([0; 4]), Array::dims)?[2];
        let (last_positions, total) = (inputs.array(5)?.to_ints()?, inputs.array(6)?.to_int()?);
        ensure!(last_positions.len() == batch, "it needs a length for each of {batch} texts");
        let cached = |&last: &i64| cached_length(last, [tokens, capacity], total);
        let cached = last_positions.iter().map(cached).collect::<anyhow::Result<Vec<_>>>()?;

        if self.rotates {
            let counted = |at: usize| (cached[at / tokens] + at % tokens) as i64;
            let positions = match inputs.optional(9)? {
                Some(given) => given.converted_to(cx, Type::I64)?.reshaped(cx, &[batch, tokens])?,
                None => Array::from_fn(cx, &[batch, tokens], counted)?,
            };
            let rows = |table: Array| {
                table.dims::<2>()?;
                anyhow::Ok(take(cx, table, 0, positions.clone())?.unsqueezed(1))
            };
            let angles = [rows(inputs.array(7)?)?, rows(inputs.array(8)?)?];
            (queries, keys) = (self.rotate(cx, queries, &angles)?, self.rotate(cx, keys, &angles)?);
        }

        let [old_keys, old_values] = caches;
        let length = capacity.max(total as usize);
        let (keys, values) = (
            extend(cx, old_keys, keys, &cached, length)?,
            extend(cx, old_values, values, &cached, length)?,
        );
        let (bias, mut texts) = (inputs.optional(10)?, Vec::new());
        for (text, &cached) in cached.iter().enumerate() {
            let own = |x: &Array| x.clone().narrowed(0, text.min(x.shape()[0] - 1), 1);
            let parts = [&queries, &keys, &values].map(own);
            texts.push(self.attend(cx, parts, bias.as_ref().map(own), cached)?);
        }
        Ok(outputs([join_heads(cx, concat(cx, &texts, 0)?)?, keys, values]))
    }

    /// The new queries, keys and values, which come apart or side by side in the first input.
    fn by_heads(&self, inputs: &mut Inputs<'_>) -> anyhow::Result<[Array; 3]> {
        let (first, [heads, shared]) = (inputs.array(0)?, self.layer.heads);
        let Some(keys) = inputs.optional(1)? else {
            let all = split_heads(first, heads + 2 * shared)?;
            let ranges = [(0, heads), (heads, shared), (heads + shared, shared)];
            return Ok(ranges.map(|(start, count)| all.clone().narrowed(1, start, count)));
        };
        Ok([
            split_heads(first, heads)?,
            split_heads(keys, shared)?,
            split_heads(inputs.array(2)?, shared)?,
        ])
    }

    /// Turns pairs of the first features of each head by the angles with these cosines and sines.
    fn rotate(&self, cx: Context<'_>, x: Array, [cos, sin]: &[Array; 2]) -> anyhow::Result<Array> {
        let ([batch, heads, tokens, width], [.., pairs]) = (x.dims()?, cos.dims::<4>()?);
        ensure!(2 * pairs <= width, "{pairs} angles are too many for {x}");
        let [first, second] = [0, 1].map(|side| match self.is_interleaved {
            true => x.clone().stepped(3, side, pairs, 2),
            false => x.clone().narrowed(3, side * pairs, pairs),
        });
        let times = |part: &Array, factor: &Array| mul(cx, part.clone(), factor.clone());
        let turned = [
            sub(cx, times(&first, cos)?, times(&second, sin)?)?,
            add(cx, times(&second, cos)?, times(&first, sin)?)?,
        ];
        let turned = stack(cx, &turned, if self.is_interleaved { 4 } else { 3 })?
            .reshaped(cx, &[batch, heads, tokens, 2 * pairs])?;
        if 2 * pairs == width {
            return Ok(turned);
        }
        concat(cx, &[turned, x.narrowed(3, 2 * pairs, width - 2 * pairs)], 3)
    }

    /// The result for one text, whose queries follow `cached` earlier tokens.
    fn attend(
        &self,
        cx: Context<'_>,
        [queries, keys, values]: [Array; 3],
        bias: Option<Array>,
        cached: usize,
    ) -> anyhow::Result<Array> {
        let (tokens, mut blocks) = (queries.shape()[2], Vec::new());
        if let Some(bias) = &bias {
            let [_, _, rows, columns] = bias.dims()?;
            ensure!(rows == tokens && columns >= cached + tokens, "the bias {bias} does not fit");
        }
        for first in (0..tokens).step_by(QUERIES) {
            cx.check_cancelled()?;
            let count = QUERIES.min(tokens - first);
            let seen = cached + first + count;
            let mut inputs = [
                Some(queries.clone().narrowed(2, first, count)),
                Some(keys.clone().narrowed(2, 0, seen)),
                Some(values.clone().narrowed(2, 0, seen)),
                bias.clone().map(|bias| bias.narrowed(2, first, count).narrowed(3, 0, seen)),
                None,
                None,
                Some(Array::from_slice(cx, &[1], &[seen as i64])?),
            ]
            .map(|input| input.map(Value::Tensor));
            blocks.push(self.layer.apply(cx, Inputs(&mut inputs))?.remove(0).into_array()?);
        }
        concat(cx, &blocks, 2)
    }
}

/// How many tokens a text has in a cache of `capacity`, if its `last` token is among the new `tokens`. A first prompt
/// has none, and may be padded.
fn cached_length(last: i64, [tokens, capacity]: [usize; 2], total: i64) -> anyhow::Result<usize> {
    let cached = if total == tokens as i64 { 0 } else { last.saturating_add(1 - tokens as i64) };
    match usize::try_from(cached) {
        Ok(cached) if cached <= capacity && (0..total).contains(&last) => Ok(cached),
        _ => Err(invalid_input(format!(
            "a text that ends at position {last} does not fit {tokens} new tokens, a cache of \
             {capacity} and a total length of {total}"
        ))),
    }
}

/// A cache of `length` positions: each text's `cached` ones from the `old` cache, its `new` ones, and then zeros.
fn extend(
    cx: Context<'_>,
    old: Option<Array>,
    new: Array,
    cached: &[usize],
    length: usize,
) -> anyhow::Result<Array> {
    let [batch, heads, tokens, width] = new.dims()?;
    let mut texts = Vec::new();
    for (text, &cached) in cached.iter().enumerate() {
        let mut parts = Vec::new();
        if let Some(old) = &old {
            let [old_batch, _, capacity, _] = old.dims()?;
            ensure!(old_batch == batch && cached <= capacity, "the cache {old} does not fit {new}");
            parts.push(old.clone().narrowed(0, text, 1).narrowed(2, 0, cached));
        }
        parts.push(new.clone().narrowed(0, text, 1));
        parts.push(Array::full(cx, new.ty(), &[1, heads, length - cached - tokens, width], 0.0)?);
        texts.push(concat(cx, &parts, 2)?);
    }
    concat(cx, &texts, 0)
}
