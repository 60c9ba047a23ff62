//! The weights of a dense layer, in panels.

use std::io::Read;

use anyhow::{Context, bail, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use fanin::{MemoryBudget, MemoryReservation, bf16, f16};
use memmap2::MmapMut;
use rten_simd::{Isa, SimdOp};
use smallvec::{SmallVec, smallvec};

use super::panel::{self, Bf16Rows, COLUMNS, F32Rows, INT8_GAIN, Int8Rows, RowPair, Rows};
use super::{Threads, column_strips};
use crate::proto::{Weight, element};

/// A product is cut into about this many jobs at most, each of whole panels.
const MOST_JOBS: usize = 256;

#[derive(Clone, Copy)]
enum Format {
    F32,
    /// For weights that are `bf16` in their file. Widening them is exact, and they take half as long to read.
    Bf16,
    Int8,
}

macro_rules! with_rows {
    ($format:expr, $rows:ident => $body:expr) => {
        match $format {
            Format::F32 => with_rows!(@ F32Rows, $rows => $body),
            Format::Bf16 => with_rows!(@ Bf16Rows, $rows => $body),
            Format::Int8 => with_rows!(@ Int8Rows, $rows => $body),
        }
    };
    (@ $type:ty, $rows:ident => $body:expr) => {{
        type $rows = $type;
        $body
    }};
}

/// A row for each of the layer's inputs, and a column for each of its outputs.
pub(crate) struct Matrix {
    format: Format,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    panels: MmapMut,
    /// What each column is to be multiplied by.
    scales: Vec<f32>,
    _memory: MemoryReservation,
}

impl Matrix {
    /// Each of `parts` has a row of weights for each of its outputs, and their outputs follow each other.
    pub(super) fn read(
        parts: &[&Weight],
        is_quantized: bool,
        budget: &MemoryBudget,
    ) -> anyhow::Result<Self> {
        let mut readers: Vec<_> =
            parts.iter().map(|part| RowReader::new(part)).collect::<anyhow::Result<_>>()?;
        let inputs = readers.first().context("it has no weights")?.len;
        ensure!(
            inputs > 0 && inputs % 2 == 0 && readers.iter().all(|it| it.len == inputs),
            "its weights need rows of one even length"
        );
        let format = match parts.iter().all(|part| part.element_type == element::BF16) {
            _ if is_quantized => Format::Int8,
            true => Format::Bf16,
            false => Format::F32,
        };
        let outputs: usize = readers.iter().map(|it| it.rows_left).sum();
        ensure!(outputs > 0, "it has no outputs");
        let panel_bytes = with_rows!(format, P => inputs / 2 * size_of::<P>());
        let bytes = outputs.div_ceil(COLUMNS) * panel_bytes;
        let _memory = budget.hold((bytes + outputs * size_of::<f32>()) as u64)?;
        let (mut panels, mut scales) = (MmapMut::map_anon(bytes)?, Vec::with_capacity(outputs));
        // Reading through small pages is slower. Where huge ones are off, this fails and changes nothing.
        #[cfg(target_os = "linux")]
        let _ = panels.advise(memmap2::Advice::HugePage);

        let mut columns = vec![0.0; COLUMNS * inputs];
        for panel in panels.chunks_mut(panel_bytes) {
            for column in columns.chunks_mut(inputs) {
                let Some(reader) = readers.iter_mut().find(|it| it.rows_left > 0) else { break };
                reader.read(column)?;
                scales.push(if is_quantized { quantize(column) } else { 1.0 });
            }
            with_rows!(format, P => pack::<P>(&columns, cast_slice_mut(panel)));
        }
        Ok(Self { format, inputs, outputs, panels, scales, _memory })
    }

    /// `x` has a row of inputs for each row of `out`.
    pub(super) fn multiply(
        &self,
        x: &[f32],
        out: &mut [f32],
        threads: &impl Threads,
    ) -> anyhow::Result<()> {
        let rows = out.len() / self.outputs;
        ensure!(x.len() == rows * self.inputs, "it takes rows of {}", self.inputs);
        let panels = self.outputs.div_ceil(COLUMNS).div_ceil(MOST_JOBS);
        let mut strips = column_strips(out, self.outputs, panels * COLUMNS);
        let jobs = strips.chunks_mut(rows.max(1)).zip((0..).step_by(panels));
        let jobs = jobs.map(|(out, first)| Strip { matrix: self, x, first, out });
        threads.for_each(jobs.collect(), Strip::dispatch)
    }

    /// Writes the weights of each of these outputs, as for the embedding of a token.
    pub(super) fn look_up(&self, ids: &[i64], out: &mut [f32]) -> anyhow::Result<()> {
        for (&id, out) in ids.iter().zip(out.chunks_mut(self.inputs)) {
            let id = usize::try_from(id).ok().filter(|&id| id < self.outputs);
            let id = id.with_context(|| format!("a token id is not below {}", self.outputs))?;
            with_rows!(self.format, P => {
                for (pair, out) in self.panel::<P>(id / COLUMNS).iter().zip(out.as_chunks_mut().0) {
                    *out = [0, 1].map(|row| pair.get(row, id % COLUMNS) * self.scales[id]);
                }
            });
        }
        Ok(())
    }

    fn panel<P: RowPair>(&self, index: usize) -> &[P] {
        &cast_slice(&self.panels)[index * self.inputs / 2..][..self.inputs / 2]
    }
}

/// Scales the weights to the range of an `i8`, and returns what undoes that.
fn quantize(weights: &mut [f32]) -> f32 {
    let step = weights.iter().fold(1e-20, |largest, x| x.abs().max(largest)) / 127.0;
    weights.iter_mut().for_each(|x| *x /= step);
    step / INT8_GAIN
}

/// `columns` lie one after another.
fn pack<P: RowPair>(columns: &[f32], panel: &mut [P]) {
    let len = columns.len() / COLUMNS;
    for (pair, row) in panel.iter_mut().zip((0..).step_by(2)) {
        let mut rows = [[0.0; COLUMNS]; 2];
        for (at, column) in columns.chunks_exact(len).enumerate().take(COLUMNS) {
            (rows[0][at], rows[1][at]) = (column[row], column[row + 1]);
        }
        *pair = P::pack(rows);
    }
}

/// Reads a matrix row by row, so that it is never in memory twice.
struct RowReader<'a> {
    source: Box<dyn Read + 'a>,
    element_type: i32,
    rows_left: usize,
    len: usize,
    bytes: Vec<u8>,
}

