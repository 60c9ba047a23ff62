//! A dense layer on 8-bit weights that quantises each row of its input by itself, in one pass before the product and
//! one after. As separate operators, those passes take about as long as the product.

use rayon::prelude::*;
use rten_simd::{Isa, SimdOp};
use rten_vecmath::MinMax;

use super::matmul_int::{IntWeights, Quantized};
use super::node::Node;
use super::quantize::ROUNDER;
use crate::embedded::array::{Array, Type, update};
use crate::embedded::value::Kernel;

/// Fewer rows are not worth waking another thread for.
const SMALLEST_TASK: usize = 32;

/// Its inputs are a matrix and the weights, and then for each output a scale, the sum of its weights and a bias.
pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if kind != "fanin.RowQuantizedGemm" {
        return Ok(None);
    }
    let weights = IntWeights::read(node, [1, 5], false)?;
    Ok(Some(Kernel::new(move |cx, mut inputs| {
        let x = inputs.array(0)?.contiguous(cx)?;
        let [rows, depth] = x.dims()?;
        let (mut bytes, mut ranges) =
            (Array::new(cx, Type::U8, x.shape())?, Array::new(cx, Type::F32, &[rows, 2])?);
        let ranges = ranges.elements_mut::<f32>()?.as_chunks_mut().0;
        let each = x
            .elements()?
            .par_chunks(depth.max(1))
            .zip(bytes.elements_mut()?.par_chunks_mut(depth.max(1)));
        each.zip(&mut *ranges).with_min_len(SMALLEST_TASK).for_each(|((x, bytes), range)| {
            *range = QuantizeRow { x, bytes }.dispatch();
        });

        let products = weights.apply(cx, Quantized::new(cx, bytes, None)?, &mut inputs)?;
        let [scales, sums, bias] = [2, 3, 4].map(|index| inputs.array(index)?.contiguous(cx));
        let (scales, sums, bias) = (scales?, sums?, bias?);
        let by_column @ [scales, ..] = [scales.elements()?, sums.elements()?, bias.elements()?];
        let y = update::<u32>(cx, products.into_words(), scales.len(), &|start, block| {
            for (row, &range) in block.chunks_mut(scales.len()).zip(&ranges[start / scales.len()..])
            {
                RescaleRow { row, range, by_column }.dispatch();
            }
        });
        Ok(y?.typed(x.ty()))
    })))
}

/// Gives the row's least element and the size of a step. It is plain Rust that rten's dispatch compiles for each
/// instruction set, as is the next.
struct QuantizeRow<'a> {
    x: &'a [f32],
    bytes: &'a mut [u8],
}

impl SimdOp for QuantizeRow<'_> {
    type Output = [f32; 2];

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> [f32; 2] {
        let (least, most) = MinMax::new(self.x).eval(isa);
        let step = (most - least).max(1e-20) / 255.0;
        for (byte, x) in self.bytes.iter_mut().zip(self.x) {
            *byte = ((x - least) / step + ROUNDER).to_bits() as u8;
        }
        [least, step]
    }
}

/// Turns the bits of `i32` products into those of the `f32` results.
struct RescaleRow<'a> {
    row: &'a mut [u32],
    range: [f32; 2],
    by_column: [&'a [f32]; 3],
}

impl SimdOp for RescaleRow<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let ([least, step], [scales, sums, bias]) = (self.range, self.by_column);
        for (((bits, scale), sum), bias) in self.row.iter_mut().zip(scales).zip(sums).zip(bias) {
            *bits = (bits.cast_signed() as f32 * scale * step + (least * sum + bias)).to_bits();
        }
    }
}
