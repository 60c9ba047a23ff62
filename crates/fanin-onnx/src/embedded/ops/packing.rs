//! `Pack` and `Unpack`: small codes as a stream of bits.

use anyhow::{Context as _, ensure};

use super::layout::extents;
use super::node::Node;
use crate::embedded::array::{Array, Shape, Type};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if !matches!(kind, "Pack" | "Unpack") {
        return Ok(None);
    }
    let (code, axis) = (Code::read(node)?, node.int("axis").unwrap_or(-1));
    if kind == "Pack" {
        let word = node.ty("output_type")?.unwrap_or(Type::U8);
        return Ok(Some(Kernel::unary(move |cx, x| {
            let (axis, word_bits) = (x.axis(axis)?, 8 * word.size());
            let len = code.words(x.shape()[axis], word_bits);
            by_rows(cx, x, axis, len, word, |codes, words| code.pack(codes, words, word_bits))
        })));
    }
    Ok(Some(Kernel::binary(move |cx, x, count| {
        let (axis, word_bits, count) =
            (x.axis(axis)?, 8 * x.ty().size(), extents(&[count.to_int()?])?[0]);
        ensure!(x.shape()[axis] == code.words(count, word_bits), "{x} does not hold {count} codes");
        by_rows(cx, x, axis, count, Type::U8, |words, codes| code.unpack(words, codes, word_bits))
    })))
}

/// Lets `convert` turn each row along `axis` into one of `len` elements, which start as zeros.
fn by_rows(
    cx: Context<'_>,
    x: Array,
    axis: usize,
    len: usize,
    ty: Type,
    convert: impl Fn(&[u32], &mut [u32]),
) -> anyhow::Result<Array> {
    let last = x.rank() - 1;
    let x = x.moved(axis, last).converted_to(cx, Type::U32)?.contiguous(cx)?;
    let mut shape = Shape::from(x.shape());
    let given = std::mem::replace(&mut shape[last], len);
    let mut y = Array::full(cx, Type::U32, &shape, 0.0)?.writable(cx)?;
    for (from, to) in
        x.elements()?.chunks(given.max(1)).zip(y.elements_mut()?.chunks_mut(len.max(1)))
    {
        convert(from, to);
    }
    y.moved(last, axis).converted_to(cx, ty)
}

/// Each `group` codes are the digits of one number in base `radix`, which takes `bits` bits. The lowest come first.
#[derive(Clone, Copy)]
struct Code {
    radix: u64,
    group: usize,
    bits: usize,
}

impl Code {
    fn read(node: &Node<'_>) -> anyhow::Result<Self> {
        let (radix, group) = match node.int("bits") {
            Some(bits @ 1..=8) => (1 << bits, 1),
            _ => (node.count("radix")? as u64, node.count("group_size")?),
        };
        let numbers = radix
            .checked_pow(group as u32)
            .filter(|&numbers| numbers > 1)
            .context("its groups do not fit 64 bits")?;
        Ok(Self { radix, group, bits: (numbers - 1).ilog2() as usize + 1 })
    }

    fn words(self, codes: usize, word_bits: usize) -> usize {
        codes.div_ceil(self.group).saturating_mul(self.bits).div_ceil(word_bits)
    }

    fn pack(self, codes: &[u32], words: &mut [u32], word_bits: usize) {
        for (index, digits) in codes.chunks(self.group).enumerate() {
            let number = digits.iter().rfold(0_u64, |number, &digit| {
                number.wrapping_mul(self.radix).wrapping_add(digit.into())
            });
            for (bit, at) in (0..self.bits).zip(index * self.bits..) {
                words[at / word_bits] |= ((number >> bit & 1) as u32) << (at % word_bits);
            }
        }
    }

    fn unpack(self, words: &[u32], codes: &mut [u32], word_bits: usize) {
        for (index, digits) in codes.chunks_mut(self.group).enumerate() {
            let bits = (index * self.bits..(index + 1) * self.bits)
                .map(|at| words[at / word_bits] >> (at % word_bits) & 1);
            let mut number = bits.rfold(0, |number, bit| number << 1 | u64::from(bit));
            for digit in digits {
                (*digit, number) = ((number % self.radix) as u32, number / self.radix);
            }
        }
    }
}
