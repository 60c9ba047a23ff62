//! The standard operator `Attention`, in which several heads of queries may share their keys and values.

use anyhow::ensure;

use super::attention::Attention;
use super::binary::Arithmetic::Add;
use super::binary::{Comparison, add, add_optional, comparison, scaled, select, sub, with_scalar};
use super::generate::counting;
use super::join::pad;
use super::matmul::matmul;
use super::multi_head::{after_past, join_heads, split_heads};
use super::node::Node;
use super::reduce::max;
use super::softmax::softmax;
use super::unary::{apply, test};
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::value::{Inputs, Kernel, Outputs, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if kind != "Attention" {
        return Ok(None);
    }
    // The softmax is never computed in less than `f32`.
    node.ignore(&["softmax_precision"]);
    let window = |name| node.int(name).filter(|&size| size >= 0);
    let (stage, right) =
        (node.int("qk_matmul_output_mode").unwrap_or(0), window("right_window_size"));
    let layer = Layer {
        heads: ["q_num_heads", "kv_num_heads"].map(|name| node.int(name).unwrap_or(0) as usize),
        scale: node.float("scale"),
        cap: node.float("softcap").filter(|&cap| cap > 0.0).map(f64::from),
        window: [
            window("left_window_size"),
            if node.flag("is_causal", false) { Some(0) } else { right },
        ],
        shown_stage: node.wants(3).then_some(stage as usize),
    };
    ensure!((0..4).contains(&stage), "there is no qk_matmul_output_mode {stage}");
    Ok(Some(Kernel::with_outputs(4, move |cx, inputs| layer.apply(cx, inputs))))
}

pub(super) struct Layer {
    /// Of the queries, and of the keys and values.
    pub(super) heads: [usize; 2],
    pub(super) scale: Option<f32>,
    /// Scores are squashed to lie within this.
    pub(super) cap: Option<f64>,
    /// How far before and after its own position a query sees.
    pub(super) window: [Option<i64>; 2],
    /// Which scores are the fourth output: the scaled ones, the capped ones, the masked ones, or their softmax.
    pub(super) shown_stage: Option<usize>,
}

impl Layer {
    /// After the result come all the keys, all the values, and the scores.
    pub(super) fn apply(&self, cx: Context<'_>, mut inputs: Inputs<'_>) -> anyhow::Result<Outputs> {
        let queries = inputs.array(0)?;
        let (ty, is_joined) = (queries.ty(), queries.rank() == 3);
        let by_head = |x: Array, heads| if is_joined { split_heads(x, heads) } else { Ok(x) };
        let (queries, new_keys) =
            (by_head(queries, self.heads[0])?, by_head(inputs.array(1)?, self.heads[1])?);
        let ([batch, heads, tokens, width], [_, shared, added, _]) =
            (queries.dims()?, new_keys.dims()?);
        let keys = after_past(cx, inputs.optional(4)?, new_keys)?;
        let values =
            after_past(cx, inputs.optional(5)?, by_head(inputs.array(2)?, self.heads[1])?)?;
        let (total, [.., value_width]) = (keys.shape()[2], values.dims::<4>()?);
        ensure!(shared > 0 && heads.is_multiple_of(shared), "{heads} heads cannot share {shared}");

        let lengths = inputs.optional(6)?.map(|lengths| lengths.with_trailing_axes(4));
        let mask =
            self.mask(cx, inputs.optional(3)?, lengths, ty, [tokens, total - added, total])?;
        // The heads that share keys get an axis of their own, which the keys are broadcast over.
        let grouped = |x: Array, last| {
            let each = heads / shared;
            anyhow::Ok(
                x.broadcast(&[batch, heads, tokens, last])?
                    .windows(1, [shared, each], [each, 1])?
                    .moved(4, 2),
            )
        };
        // A query that may see no key gives zeros.
        let is_blind = mask.clone().map(|mask| {
            let last = mask.rank() - 1;
            grouped(test(cx, &max(cx, mask, &[last])?, |best| best == f64::NEG_INFINITY)?, 1)
        });
        let is_blind = is_blind.transpose()?;
        let unless_blind = |x: Array| match &is_blind {
            Some(is_blind) => select(cx, is_blind.clone(), Array::scalar(cx, ty, 0.0)?, x),
            None => Ok(x),
        };
        let attention = Attention {
            queries: grouped(queries, width)?,
            keys: keys.clone().unsqueezed(2).transposed(),
            values: values.clone().unsqueezed(2).converted_to(cx, ty)?,
            mask: mask.map(|mask| grouped(mask, total)).transpose()?,
            scale: self.scale.unwrap_or_else(|| (width as f32).sqrt().recip()),
            zeroes_nan: false,
        };

        let (y, scores) = if self.cap.is_none() && self.shown_stage.is_none() {
            (unless_blind(attention.compute(cx)?)?, None)
        } else {
            let Attention { queries, keys, values, mask, scale, .. } = attention;
            let (mut scores, mut shown) = (matmul(cx, queries, keys)?, None);
            for stage in 0..4 {
                scores = match (stage, self.cap) {
                    (0, _) => scaled(cx, scores, scale.into())?,
                    (1, Some(cap)) => {
                        scaled(cx, apply(cx, "Tanh", scaled(cx, scores, cap.recip())?)?, cap)?
                    }
                    (1, None) => scores,
                    (2, _) => add_optional(cx, scores, mask.clone())?,
                    _ => unless_blind(softmax(cx, scores, 4)?)?,
                };
                if self.shown_stage == Some(stage) {
                    shown = Some(scores.clone().reshaped(cx, &[batch, heads, tokens, total])?);
                }
            }
            (matmul(cx, scores, values)?, shown)
        };
        let y = y.reshaped(cx, &[batch, heads, tokens, value_width])?;
        Ok(outputs(
            [if is_joined { join_heads(cx, y)? } else { y }, keys, values]
                .into_iter()
                .chain(scores),
        ))
    }

