//! Pooling over windows, one axis after another.

use super::binary::{Arithmetic, arithmetic, div};
use super::node::Node;
use super::reduce::{identity, raised};
use super::unary::apply;
use super::window::{Span, Window};
use crate::embedded::array::{Array, Shape};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "MaxPool" => {
            // It concerns only the second output.
            node.ignore(&["storage_order"]);
            let window = Window::read(node)?;
            Kernel::unary(move |cx, x| {
                let spans = window.spans(&x, &window.kernel)?;
                pool(cx, Arithmetic::Max, x, &spans)
            })
        }
        "AveragePool" => {
            let average = Average::read(node)?;
            Kernel::unary(move |cx, x| average.apply(cx, x))
        }
        "LpPool" => {
            let (window, p) = (Window::read(node)?, node.int("p").unwrap_or(2) as f64);
            Kernel::unary(move |cx, x| {
                let spans = window.spans(&x, &window.kernel)?;
                let powers = raised(cx, apply(cx, "Abs", x)?, p)?;
                raised(cx, pool(cx, Arithmetic::Add, powers, &spans)?, 1.0 / p)
            })
        }
        _ => return Ok(None),
    }))
}

fn pool(cx: Context<'_>, op: Arithmetic, mut x: Array, spans: &[Span]) -> anyhow::Result<Array> {
    let filler = identity(cx, op, x.ty())?;
    for (axis, span) in (2..).zip(spans) {
        let padded = span.pad(cx, x, axis, &filler)?;
        let each_window_at = |offset: usize| {
            padded.clone().stepped(axis, offset * span.dilation, span.count, span.stride as isize)
        };
        x = (1..span.size).try_fold(each_window_at(0), |pooled, offset| {
            cx.check_cancelled()?;
            arithmetic(cx, op, pooled, each_window_at(offset))
        })?;
    }
    Ok(x)
}

pub(super) struct Average {
    window: Window,
    counts_padding: bool,
}

impl Average {
    pub(super) fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        let (window, counts_padding) = (Window::read(node)?, node.flag("count_include_pad", false));
        // The standard's tests and ONNX Runtime count the last window differently here.
        if counts_padding
            && window.rounds_up
            && window.dilations.iter().any(|&dilation| dilation > 1)
        {
            unsupported!("with dilations, ceil_mode and count_include_pad together");
        }
        Ok(Self { window, counts_padding })
    }

    pub(super) fn apply(&self, cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
        let spans = self.window.spans(&x, &self.window.kernel)?;
        // The divisors are the same pooling of ones. What a window hangs over the padding never counts.
        let (mut shape, mut counting) = (Shape::from(x.shape()), spans.clone());
        shape[..2].fill(1);
        for (extent, span) in
            shape[2..].iter_mut().zip(&mut counting).filter(|_| self.counts_padding)
        {
            *extent += std::mem::take(&mut span.pads).iter().sum::<usize>();
        }
        let counts = pool(cx, Arithmetic::Add, Array::full(cx, x.ty(), &shape, 1.0)?, &counting)?;
        div(cx, pool(cx, Arithmetic::Add, x, &spans)?, counts)
    }
}
