//! Operators that scale a tensor by its own statistics, or by stored ones.

use anyhow::ensure;
use rten_simd::SimdOp;
use rten_vecmath as vecmath;

use super::binary::{
    Arithmetic, Comparison, add, add_optional, comparison, div, mul, scaled, select, sub,
    with_scalar,
};
use super::join::pad;
use super::node::Node;
use super::reduce::{mean, norm, raised, sorted_axes, sum};
use super::unary::apply;
use crate::embedded::array::{Array, Shape, Type, update};
use crate::embedded::context::Context;
use crate::embedded::value::{Kernel, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let norm_of = |is_centred, default| {
        // Statistics are never computed in less than `f32`.
        node.ignore(&["stash_type"]);
        Norm { is_centred, epsilon: node.float("epsilon").unwrap_or(default) }
    };
    Ok(Some(match kind {
        "LayerNormalization" => layer(node, norm_of(true, 1e-5)),
        "RMSNormalization" | "SimplifiedLayerNormalization" => layer(node, norm_of(false, 1e-5)),
        "fanin.Normalization" => {
            let (norm, axes) =
                (norm_of(node.flag("centred", false), 0.0), node.ints("axes").unwrap_or_default());
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let axes = sorted_axes(&x, &axes)?;
                norm.apply(cx, x, &axes, inputs.optional(1)?, inputs.optional(2)?)
            })
        }
        "com.microsoft.SkipLayerNormalization" => skip_layer(node, norm_of(true, 1e-12)),
        "com.microsoft.SkipSimplifiedLayerNormalization" => skip_layer(node, norm_of(false, 1e-12)),
        "InstanceNormalization" | "GroupNormalization" => {
            let norm = norm_of(true, 1e-5);
            let groups =
                (kind == "GroupNormalization").then(|| node.count("num_groups")).transpose()?;
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let groups = groups.unwrap_or(x.shape()[x.axis(1)?]);
                by_groups(cx, x, groups, norm, [inputs.array(1)?, inputs.array(2)?])
            })
        }
        "BatchNormalization" => {
            node.ignore(&["momentum", "is_test"]);
            node.require_default("training_mode", 0).and(node.require_default("spatial", 1))?;
            let epsilon = node.float("epsilon").unwrap_or(1e-5);
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let [scale, bias, mean, variance] =
                    [1, 2, 3, 4].map(|index| inputs.array(index)?.converted_to(cx, x.ty()));
                let deviation = apply(
                    cx,
                    "Sqrt",
                    with_scalar(cx, Arithmetic::Add, variance?, epsilon.into())?,
                )?;
                by_channel(cx, x, [mean?, div(cx, scale?, deviation)?, bias?])
            })
        }
        "MeanVarianceNormalization" => {
            let (axes, epsilon) =
                (node.ints("axes").unwrap_or(vec![0, 2, 3]), node.float("epsilon").unwrap_or(1e-9));
            Kernel::unary(move |cx, x| {
                let axes = sorted_axes(&x, &axes)?;
                let (centre, variance) =
                    Norm { is_centred: true, epsilon: 0.0 }.statistics(cx, &x, &axes)?;
                let deviation =
                    with_scalar(cx, Arithmetic::Add, apply(cx, "Sqrt", variance)?, epsilon.into())?;
                div(cx, sub(cx, x, centre)?, deviation)
            })
        }
        "LpNormalization" => {
            let (axis, p) = (node.int("axis").unwrap_or(-1), node.int("p").unwrap_or(2));
            Kernel::unary(move |cx, x| {
                let (length, zero) =
                    (norm(cx, x.clone(), &[x.axis(axis)?], p)?, Array::scalar(cx, x.ty(), 0.0)?);
                let is_zero = comparison(cx, Comparison::Equal, length.clone(), zero.clone())?;
                select(cx, is_zero, zero, div(cx, x, length)?)
            })
        }
        "LRN" => local_response(node)?,
        _ => return Ok(None),
    }))
}

/// Division by the root of the mean square, after the mean is taken off if it `is_centred`.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub(super) is_centred: bool,
    pub(super) epsilon: f32,
}