    /// What is added to the scores, from the `given` mask, the window, and how many keys each text has.
    fn mask(
        &self,
        cx: Context<'_>,
        given: Option<Array>,
        lengths: Option<Array>,
        ty: Type,
        [tokens, past, total]: [usize; 3],
    ) -> anyhow::Result<Option<Array>> {
        let (zero, never) =
            (Array::scalar(cx, ty, 0.0)?, Array::scalar(cx, ty, f64::NEG_INFINITY)?);
        let mut mask = match given {
            Some(given) => {
                let given = if given.ty() == Type::Bool {
                    select(cx, given, zero.clone(), never.clone())?
                } else {
                    given.converted_to(cx, ty)?
                };
                let given = given.with_trailing_axes(1);
                let (last, covered) = (given.rank() - 1, given.shape()[given.rank() - 1]);
                Some(pad(cx, given, last, [0, total.saturating_sub(covered) as i64], &never)?)
            }
            None => None,
        };
        let mut see_only = |op, a, b| {
            mask = Some(add_optional(
                cx,
                select(cx, comparison(cx, op, a, b)?, zero.clone(), never.clone())?,
                mask.take(),
            )?);
            anyhow::Ok(())
        };
        let (keys, queries) = (counting(cx, total)?, counting(cx, tokens)?.unsqueezed(1));
        let positions = match lengths {
            Some(lengths) => {
                see_only(Comparison::Less, keys.clone(), lengths.clone())?;
                add(cx, queries, with_scalar(cx, Add, lengths, -(tokens as f64))?)?
            }
            None => with_scalar(cx, Add, queries, past as f64)?,
        };
        let reach = |size: i64| Array::from_slice(cx, &[], &[size.min(i32::MAX.into())]);
        if let Some(before) = self.window[0] {
            see_only(
                Comparison::LessOrEqual,
                sub(cx, positions.clone(), reach(before)?)?,
                keys.clone(),
            )?;
        }
        if let Some(after) = self.window[1] {
            see_only(Comparison::LessOrEqual, keys, add(cx, positions, reach(after)?)?)?;
        }
        Ok(mask)
    }
}
