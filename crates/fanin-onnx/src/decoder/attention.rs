//! Causal attention over a paged cache, with rotary positions and groups of query heads.
//!
//! For each of its heads a page has panels, so that both products read it where it lies. The first has the keys, with
//! a column for each token. The others have the values, with a row for each token.

use anyhow::{Context, ensure};
use bytemuck::cast_slice;
use parking_lot::RwLock;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::Exp;
use smallvec::{SmallVec, smallvec};

use super::panel::{self, COLUMNS, F32Rows, Rows};
use super::{Batch, PAGE_TOKENS, Threads, column_strips};

/// About how many queries share a pass over the cache.
const QUERIES: usize = 24;

/// The heads of one layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// How many heads have queries.
    pub heads: usize,
    /// How many have keys and values. It divides `heads`.
    pub key_heads: usize,
    /// How many numbers a head has for each token. It is even.
    pub head_width: usize,
}

impl AttentionShape {
    /// The memory that a [`Page`](super::Page) takes for such a layer.
    pub fn page_bytes(self) -> usize {
        self.key_heads * self.head_len() * size_of::<f32>()
    }

    /// How many numbers a page has for one head.
    fn head_len(self) -> usize {
        (self.head_width + self.head_width.next_multiple_of(COLUMNS)) * PAGE_TOKENS
    }

    fn group(self) -> usize {
        self.heads / self.key_heads
    }

    fn projections(self) -> usize {
        (self.heads + 2 * self.key_heads) * self.head_width
    }
}

pub(crate) struct Attention {
    pub(super) shape: AttentionShape,
    pub(super) layer: usize,
    pub(super) epsilon: f32,
}

/// Those of [`Builder::paged_attention`](crate::build::Builder::paged_attention).
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub(super) projections: &'a [f32],
    pub(super) rotations: &'a [f32],
    pub(super) norms: Option<&'a [f32]>,
}

type Layer = RwLock<Vec<f32>>;

impl Attention {
    pub(super) fn compute(
        &self,
        inputs: Inputs<'_>,
        batch: &Batch,
        mut out: &mut [f32],
        threads: &impl Threads,
    ) -> anyhow::Result<()> {
        let shape @ AttentionShape { heads, head_width, .. } = self.shape;
        let (tokens, width) = (batch.0.iter().map(|it| it.new).sum::<usize>(), heads * head_width);
        ensure!(
            inputs.projections.len() == tokens * shape.projections()
                && inputs.rotations.len() == tokens * head_width
                && inputs.norms.is_none_or(|norms| norms.len() == 2 * head_width)
                && out.len() == tokens * width,
            "its inputs do not fit {shape:?} and the batch's {tokens} tokens"
        );

        let (mut sequences, mut row) = (Vec::new(), 0);
        for sequence in &batch.0 {
            let needed = (sequence.cached + sequence.new).div_ceil(PAGE_TOKENS);
            let pages = sequence.pages.get(..needed).context("a sequence has too few pages")?;
            let layers: Option<Vec<_>> = pages.iter().map(|page| page.layer(self.layer)).collect();
            let layers = layers.context("a page has too few layers")?;
            for token in 0..sequence.new {
                self.store(inputs, row + token, sequence.cached + token, &layers);
            }
            let is_written = |layer: &&Layer| size_of_val(&**layer.read()) == shape.page_bytes();
            ensure!(
                layers.iter().all(is_written),
                "a sequence has a page that is not this model's"
            );
            let out = out.split_off_mut(..sequence.new * width).expect("it has every token");
            let strips = column_strips(out, width, shape.group() * head_width);
            sequences.push((sequence, row, layers, strips));
            row += sequence.new;
        }

        let (mut blocks, tokens_of_block) = (Vec::new(), (QUERIES / shape.group()).max(1));
        for (sequence, row, layers, strips) in &mut sequences {
            for (head, strip) in strips.chunks_mut(sequence.new.max(1)).enumerate() {
                let starts = (0..).step_by(tokens_of_block);
                for (out, token) in strip.chunks_mut(tokens_of_block).zip(starts) {
                    let (row, position) = (*row + token, sequence.cached + token);
                    blocks.push(Block {
                        attention: self,
                        inputs,
                        layers,
                        head,
                        row,
                        position,
                        out,
                    });
                }
            }
        }
        threads.for_each(blocks, Block::dispatch)
    }

