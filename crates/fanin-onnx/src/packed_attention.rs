//! Self-attention over texts that lie end to end in one list of tokens, for every engine on the CPU.
//!
//! Texts are short and heads narrow, so a general matrix product would spend most of its time on packing. Here each
//! vector lane has one query. Keys and values are then read where they lie, and a softmax needs no sum across lanes.

use std::ops::Range;

use anyhow::{Context, ensure};
use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::Exp;

pub(crate) const DOMAIN: &str = "fanin";
pub(crate) const NAME: &str = "PackedAttention";

/// The queries of one block, which is one thread's work.
const QUERIES: usize = 32;
/// The rows of a product whose sums are held in registers.
const ROWS: usize = 4;

/// The operator's inputs, checked.
pub(crate) struct PackedAttention<'a> {
    /// For each token, its queries, keys and values.
    projections: &'a [f32],
    lengths: &'a [i64],
    /// For each head, what is added to a score at each distance of the query after the key, with zero in the middle.
    bias: Option<&'a [f32]>,
    heads: usize,
    width: usize,
}

/// Some queries of one text, and the place for their results.
pub(crate) struct Block<'a> {
    attention: &'a PackedAttention<'a>,
    text: Range<usize>,
    /// The position of its first query in the text.
    first: usize,
    out: &'a mut [f32],
}

impl<'a> PackedAttention<'a> {
    pub(crate) fn new(
        projections: &'a [f32],
        [tokens, columns]: [usize; 2],
        lengths: &'a [i64],
        bias: Option<&'a [f32]>,
        heads: usize,
    ) -> anyhow::Result<Self> {
        ensure!(
            columns > 0 && columns.is_multiple_of(3 * heads),
            "{columns} columns are not the queries, keys and values of {heads} heads"
        );
        let add = |sum: usize, &length: &i64| sum.checked_add(length.try_into().ok()?);
        let total = lengths.iter().try_fold(0, add).context("a text has a negative length")?;
        ensure!(total == tokens, "the texts have {total} tokens together, but there are {tokens}");
        let longest = lengths.iter().max().map_or(0, |&longest| longest as usize);
        ensure!(
            bias.is_none_or(|bias| (bias.len() / heads).div_ceil(2) >= longest),
            "its bias does not reach across {longest} tokens"
        );
        Ok(Self { projections, lengths, bias, heads, width: columns / 3 })
    }

    pub(crate) fn output_shape(&self) -> [usize; 2] {
        [self.projections.len() / (3 * self.width), self.width]
    }

    /// Divides the work of filling `out`, which has the [output's shape](Self::output_shape).
    pub(crate) fn blocks(&'a self, mut out: &'a mut [f32]) -> Vec<Block<'a>> {
        let (mut blocks, mut start) = (Vec::new(), 0);
        for &length in self.lengths {
            let text = start..start + length as usize;
            let rows = out.split_off_mut(..text.len() * self.width).expect("it has every token");
            for (out, first) in rows.chunks_mut(QUERIES * self.width).zip((0..).step_by(QUERIES)) {
                blocks.push(Block { attention: self, text: text.clone(), first, out });
            }
            start = text.end;
        }
        blocks
    }
}

impl Block<'_> {
    #[cfg(feature = "ort")]
    pub(crate) fn cost(&self) -> usize {
        self.text.len() * self.out.len()
    }

    pub(crate) fn compute(self) {
        self.dispatch();
    }
}

impl SimdOp for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let &PackedAttention { projections, bias, heads, width, .. } = self.attention;
        let (lanes, depth, stride) = (2 * isa.f32().len(), width / heads, 3 * width);
        let (keys, scale) = (self.text.len(), (depth as f32).sqrt().recip());
        let text = &projections[self.text.start * stride..self.text.end * stride];
        // These two have a row for each of a head's dimensions or for each key, and a column for each query.
        let mut vectors = vec![0.0; depth.next_multiple_of(ROWS) * lanes];
        let mut scores = vec![0.0; keys.next_multiple_of(ROWS) * lanes];

        for head in 0..heads {
            let column = head * depth;
            let starts = (self.first..).step_by(lanes);
            for (out, first) in self.out.chunks_mut(lanes * width).zip(starts) {
                let count = out.len() / width;
                vectors.fill(0.0);
                for (lane, token) in text[first * stride..].chunks(stride).take(count).enumerate() {
                    for (row, x) in vectors.chunks_exact_mut(lanes).zip(&token[column..][..depth]) {
                        row[lane] = x * scale;
                    }
                }
                let of_keys =
                    Strided { all: &text[width + column..], rows: keys, steps: [stride, 1] };
                multiply(isa, of_keys, &vectors[..depth * lanes], &mut scores);

                let weights = &mut scores[..keys * lanes];
                if let Some(bias) = bias {
                    let distances = bias.len() / heads;
                    let origin = head * distances + (distances - 1) / 2 + first;
                    for (key, row) in weights.chunks_exact_mut(lanes).enumerate() {
                        let terms = &bias[origin - key..][..count];
                        row.iter_mut().zip(terms).for_each(|(score, term)| *score += term);
                    }
                }
                softmax_down(isa, weights);

                let of_values =
                    Strided { all: &text[2 * width + column..], rows: depth, steps: [1, stride] };
                multiply(isa, of_values, weights, &mut vectors);
                for (lane, token) in out.chunks_exact_mut(width).enumerate() {
                    for (y, row) in
                        token[column..][..depth].iter_mut().zip(vectors.chunks_exact(lanes))
                    {
                        *y = row[lane];
                    }
                }
            }
        }
    }
}