impl Norm {
    /// Normalises over `axes`, and then scales and shifts by arrays that are broadcast.
    pub(super) fn apply(
        self,
        cx: Context<'_>,
        x: Array,
        axes: &[usize],
        scale: Option<Array>,
        bias: Option<Array>,
    ) -> anyhow::Result<Array> {
        let (ty, first) = (x.ty(), x.rank() - axes.len());
        let [scale, bias] = [scale, bias]
            .map(|own| own.map(|own| own.converted_to(cx, ty)?.contiguous(cx)).transpose());
        let (mut scale, mut bias) = (scale?, bias?);
        let normalised = if ty.stored() == Type::F32 && axes.first() == Some(&first) {
            // Those with a number for each element of a row are applied in the same pass.
            let row = &x.shape()[first..];
            let row_scale = scale.take_if(|scale| scale.shape() == row);
            let row_bias = bias.take_if(|bias| bias.shape() == row && scale.is_none());
            let [element_scale, element_bias] =
                [&row_scale, &row_bias].map(|own| own.as_ref().map(Array::elements).transpose());
            let (element_scale, element_bias, len) =
                (element_scale?, element_bias?, row.iter().product());
            update(cx, x, len, &|_, rows| {
                rows.chunks_mut(len)
                    .for_each(|row| self.apply_to_row(row, element_scale, element_bias))
            })?
        } else {
            let (centre, variance) = self.statistics(cx, &x, axes)?;
            div(cx, sub(cx, x, centre)?, apply(cx, "Sqrt", variance)?)?
        };
        let scaled = match scale {
            Some(scale) => mul(cx, normalised, scale)?,
            None => normalised,
        };
        add_optional(cx, scaled, bias)
    }

    fn apply_to_row(
        self,
        row: &mut [f32],
        element_scale: Option<&[f32]>,
        element_bias: Option<&[f32]>,
    ) {
        let len = row.len() as f32;
        let centre = if self.is_centred { vecmath::Sum::new(row).dispatch() / len } else { 0.0 };
        let variance = vecmath::SumSquareSub::new(row, centre).dispatch() / len;
        let scale = 1.0 / (variance + self.epsilon).sqrt();
        let options = vecmath::NormalizeOptions {
            pre_scale_bias: centre,
            scale,
            element_scale,
            bias: 0.0,
            element_bias,
        };
        vecmath::Normalize::new_mut(row, options).dispatch();
    }

    /// What is taken off, and the mean square of the rest with epsilon added.
    fn statistics(
        self,
        cx: Context<'_>,
        x: &Array,
        axes: &[usize],
    ) -> anyhow::Result<(Array, Array)> {
        let centre = if self.is_centred {
            mean(cx, x.clone(), axes)?
        } else {
            Array::scalar(cx, x.ty(), 0.0)?
        };
        let variance = mean(cx, raised(cx, sub(cx, x.clone(), centre.clone())?, 2.0)?, axes)?;
        Ok((centre, with_scalar(cx, Arithmetic::Add, variance, self.epsilon.into())?))
    }
}

/// After the result come the mean, if it is taken off, and the inverse of the deviation.
fn layer(node: &Node<'_>, norm: Norm) -> Kernel {
    let (axis, wants_statistics) = (node.int("axis").unwrap_or(-1), node.wants(1) || node.wants(2));
    let takes_scale_type = !norm.is_centred;
    Kernel::with_outputs(2 + usize::from(norm.is_centred), move |cx, mut inputs| {
        let (x, scale) = (inputs.array(0)?, inputs.array(1)?);
        let axes: Shape = (x.axis(axis)?..x.rank()).collect();
        let mut statistics = Vec::new();
        if wants_statistics {
            let (centre, variance) = norm.statistics(cx, &x, &axes)?;
            statistics.extend(norm.is_centred.then_some(centre.converted_to(cx, Type::F32)?));
            statistics.push(raised(cx, variance, -0.5)?.converted_to(cx, Type::F32)?);
        }
        let ty = if takes_scale_type { scale.ty() } else { x.ty() };
        let y = norm.apply(cx, x, &axes, Some(scale), inputs.optional(2)?)?.converted_to(cx, ty)?;
        Ok(outputs([y].into_iter().chain(statistics)))
    })
}