    /// Puts the keys and values of the token in `row` of the inputs at `position` of its sequence.
    fn store(&self, inputs: Inputs<'_>, row: usize, position: usize, layers: &[&Layer]) {
        let shape @ AttentionShape { heads, key_heads, head_width } = self.shape;
        let (mut page, slot) = (layers[position / PAGE_TOKENS].write(), position % PAGE_TOKENS);
        // Slots that are still to be written get a weight of zero, which would not cancel an earlier sequence's NaN.
        if slot == 0 {
            page.clear();
            page.resize(key_heads * shape.head_len(), 0.0);
        }
        let mut key: SmallVec<[f32; 128]> = smallvec![0.0; head_width];
        for (head, page) in page.chunks_exact_mut(shape.head_len()).enumerate() {
            let (keys, values) = page.split_at_mut(head_width * PAGE_TOKENS);
            self.rotate(inputs, row, heads + head, &mut key);
            keys.chunks_exact_mut(PAGE_TOKENS).zip(&key).for_each(|(row, &x)| row[slot] = x);
            let given = self.head(inputs, row, heads + key_heads + head).chunks(COLUMNS);
            for (panel, given) in values.chunks_mut(PAGE_TOKENS * COLUMNS).zip(given) {
                panel[slot * COLUMNS..][..given.len()].copy_from_slice(given);
            }
        }
    }

    /// The heads of a row's queries, keys and values are numbered through.
    fn head<'a>(&self, inputs: Inputs<'a>, row: usize, head: usize) -> &'a [f32] {
        let len = self.shape.head_width;
        &inputs.projections[row * self.shape.projections() + head * len..][..len]
    }

    /// Writes a query or a key, normalised if the model does that, and turned for its position.
    #[inline(always)]
    fn rotate(&self, inputs: Inputs<'_>, row: usize, head: usize, out: &mut [f32]) {
        let len = self.shape.head_width;
        out.copy_from_slice(self.head(inputs, row, head));
        if let Some(norms) = inputs.norms {
            let mean_square = out.iter().map(|x| x * x).sum::<f32>() / len as f32;
            let scale = (mean_square + self.epsilon).sqrt().recip();
            let weights = if head < self.shape.heads { &norms[..len] } else { &norms[len..] };
            out.iter_mut().zip(weights).for_each(|(x, weight)| *x = weight * (*x * scale));
        }
        let (cosines, sines) = inputs.rotations[row * len..][..len].split_at(len / 2);
        let (first, second) = out.split_at_mut(len / 2);
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// Turns scores into weights, as a softmax of their products with `scale` would before it divides. Returns their sum.
#[inline(always)]
fn weigh<I: Isa>(isa: I, scores: &mut [f32], scale: f32) -> f32 {
    let ops = isa.f32();
    let (mut most, mut sum) = (ops.splat(f32::MIN), ops.zero());
    for vector in scores.chunks_exact(ops.len()) {
        most = ops.max(most, ops.load(vector));
    }
    let most = ops.fold_splat(most, f32::MIN, f32::max);
    // Weights below this count for nothing, and arithmetic on the smallest numbers is slow.
    let floor = ops.splat(-60.0);
    for vector in scores.chunks_exact_mut(ops.len()) {
        let exponent = ops.mul(ops.sub(ops.load(vector), most), ops.splat(scale));
        let weight = ops.select(ops.zero(), Exp::apply(isa, exponent), ops.lt(exponent, floor));
        sum = ops.add(sum, weight);
        ops.store(weight, vector);
    }
    ops.sum(sum)
}

/// The queries of some neighbouring tokens that share one head of keys.
struct Block<'a, 'b> {
    attention: &'a Attention,
    inputs: Inputs<'a>,
    layers: &'a [&'a Layer],
    head: usize,
    /// Where its first token is in the inputs, and in its sequence.
    row: usize,
    position: usize,
    /// For each token.
    out: &'a mut [&'b mut [f32]],
}