/// A matrix whose next row and next column are `steps` away.
struct Strided<'a> {
    all: &'a [f32],
    rows: usize,
    steps: [usize; 2],
}

/// `out = a * b`, where `b` and `out` are two vectors wide. `out` has room for a multiple of [`ROWS`].
#[inline(always)]
fn multiply<I: Isa>(isa: I, a: Strided<'_>, b: &[f32], out: &mut [f32]) {
    let (ops, [row_step, column_step]) = (isa.f32(), a.steps);
    let (len, span) = (ops.len(), (b.len() / (2 * ops.len()) - 1) * column_step + 1);
    for (first, out) in (0..a.rows).step_by(ROWS).zip(out.chunks_exact_mut(ROWS * 2 * len)) {
        // Past the last row it repeats that one, into the spare room.
        let rows: [_; ROWS] =
            std::array::from_fn(|row| &a.all[(first + row).min(a.rows - 1) * row_step..][..span]);
        let mut sums = [[ops.zero(); 2]; ROWS];
        for (column, b) in b.chunks_exact(2 * len).enumerate() {
            let [left, right] = ops.load_many(b);
            for (sums, row) in sums.iter_mut().zip(rows) {
                let factor = ops.splat(row[column * column_step]);
                *sums = [ops.mul_add(factor, left, sums[0]), ops.mul_add(factor, right, sums[1])];
            }
        }
        for (&sum, out) in sums.as_flattened().iter().zip(out.chunks_exact_mut(len)) {
            ops.store(sum, out);
        }
    }
}

/// A softmax down each column of a matrix that is two vectors wide.
#[inline(always)]
fn softmax_down<I: Isa>(isa: I, scores: &mut [f32]) {
    let (ops, len) = (isa.f32(), isa.f32().len());
    for start in [0, len] {
        let (mut most, mut sum) = (ops.splat(f32::MIN), ops.zero());
        for row in scores.chunks_exact(2 * len) {
            most = ops.max(most, ops.load(&row[start..]));
        }
        for row in scores.chunks_exact_mut(2 * len) {
            // The floor keeps out subnormal weights, on which arithmetic is slow.
            let exponent = ops.max(ops.splat(-60.0), ops.sub(ops.load(&row[start..]), most));
            let weight = Exp::apply(isa, exponent);
            sum = ops.add(sum, weight);
            ops.store(weight, &mut row[start..]);
        }
        let share = ops.reciprocal(sum);
        for row in scores.chunks_exact_mut(2 * len) {
            ops.store(ops.mul(ops.load(&row[start..]), share), &mut row[start..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_the_formula_for_any_lengths_and_heads() {
        let mut random = fastrand::Rng::with_seed(1);
        for case in 0..40 {
            let (heads, depth) = (random.usize(1..4), random.usize(1..11));
            let lengths: Vec<_> = (0..random.usize(..4)).map(|_| random.i64(0..70)).collect();
            let (tokens, width) = (lengths.iter().sum::<i64>() as usize, heads * depth);
            let mut numbers = |len| (0..len).map(|_| 4.0 * random.f32() - 2.0).collect::<Vec<_>>();
            let (all, bias) = (numbers(tokens * 3 * width), numbers(heads * 139));
            let bias = (case % 2 == 0).then_some(&bias[..]);

            let attention =
                PackedAttention::new(&all, [tokens, 3 * width], &lengths, bias, heads).unwrap();
            let mut out = vec![f32::NAN; tokens * width];
            attention.blocks(&mut out).into_iter().for_each(Block::compute);

            let at = |token: usize, part: usize, column| all[(token * 3 + part) * width + column];
            let mut start = 0;
            for &length in &lengths {
                let text = start..start + length as usize;
                for (query, column) in text.clone().flat_map(|it| (0..width).map(move |c| (it, c)))
                {
                    let head = column / depth;
                    let weight = |key: usize| {
                        let columns = head * depth..(head + 1) * depth;
                        let product: f32 =
                            columns.map(|it| at(query, 0, it) * at(key, 1, it)).sum();
                        let term = bias.map_or(0.0, |bias| bias[head * 139 + 69 + query - key]);
                        (product / (depth as f32).sqrt() + term).exp()
                    };
                    let sum: f32 = text.clone().map(|key| weight(key) * at(key, 2, column)).sum();
                    let expected = sum / text.clone().map(weight).sum::<f32>();
                    assert!((out[query * width + column] - expected).abs() < 1e-4, "case {case}");
                }
                start = text.end;
            }
        }
    }

    #[test]
    fn lengths_that_do_not_fit_are_refused() {
        let refusal = |lengths, bias| {
            PackedAttention::new(&[0.0; 9], [3, 3], lengths, bias, 1).err().unwrap().to_string()
        };
        assert!(refusal(&[2, 2], None).contains("4 tokens together"));
        assert!(refusal(&[4, -1], None).contains("negative"));
        assert!(refusal(&[3], Some(&[0.0; 3])).contains("does not reach"));
    }
}
