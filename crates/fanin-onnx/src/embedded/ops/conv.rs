//! Convolutions of floats. rten computes those of `f32` over one or two axes.

use anyhow::ensure;
use rten::BufferPool;
use rten::ops::{self, Padding};
use rten_tensor::{NdTensorView, TensorView};

use super::binary::add_optional;
use super::delegate::{by_rten, view};
use super::matmul::{PIECE, in_pieces, matmul};
use super::node::Node;
use super::unary::{Function, clip_to, function};
use super::window::{AutoPad, Span, Window, patches, sizes};
use crate::embedded::array::{Array, Shape, Type};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Conv" => {
            let conv = Conv::read(node)?;
            Kernel::new(move |cx, mut inputs| {
                conv.apply(cx, inputs.array(0)?, inputs.array(1)?, inputs.optional(2)?)
            })
        }
        "com.microsoft.FusedConv" => {
            let (conv, activation) = (Conv::read(node)?, activation(node)?);
            Kernel::new(move |cx, mut inputs| {
                let y = conv.apply(cx, inputs.array(0)?, inputs.array(1)?, inputs.optional(2)?)?;
                activation(cx, add_optional(cx, y, inputs.optional(3)?)?)
            })
        }
        "ConvTranspose" => {
            node.require_f32(0)?;
            if node.input_rank(1).is_some_and(|rank| rank > 4) {
                unsupported!("over more than two axes");
            }
            let transposed = Transposed {
                conv: Conv::read(node)?,
                output_padding: sizes(node, "output_padding", 0)?,
                output_shape: sizes(node, "output_shape", 0)?,
            };
            Kernel::new(move |cx, mut inputs| {
                transposed.apply(cx, inputs.array(0)?, inputs.array(1)?, inputs.optional(2)?)
            })
        }
        _ => return Ok(None),
    }))
}

fn activation(node: &Node<'_>) -> anyhow::Result<Function> {
    let (kind, parameters) =
        (node.text("activation"), node.floats("activation_params").unwrap_or_default());
    Ok(match (kind, &parameters[..]) {
        (None, _) => Box::new(|_, x| Ok(x)),
        (Some("Clip"), &[low, high]) => Box::new(move |cx, x| clip_to(cx, x, [low, high])),
        (Some(kind), _) => {
            match function(kind, &mut |name| parameters.get(usize::from(name != "alpha")).copied())
            {
                Some(known) => known,
                None => unsupported!("with the activation {kind:?}"),
            }
        }
    })
}

pub(super) struct Conv {
    window: Window,
    pub(super) groups: usize,
}

impl Conv {
    pub(super) fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        let groups = node.count_or("group", 1)?;
        Ok(Self { window: Window::read(node)?, groups })
    }

    /// Where the window goes, and the shape of the result, for weights of shape `w`.
    pub(super) fn geometry(&self, x: &Array, w: &[usize]) -> anyhow::Result<(Vec<Span>, Shape)> {
        let spans = self.window.spans(x, w.get(2..).unwrap_or_default())?;
        let fits =
            w[1].checked_mul(self.groups) == Some(x.shape()[1]) && w[0].is_multiple_of(self.groups);
        ensure!(fits, "weights of shape {w:?} in {} groups do not fit {x}", self.groups);
        let shape =
            [x.shape()[0], w[0]].into_iter().chain(spans.iter().map(|span| span.count)).collect();
        Ok((spans, shape))
    }

    pub(super) fn apply(
        &self,
        cx: Context<'_>,
        x: Array,
        w: Array,
        bias: Option<Array>,
    ) -> anyhow::Result<Array> {
        let (spans, shape) = self.geometry(&x, w.shape())?;
        if x.ty() != Type::F64
            && spans.len() <= 2
            && !(x.is_empty() || w.is_empty() || shape.contains(&0))
        {
            let positions = shape[2..].iter().product();
            // Its offsets of the patches, and a packed copy of the weights.
            let scratch = 2 * shape[0] * positions + 2 * w.len();
            let sizes = Sizes { result: &shape, positions, scratch };
            return through_rten(cx, [x, w], bias, sizes, |pool, x, w, bias| {
                let (padding, strides, dilations) = for_rten(&spans);
                Ok(ops::conv(pool, x, w, bias, padding, self.groups, &strides, &dilations)?)
            });
        }
        let (axes, zero) = (spans.len(), Array::scalar(cx, x.ty(), 0.0)?);
        let (depth, positions) = (w.shape()[1..].iter().product(), shape[2..].iter().product());
        let order: Shape = (0..2).chain(2 + axes..2 + 2 * axes).chain(2..2 + axes).collect();
        let columns = patches(cx, x, 2, &spans, &zero)?
            .permuted(&order)
            .reshaped(cx, &[shape[0], self.groups, depth, positions])?;
        let y =
            matmul(cx, w.reshaped(cx, &[self.groups, shape[1] / self.groups, depth])?, columns)?
                .reshaped(cx, &shape)?;
        add_optional(cx, y, bias.map(|bias| bias.with_trailing_axes(1 + axes)))
    }
}