impl SimdOp for Block<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { attention, inputs, layers, head, row, position, out } = self;
        let (shape, width) = (attention.shape, attention.shape.head_width);
        let (group, scale) = (shape.group(), (width as f32).sqrt().recip());
        let (count, pages) = (out.len() * group, (position + out.len()).div_ceil(PAGE_TOKENS));
        let mut queries = vec![0.0; count * width];
        for (index, query) in queries.chunks_mut(width).enumerate() {
            let (row, head) = (row + index / group, head * group + index % group);
            attention.rotate(inputs, row, head, query);
        }
        // Recursive, as a waiting writer would otherwise block a thread that holds what that writer needs next.
        let guards: Vec<_> = layers[..pages].iter().map(|layer| layer.read_recursive()).collect();
        let (keys, values): (Vec<&[F32Rows]>, Vec<&[F32Rows]>) = (guards.iter())
            .map(|page| &page[head * shape.head_len()..][..shape.head_len()])
            .map(|page| cast_slice(page).split_at(width / 2))
            .unzip();

        let stride = pages * PAGE_TOKENS;
        let (mut scores, mut sums) = (vec![0.0; count * stride], vec![[0.0; COLUMNS]; count]);
        for (page, panel) in keys.iter().enumerate() {
            let next = keys.get(page + 1).unwrap_or(&values[0]).as_ptr();
            panel::multiply(isa, Rows { all: &queries, stride: width }, (panel, next), &mut sums);
            for (scores, sums) in scores.chunks_exact_mut(stride).zip(&mut sums) {
                scores.as_chunks_mut().0[page] = std::mem::take(sums);
            }
        }
        let mut totals = Vec::with_capacity(count);
        for (index, scores) in scores.chunks_exact_mut(stride).enumerate() {
            scores[position + index / group + 1..].fill(f32::NEG_INFINITY);
            totals.push(weigh(isa, scores, scale));
        }

        let mut sums = vec![[0.0; COLUMNS]; width.div_ceil(COLUMNS) * count];
        for (page, panels) in values.iter().enumerate() {
            let weights = Rows { all: &scores[page * PAGE_TOKENS..], stride };
            let next = values.get(page + 1).unwrap_or(panels).chunks(PAGE_TOKENS / 2);
            let panels = panels.chunks(PAGE_TOKENS / 2).zip(next);
            for ((panel, next), sums) in panels.zip(sums.chunks_mut(count)) {
                panel::multiply(isa, weights, (panel, next.as_ptr()), sums);
            }
        }
        for (index, out) in out.iter_mut().flat_map(|token| token.chunks_mut(width)).enumerate() {
            for (out, sums) in out.chunks_mut(COLUMNS).zip(sums[index..].iter().step_by(count)) {
                out.iter_mut().zip(sums).for_each(|(y, sum)| *y = sum / totals[index]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decoder::Page;

    #[test]
    fn it_equals_the_formula_however_a_sequence_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for case in 0..30 {
            let (key_heads, len) = (random.usize(1..3), 2 * random.usize(1..25));
            let (heads, tokens) = (key_heads * random.usize(1..5), random.usize(1..80));
            let shape = AttentionShape { heads, key_heads, head_width: len };
            let attention = Attention { shape, layer: 1, epsilon: 0.0 };
            let all: Vec<_> =
                (0..tokens * shape.projections()).map(|_| random.f32() - 0.5).collect();
            // No turn at all.
            let rotations = [vec![1.0; len / 2], vec![0.0; len / 2]].concat().repeat(tokens);
            let pages: Vec<_> = (0..3).map(|_| Page::new(2)).collect();
            let run = |all: &[f32], cached, new| {
                let (mut batch, mut out) = (Batch::new(), vec![f32::NAN; new * heads * len]);
                batch.push(cached, new, pages.clone());
                let projections = &all[cached * shape.projections()..][..new * shape.projections()];
                let inputs =
                    Inputs { projections, rotations: &rotations[..new * len], norms: None };
                attention.compute(inputs, &batch, &mut out, &()).unwrap();
                out
            };

            let whole = run(&all, 0, tokens);
            let at = |token, head, column| all[token * shape.projections() + head * len + column];
            for (index, y) in whole.iter().enumerate().step_by(7) {
                let (query, head) = (index / len / heads, index / len % heads);
                let key_head = heads + head / shape.group();
                let weight = |key| {
                    let terms = (0..len).map(|it| at(query, head, it) * at(key, key_head, it));
                    (terms.sum::<f32>() / (len as f32).sqrt()).exp()
                };
                let value = |key| weight(key) * at(key, key_head + key_heads, index % len);
                let sum = (0..=query).map(value).sum::<f32>();
                assert!(
                    (y - sum / (0..=query).map(weight).sum::<f32>()).abs() < 1e-5,
                    "case {case}"
                );
            }

            run(&vec![f32::NAN; all.len()], 0, tokens);
            let (mut pieces, mut cached) = (Vec::new(), 0);
            while cached < tokens {
                let new = random.usize(1..12).min(tokens - cached);
                pieces.extend(run(&all, cached, new));
                cached += new;
            }
            assert_eq!(pieces, whole, "case {case}");
        }
    }
}