/// Normalises the sum of its first two inputs and a bias. The fourth output is that sum.
fn skip_layer(node: &Node<'_>, norm: Norm) -> Kernel {
    let wants_more = (1..4).any(|output| node.wants(output));
    let wants_statistics = node.wants(1) || node.wants(2);
    Kernel::with_outputs(4, move |cx, mut inputs| {
        let (shift, bias) = if norm.is_centred {
            (inputs.optional(3)?, inputs.optional(4)?)
        } else {
            (None, inputs.optional(3)?)
        };
        let total = add_optional(cx, add(cx, inputs.array(0)?, inputs.array(1)?)?, bias)?;
        let axes = [total.axis(-1)?];
        let mut more = vec![total.clone(); if wants_more { 3 } else { 0 }];
        if wants_statistics {
            let (centre, variance) = norm.statistics(cx, &total, &axes)?;
            more[0] = centre.broadcast(variance.shape())?.converted_to(cx, Type::F32)?;
            more[1] = raised(cx, variance, -0.5)?.converted_to(cx, Type::F32)?;
        }
        Ok(outputs(
            [norm.apply(cx, total, &axes, inputs.optional(2)?, shift)?].into_iter().chain(more),
        ))
    })
}

/// Normalises each group of channels. The scale and the bias have a number for each channel, or for each group.
fn by_groups(
    cx: Context<'_>,
    x: Array,
    groups: usize,
    norm: Norm,
    [scale, bias]: [Array; 2],
) -> anyhow::Result<Array> {
    if x.is_empty() {
        return Ok(x);
    }
    let (shape, [parts]) = (Shape::from(x.shape()), scale.dims()?);
    let (batch, channels, len) = (shape[0], shape[x.axis(1)?], x.len() / shape[0]);
    ensure!(
        channels % groups == 0 && [channels, groups].contains(&parts),
        "{scale} and {groups} groups do not fit {x}"
    );
    let normalised =
        norm.apply(cx, x.reshaped(cx, &[batch, groups, len / groups])?, &[2], None, None)?;
    let zero = Array::full(cx, scale.ty(), &[parts], 0.0)?;
    by_channel(cx, normalised.reshaped(cx, &[batch, parts, len / parts])?, [zero, scale, bias])?
        .reshaped(cx, &shape)
}

/// `(x - centre) * scale + bias`, with a number of each for each channel.
fn by_channel(cx: Context<'_>, x: Array, terms: [Array; 3]) -> anyhow::Result<Array> {
    let channels = x.shape().get(1).copied().unwrap_or(1);
    ensure!(
        terms.iter().all(|term| term.shape() == [channels]),
        "expected {channels} numbers for each term of {x}"
    );
    if x.ty() == Type::F64 {
        let [centre, scale, bias] =
            terms.map(|term| term.with_trailing_axes(x.rank().saturating_sub(1)));
        return add(cx, mul(cx, sub(cx, x, centre)?, scale)?, bias);
    }
    let [centre, scale, bias] = terms.map(|term| term.contiguous(cx));
    let (centre, scale, bias, len) = (centre?, scale?, bias?, x.shape().iter().skip(2).product());
    let (centre, scale, bias) =
        (centre.elements::<f32>()?, scale.elements::<f32>()?, bias.elements::<f32>()?);
    update::<f32>(cx, x, len, &|start, planes| {
        for (at, plane) in (start / len..).zip(planes.chunks_mut(len)) {
            let (centre, scale, bias) =
                (centre[at % channels], scale[at % channels], bias[at % channels]);
            plane.iter_mut().for_each(|x| *x = (*x - centre) * scale + bias);
        }
    })
}

fn local_response(node: &Node<'_>) -> anyhow::Result<Kernel> {
    let [alpha, beta, bias] = [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)]
        .map(|(name, default)| f64::from(node.float(name).unwrap_or(default)));
    let size = node.count("size")?;
    Ok(Kernel::unary(move |cx, x| {
        let (channels, rank, zero) =
            (x.shape()[x.axis(1)?], x.rank(), Array::scalar(cx, x.ty(), 0.0)?);
        let squares = pad(
            cx,
            raised(cx, x.clone(), 2.0)?,
            1,
            [(size as i64 - 1) / 2, size as i64 / 2],
            &zero,
        )?;
        let nearby =
            sum(cx, squares.windows(1, [channels, 1], [size, 1])?, &[rank])?.squeezed(rank);
        let base =
            with_scalar(cx, Arithmetic::Add, scaled(cx, nearby, alpha / size as f64)?, bias)?;
        div(cx, x, raised(cx, base, beta)?)
    }))
}
