//! How the window of a convolution or a pooling slides over its input.

use anyhow::{Context as _, ensure};

use super::join::pad;
use super::node::Node;
use crate::embedded::array::Array;
use crate::embedded::context::Context;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Explicit,
    Valid,
    /// An odd element of padding goes last.
    SameUpper,
    SameLower,
}

impl AutoPad {
    pub(super) fn share(self, total: usize) -> [usize; 2] {
        let (less, more) = (total / 2, total.div_ceil(2));
        if self == Self::SameUpper { [less, more] } else { [more, less] }
    }
}

/// The attributes that those operators share. An empty list has its default for every axis.
pub(super) struct Window {
    pub(super) kernel: Vec<usize>,
    pub(super) auto_pad: AutoPad,
    strides: Vec<usize>,
    pub(super) dilations: Vec<usize>,
    pads: Vec<usize>,
    pub(super) rounds_up: bool,
}

/// The window along one axis.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) size: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) pads: [usize; 2],
    /// How many positions it takes.
    pub(super) count: usize,
}

impl Span {
    /// From its first element to its last.
    pub(super) fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// `x` with `filler` wherever a window lies outside it.
    pub(super) fn pad(
        &self,
        cx: Context<'_>,
        x: Array,
        axis: usize,
        filler: &Array,
    ) -> anyhow::Result<Array> {
        let needed = self.count.saturating_sub(1) * self.stride + self.reach();
        let after = needed.saturating_sub(self.pads[0] + x.shape()[axis]);
        pad(cx, x, axis, [self.pads[0] as i64, after as i64], filler)
    }
}

/// A list attribute whose numbers are at least `least`, and small enough that their products fit.
pub(super) fn sizes(node: &Node<'_>, name: &str, least: i32) -> anyhow::Result<Vec<usize>> {
    let numbers = node.ints(name).unwrap_or_default();
    let size = |&number: &i64| {
        i32::try_from(number).ok().filter(|&size| size >= least).map(|size| size as usize)
    };
    numbers
        .iter()
        .map(size)
        .collect::<Option<_>>()
        .with_context(|| format!("{name} = {numbers:?} is out of range"))
}

impl Window {
    pub(super) fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        use AutoPad::{Explicit, SameLower, SameUpper, Valid};
        let modes = [
            ("NOTSET", Explicit),
            ("", Explicit),
            ("VALID", Valid),
            ("SAME_UPPER", SameUpper),
            ("SAME_LOWER", SameLower),
        ];
        Ok(Self {
            kernel: sizes(node, "kernel_shape", 1)?,
            auto_pad: node.choice("auto_pad", &modes)?,
            strides: sizes(node, "strides", 1)?,
            dilations: sizes(node, "dilations", 1)?,
            pads: sizes(node, "pads", 0)?,
            rounds_up: node.flag("ceil_mode", false),
        })
    }

    /// The attributes for each axis of `x` after the batch and the channels. The counts are not worked out.
    pub(super) fn settings(&self, x: &Array, kernel: &[usize]) -> anyhow::Result<Vec<Span>> {
        let axes = kernel.len();
        let fits = |list: &[usize], len| list.is_empty() || list.len() == len;
        ensure!(
            x.rank() == axes + 2
                && axes > 0
                && !kernel.contains(&0)
                && fits(&self.strides, axes)
                && fits(&self.dilations, axes)
                && fits(&self.pads, 2 * axes),
            "a window of shape {kernel:?} with its attributes does not fit {x}"
        );
        let pad = |at: usize| {
            self.pads.get(at).copied().filter(|_| self.auto_pad == AutoPad::Explicit).unwrap_or(0)
        };
        let span = |axis: usize| Span {
            size: kernel[axis],
            stride: self.strides.get(axis).copied().unwrap_or(1),
            dilation: self.dilations.get(axis).copied().unwrap_or(1),
            pads: [pad(axis), pad(axes + axis)],
            count: 0,
        };
        Ok((0..axes).map(span).collect())
    }

    /// Where the window goes along each axis of `x` after the batch and the channels.
    pub(super) fn spans(&self, x: &Array, kernel: &[usize]) -> anyhow::Result<Vec<Span>> {
        let mut spans = self.settings(x, kernel)?;
        for (span, &extent) in spans.iter_mut().zip(&x.shape()[2..]) {
            if matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower) {
                span.count = extent.div_ceil(span.stride);
                let needed = span.count.saturating_sub(1) * span.stride + span.reach();
                span.pads = self.auto_pad.share(needed.saturating_sub(extent));
                continue;
            }
            let slack = if self.rounds_up { span.stride - 1 } else { 0 };
            let room = (extent + span.pads[0] + span.pads[1] + slack + span.stride)
                .checked_sub(span.reach());
            span.count = room
                .with_context(|| format!("a window of shape {kernel:?} is larger than {x}"))?
                / span.stride;
            // Rounding up adds no window that would start in the padding at the end.
            if self.rounds_up
                && span.count > 0
                && (span.count - 1) * span.stride >= extent + span.pads[0]
            {
                span.count -= 1;
            }
        }
        Ok(spans)
    }
}

/// Makes the axes from `first` on count the windows' positions, and appends the axes of the window itself.
pub(super) fn patches(
    cx: Context<'_>,
    x: Array,
    first: usize,
    spans: &[Span],
    filler: &Array,
) -> anyhow::Result<Array> {
    let mut axes = (first..).zip(spans);
    let padded = axes.clone().try_fold(x, |x, (axis, span)| span.pad(cx, x, axis, filler))?;
    axes.try_fold(padded, |x, (axis, span)| {
        x.windows(axis, [span.count, span.stride], [span.size, span.dilation])
    })
}