impl<'a> RowReader<'a> {
    fn new(weight: &'a Weight) -> anyhow::Result<Self> {
        let (element_type, name) = (weight.element_type, &weight.name);
        let &[rows, len] = &weight.dims[..] else { bail!("{name:?} is not a matrix") };
        let size = match element_type {
            element::F32 => 4,
            element::F16 | element::BF16 => 2,
            _ => bail!("{name:?} is not of f32, f16 or bf16"),
        };
        let source: Box<dyn Read> = match &weight.stored {
            Some(stored) => Box::new(std::io::BufReader::with_capacity(1 << 17, stored.reader()?)),
            None => Box::new(weight.raw_data.as_deref().unwrap_or_default()),
        };
        let (rows_left, len) = (usize::try_from(rows)?, usize::try_from(len)?);
        Ok(Self { source, element_type, rows_left, len, bytes: vec![0; len * size] })
    }

    fn read(&mut self, row: &mut [f32]) -> anyhow::Result<()> {
        fn convert<const N: usize>(bytes: &[u8], row: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            row.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, &bytes)| *x = read(bytes));
        }
        self.source.read_exact(&mut self.bytes)?;
        self.rows_left -= 1;
        match self.element_type {
            element::F16 => convert(&self.bytes, row, |it| f16::from_le_bytes(it).into()),
            element::BF16 => convert(&self.bytes, row, |it| bf16::from_le_bytes(it).into()),
            _ => convert(&self.bytes, row, f32::from_le_bytes),
        }
        Ok(())
    }
}

/// Some columns of a product, from the panel `first` on.
struct Strip<'a, 'b> {
    matrix: &'a Matrix,
    x: &'a [f32],
    first: usize,
    out: &'a mut [&'b mut [f32]],
}

impl SimdOp for Strip<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { matrix, x, first, out } = self;
        let rows = Rows { all: x, stride: matrix.inputs };
        let mut sums: SmallVec<[_; 2]> = smallvec![[0.0; COLUMNS]; out.len()];
        for (index, column) in (first..).zip((0..out[0].len()).step_by(COLUMNS)) {
            with_rows!(matrix.format, P => {
                let panel = matrix.panel::<P>(index);
                panel::multiply(isa, rows, (panel, panel.as_ptr_range().end), &mut sums);
            });
            let scales = &matrix.scales[index * COLUMNS..];
            for (row, sums) in out.iter_mut().zip(&mut sums) {
                for ((y, sum), scale) in row[column..].iter_mut().zip(&*sums).zip(scales) {
                    *y = sum * scale;
                }
                sums.fill(0.0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fanin::{Executor, Tensor};

    use super::*;

    #[test]
    fn a_product_equals_the_formula_and_no_row_depends_on_the_others() {
        let mut random = fastrand::Rng::with_seed(1);
        let budget = Executor::builder().build().unwrap().memory().clone();
        for case in 0..60 {
            let (rows, inputs) = (random.usize(..15), 2 * random.usize(1..20));
            let heights =
                [random.usize(1..70), random.usize(1..if case == 0 { 20_000 } else { 9 })];
            let mut numbers = |len| -> Vec<_> {
                (0..len).map(|_| bf16::from_f32(2.0 * random.f32() - 1.0)).collect()
            };
            let wide = |all: &[bf16]| all.iter().map(|x| x.to_f32()).collect::<Vec<_>>();
            let (x, parts) =
                (wide(&numbers(rows * inputs)), heights.map(|it| numbers(it * inputs)));
            let weights = wide(&parts.concat());
            let parts = parts.map(|part| match ([part.len() / inputs, inputs], case % 2) {
                (shape, 0) => Weight::of_tensor(&Tensor::new(shape, part).unwrap()),
                (shape, _) => Weight::of_tensor(&Tensor::new(shape, wide(&part)).unwrap()),
            });
            let is_quantized = case % 3 == 2;
            let matrix = Matrix::read(&parts.each_ref(), is_quantized, &budget).unwrap();

            let mut kept = vec![f32::NAN; weights.len()];
            matrix.look_up(&Vec::from_iter(0..matrix.outputs as i64), &mut kept).unwrap();
            let error = kept.iter().zip(&weights).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error <= if is_quantized { 0.501 / 127.0 } else { 0.0 }, "case {case}");

            let mut out = vec![f32::NAN; rows * matrix.outputs];
            matrix.multiply(&x, &mut out, &()).unwrap();
            for (x, out) in x.chunks(inputs).zip(out.chunks(matrix.outputs)) {
                for (y, weights) in out.iter().zip(kept.chunks(inputs)) {
                    let expected: f32 = x.iter().zip(weights).map(|(a, b)| a * b).sum();
                    assert!((y - expected).abs() < 1e-5, "case {case}");
                }
                let mut alone = vec![f32::NAN; matrix.outputs];
                matrix.multiply(x, &mut alone, &()).unwrap();
                assert_eq!(alone, out, "case {case}");
            }
        }
        assert_eq!(budget.used(), 0);
    }
}