struct Transposed {
    conv: Conv,
    output_padding: Vec<usize>,
    output_shape: Vec<usize>,
}

impl Transposed {
    fn apply(
        &self,
        cx: Context<'_>,
        x: Array,
        w: Array,
        bias: Option<Array>,
    ) -> anyhow::Result<Array> {
        let Conv { window, groups } = &self.conv;
        let mut spans = window.settings(&x, w.shape().get(2..).unwrap_or_default())?;
        if spans.len() > 2 {
            unsupported!("over more than two axes");
        }
        ensure!(
            w.shape()[0] == x.shape()[1] && !x.shape()[2..].contains(&0),
            "the weights {w} do not fit {x}"
        );
        // The shape may be given with the batch and the channels.
        let given = &self.output_shape[self.output_shape.len().saturating_sub(spans.len())..];
        let mut extra = Vec::new();
        for (axis, (span, &extent)) in spans.iter_mut().zip(&x.shape()[2..]).enumerate() {
            let written = (extent - 1).saturating_mul(span.stride).saturating_add(span.reach());
            let full = written.saturating_add(self.output_padding.get(axis).copied().unwrap_or(0));
            if let Some(&wanted) = given.get(axis) {
                (span.count, span.pads) =
                    (wanted, window.auto_pad.share(full.saturating_sub(wanted)));
            } else if matches!(window.auto_pad, AutoPad::SameUpper | AutoPad::SameLower) {
                span.count = extent.saturating_mul(span.stride);
                // The standard and ONNX Runtime give results of different sizes here.
                let Some(total) = full.checked_sub(span.count) else {
                    unsupported!("with auto_pad and a kernel below its stride")
                };
                span.pads = window.auto_pad.share(total);
            } else {
                span.count = full.saturating_sub(span.pads[0] + span.pads[1]);
            }
            extra.push(
                span.count.saturating_add(span.pads[0] + span.pads[1]).saturating_sub(written),
            );
        }

        let shape: Shape = [x.shape()[0], w.shape()[1].saturating_mul(*groups)]
            .into_iter()
            .chain(spans.iter().map(|span| span.count))
            .collect();
        if x.is_empty() || shape.contains(&0) {
            let bias = bias.map(|bias| bias.with_trailing_axes(shape.len() - 1));
            return add_optional(cx, Array::full(cx, x.ty(), &shape, 0.0)?, bias);
        }
        // What each position of one image gives to each element of its window.
        let positions = x.shape()[2..].iter().product();
        let scratch = (w.len() / w.shape()[0]).saturating_mul(positions);
        let sizes = Sizes { result: &shape, positions, scratch };
        through_rten(cx, [x, w], bias, sizes, |pool, x, w, bias| {
            let (padding, strides, dilations) = for_rten(&spans);
            Ok(ops::conv_transpose(
                pool,
                x,
                w,
                bias,
                padding,
                *groups,
                &strides,
                &dilations,
                Some(&extra),
            )?)
        })
    }
}

fn for_rten(spans: &[Span]) -> (Padding, Shape, Shape) {
    let pads =
        [0, 1].iter().flat_map(|&side| spans.iter().map(move |span| span.pads[side])).collect();
    (
        Padding::Fixed(pads),
        spans.iter().map(|span| span.stride).collect(),
        spans.iter().map(|span| span.dilation).collect(),
    )
}

struct Sizes<'a> {
    result: &'a [usize],
    /// How often each weight is used for one image.
    positions: usize,
    /// How many floats rten allocates for itself.
    scratch: usize,
}

/// Lets rten write its result to the arena's memory. A large batch goes in pieces, so that it can be cancelled.
fn through_rten(
    cx: Context<'_>,
    [x, w]: [Array; 2],
    bias: Option<Array>,
    Sizes { result, positions, scratch }: Sizes<'_>,
    compute: impl Fn(
        &BufferPool,
        TensorView<'_>,
        TensorView<'_>,
        Option<NdTensorView<'_, f32, 1>>,
    ) -> anyhow::Result<rten_tensor::Tensor>,
) -> anyhow::Result<Array> {
    let (w, bias) = (w.contiguous(cx)?, bias.map(|bias| bias.contiguous(cx)).transpose()?);
    let bias = bias
        .as_ref()
        .map(|bias| anyhow::Ok(NdTensorView::from_data(bias.dims()?, bias.elements()?)))
        .transpose()?;
    let images = (PIECE / w.len().max(1) / positions).max(rayon::current_num_threads());
    in_pieces(cx, x, images, |x| {
        let (ty, pool, mut shape) = (x.ty(), BufferPool::new(), Shape::from(result));
        shape[0] = x.shape()[0];
        let (memory, mut charge) = Array::new(cx, ty, &shape)?.into_vec::<f32>(cx)?;
        charge.grow((scratch as u64).saturating_mul(size_of::<f32>() as u64))?;
        pool.add(memory);
        let x = x.contiguous(cx)?;
        let (x, w) = (view(&x)?, view(&w)?);
        let y = by_rten(|| compute(&pool, x, w, bias))?;
        drop(charge);
        Ok(Array::from_vec(cx, &shape, y.into_data())?.typed(ty))
    })
}
