//! Exact convolutions of 8-bit integers.

use std::sync::Arc;

use anyhow::ensure;

use super::binary::sub;
use super::conv::Conv;
use super::join::concat;
use super::matmul_int::{PackedInts, Quantized, by_rows};
use super::node::Node;
use super::window::patches;
use crate::embedded::array::{Array, Shape, Type};
use crate::embedded::context::Context;
use crate::embedded::scope::Constant;
use crate::embedded::value::Inputs;

/// A sum of this many products of two differences of bytes is exact in `f32`.
const EXACT_IN_FLOATS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

pub(super) struct IntConv {
    conv: Conv,
    /// The inputs that are the weights and their zero point.
    inputs: [usize; 2],
    /// They are prepared at load if they are constant.
    filters: Option<Arc<Filters>>,
}

enum Filters {
    /// Less their zero point. Many small groups are far faster so than as a product each.
    Floats(Array),
    /// The weights' shape, and for each group a matrix with a column for each of its output channels.
    Packed(Shape, Vec<PackedInts>),
}

impl Filters {
    fn new(
        cx: Context<'_>,
        Quantized { values, zero }: Quantized,
        groups: usize,
    ) -> anyhow::Result<Self> {
        let shape = Shape::from(values.shape());
        ensure!(
            shape.len() > 2 && shape[0].is_multiple_of(groups),
            "the weights {values} do not make {groups} groups"
        );
        let (depth, each) = (shape[1..].iter().product(), shape[0] / groups);
        let zero = zero.broadcast(&shape[..1])?;
        if values.is_empty() || groups > 1 && depth <= EXACT_IN_FLOATS {
            return less_zero(cx, Quantized { values, zero: zero.with_trailing_axes(shape.len()) })
                .map(Self::Floats);
        }
        let matrix =
            values.moved(1, shape.len() - 1).reshaped(cx, &[shape[0], depth])?.transposed();
        let pack = |group: usize| {
            let (values, zero) = (
                matrix.clone().narrowed(1, group * each, each),
                zero.clone().narrowed(0, group * each, each),
            );
            PackedInts::new(cx, Quantized { values, zero })
        };
        Ok(Self::Packed(shape, (0..groups).map(pack).collect::<Result<_, _>>()?))
    }
}

fn less_zero(cx: Context<'_>, x: Quantized) -> anyhow::Result<Array> {
    sub(cx, x.values.converted_to(cx, Type::F32)?, x.zero.converted_to(cx, Type::F32)?)
}

impl IntConv {
    pub(super) fn read(
        node: &Node<'_>,
        inputs @ [values, zero]: [usize; 2],
    ) -> anyhow::Result<Self> {
        let (conv, cx) = (Conv::read(node)?, node.cx);
        let filters = (node.constant(values).is_some() && !node.is_variable(zero)).then(|| {
            let form = format!(
                "zero point: {:?}, groups: {}",
                node.constant(zero).map(Constant::id),
                conv.groups
            );
            node.prepare(values, form, |w| {
                let zero = node.constant(zero).map(|zero| zero.array(cx)).transpose()?;
                Filters::new(cx, Quantized::new(cx, w, zero)?, conv.groups)
            })
        });
        Ok(Self { filters: filters.transpose()?, conv, inputs })
    }

    /// The `i32` sums.
    pub(super) fn apply(
        &self,
        cx: Context<'_>,
        x: Quantized,
        inputs: &mut Inputs<'_>,
    ) -> anyhow::Result<Array> {
        ensure!(x.zero.rank() == 0, "expected one zero point for the input, got {}", x.zero);
        let filters = match &self.filters {
            Some(filters) => filters.clone(),
            None => {
                let w = Quantized::new(
                    cx,
                    inputs.array(self.inputs[0])?,
                    inputs.optional(self.inputs[1])?,
                )?;
                Filters::new(cx, w, self.conv.groups)?.into()
            }
        };
        let (w, groups) = match &*filters {
            Filters::Floats(w) => {
                return self
                    .conv
                    .apply(cx, less_zero(cx, x)?, w.clone(), None)?
                    .converted_to(cx, Type::I32);
            }
            Filters::Packed(shape, groups) => (shape, groups),
        };
        let (spans, mut shape) = self.conv.geometry(&x.values, w)?;
        // With the channels last, a patch is a few long runs of bytes.
        let (last, Quantized { values, zero }) = (w.len() - 1, x.shifted_to(cx, Type::U8)?);
        let patches = patches(cx, values.moved(1, last).contiguous(cx)?, 1, &spans, &zero)?
            .moved(last, last + spans.len());
        shape[1..].rotate_left(1);
        let rows = shape[..last].iter().product();

        let mut sums = Vec::new();
        for (group, packed) in groups.iter().enumerate() {
            let own = patches.clone().narrowed(patches.rank() - 1, group * w[1], w[1]);
            let rows = Quantized {
                values: own.reshaped(cx, &[rows, packed.shape()[0]])?,
                zero: zero.clone(),
            };
            sums.push(by_rows(cx, rows, &packed.shape(), |_, a, zeros, out| {
                packed.multiply(cx, a, zeros, out)
            })?);
        }
        let sums = if sums.len() == 1 { sums.remove(0) } else { concat(cx, &sums, 1)? };
        Ok(sums.reshaped(cx, &shape)?.moved(last, 1))
    }
}
