//! The product of a few rows and a *panel*, which is 32 columns of a matrix, stored row after row.
//!
//! A decoder multiplies few rows at a time, so it mostly waits for memory. A general matrix product wants `f32` weights
//! and reads them in blocks. This one reads them once, in the order and the type in which they lie, and widens them in
//! registers. While it computes on one panel it fetches the next.

use bytemuck::Pod;
use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd};

pub(super) const COLUMNS: usize = 32;
const HALF: usize = COLUMNS / 2;
/// The most rows whose sums fit the registers.
const ROWS: usize = 6;
const CACHE_LINE: usize = 64;
/// A core gets more from memory if it reads in several places at once.
const STREAMS: usize = 4;

/// Two neighbouring rows of a panel, in one of the types that weights are kept in.
pub(super) trait RowPair: Pod {
    fn pack(rows: [[f32; COLUMNS]; 2]) -> Self;

    fn get(&self, row: usize, column: usize) -> f32;

    /// Two vectors of a row's elements. Those for each multiple of their length below [`HALF`] make up the row.
    fn load<I: Isa>(&self, isa: I, row: usize, at: usize) -> [I::F32; 2];

    /// The columns at which those two vectors start.
    #[inline(always)]
    fn columns(at: usize, _lanes: usize) -> [usize; 2] {
        [at, HALF + at]
    }
}

pub(super) type F32Rows = [[f32; COLUMNS]; 2];

impl RowPair for F32Rows {
    fn pack(rows: Self) -> Self {
        rows
    }

    fn get(&self, row: usize, column: usize) -> f32 {
        self[row][column]
    }

    #[inline(always)]
    fn load<I: Isa>(&self, isa: I, row: usize, at: usize) -> [I::F32; 2] {
        isa.f32().load_many(&self[row][2 * at..])
    }

    #[inline(always)]
    fn columns(at: usize, lanes: usize) -> [usize; 2] {
        [2 * at, 2 * at + lanes]
    }
}

/// A `bf16` is the upper half of an `f32`. Each word has one from the left of its row, and below it one from the right.
pub(super) type Bf16Rows = [[i32; HALF]; 2];

impl RowPair for Bf16Rows {
    fn pack(rows: F32Rows) -> Self {
        let word = |left: f32, right: f32| (left.to_bits() | right.to_bits() >> 16).cast_signed();
        rows.map(|row| std::array::from_fn(|column| word(row[column], row[HALF + column])))
    }

    fn get(&self, row: usize, column: usize) -> f32 {
        let word = self[row][column % HALF].cast_unsigned();
        f32::from_bits(word << (column / HALF * 16) & 0xffff_0000)
    }

    #[inline(always)]
    fn load<I: Isa>(&self, isa: I, row: usize, column: usize) -> [I::F32; 2] {
        let (ops, words) = (isa.i32(), isa.i32().load(&self[row][column..]));
        let left = ops.and(words, ops.splat(-1 << 16));
        [left.reinterpret_cast(), ops.shift_left::<16>(words).reinterpret_cast()]
    }
}

/// Each word has four `i8`: from its top, the first row's left and right, and then the second row's. They are read
/// as the top byte of an `i32`, which saves a shift, and so come out [`INT8_GAIN`] times as large as they went in.
pub(super) type Int8Rows = [i32; HALF];

pub(super) const INT8_GAIN: f32 = (1 << 24) as f32;

impl RowPair for Int8Rows {
    fn pack([first, second]: F32Rows) -> Self {
        std::array::from_fn(|at| {
            let four = [first[at], first[HALF + at], second[at], second[HALF + at]];
            i32::from_be_bytes(four.map(|x| (x + 0.5_f32.copysign(x)) as i8 as u8))
        })
    }

    fn get(&self, row: usize, column: usize) -> f32 {
        f32::from(self[column % HALF].to_be_bytes()[2 * row + column / HALF] as i8) * INT8_GAIN
    }

    #[inline(always)]
    fn load<I: Isa>(&self, isa: I, row: usize, column: usize) -> [I::F32; 2] {
        let (ops, words) = (isa.i32(), isa.i32().load(&self[column..]));
        let words = if row == 0 { words } else { ops.shift_left::<16>(words) };
        let (top, right) = (ops.splat(-1 << 24), ops.shift_left::<8>(words));
        [ops.to_float(ops.and(words, top)), ops.to_float(ops.and(right, top))]
    }
}

/// The left-hand side of a product: rows that start `stride` elements apart.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub(super) all: &'a [f32],
    pub(super) stride: usize,
}

/// Adds the product of `rows` and `panel` to `sums`, which says how many rows there are.
///
/// `next` is the panel that will be needed afterwards. It is only prefetched, so it may point anywhere.
#[inline(always)]
pub(super) fn multiply<I: Isa, P: RowPair>(
    isa: I,
    mut rows: Rows<'_>,
    (panel, next): (&[P], *const P),
    mut sums: &mut [[f32; COLUMNS]],
) {
    let (lanes, tiles) = (isa.f32().len(), sums.len().div_ceil(ROWS));
    // With few rows, a tile has to be wider to keep the processor busy.
    let is_wide = sums.len() <= 2 && lanes < HALF;
    let width = if is_wide { 2 * lanes } else { lanes };
    let passes = (tiles * HALF / width).max(1);
    let mut ahead = Prefetch { next: next.cast(), step: size_of::<P>().div_ceil(passes) };
    for tiles_left in (1..=tiles).rev() {
        let count = sums.len().div_ceil(tiles_left);
        let tile = sums.split_off_mut(..count).expect("the tiles add up to the rows");
        for column in (0..HALF).step_by(width) {
            let ahead = &mut ahead;
            match count {
                1 if is_wide => add_tile::<I, P, 1, 2>(isa, rows, panel, column, tile, ahead),
                2 if is_wide => add_tile::<I, P, 2, 2>(isa, rows, panel, column, tile, ahead),
                1 => add_tile::<I, P, 1, 1>(isa, rows, panel, column, tile, ahead),
                2 => add_tile::<I, P, 2, 1>(isa, rows, panel, column, tile, ahead),
                3 => add_tile::<I, P, 3, 1>(isa, rows, panel, column, tile, ahead),
                4 => add_tile::<I, P, 4, 1>(isa, rows, panel, column, tile, ahead),
                5 => add_tile::<I, P, 5, 1>(isa, rows, panel, column, tile, ahead),
                _ => add_tile::<I, P, ROWS, 1>(isa, rows, panel, column, tile, ahead),
            }
        }
        rows.all = rows.all.get(count * rows.stride..).unwrap_or_default();
    }
}

/// Spreads the fetching of the next panel evenly over all passes through this one.
#[derive(Clone, Copy)]
struct Prefetch {
    next: *const f32,
    /// In bytes, for each pair of rows.
    step: usize,
}

/// `HEIGHT` rows of the product, and `WIDTH` vectors from `column` on in each half of them.
#[inline(always)]
fn add_tile<I: Isa, P: RowPair, const HEIGHT: usize, const WIDTH: usize>(
    isa: I,
    rows: Rows<'_>,
    panel: &[P],
    column: usize,
    tile: &mut [[f32; COLUMNS]],
    ahead: &mut Prefetch,
) {
    let (ops, lanes) = (isa.f32(), isa.f32().len());
    assert!(column <= HALF && column + WIDTH * lanes <= HALF);
    let (mut sums, mut factors) = ([[[ops.zero(); 2]; WIDTH]; HEIGHT], [&[][..]; HEIGHT]);
    for row in 0..HEIGHT {
        factors[row] = &rows.all[row * rows.stride..].as_chunks::<2>().0[..panel.len()];
        for (at, sum) in sums[row].as_flattened_mut().iter_mut().enumerate() {
            *sum = ops.load(&tile[row][P::columns(column + at / 2 * lanes, lanes)[at % 2]..]);
        }
    }
    let (Prefetch { next, step }, stream) = (*ahead, size_of_val(panel) / STREAMS);
    for (index, pair) in panel.iter().enumerate() {
        let wanted = next.wrapping_byte_add(index % STREAMS * stream + index / STREAMS * step);
        for line in 0..(size_of::<P>() * WIDTH * lanes / HALF).div_ceil(CACHE_LINE) {
            ops.prefetch(wanted.wrapping_byte_add(line * CACHE_LINE));
        }

        #[expect(
            clippy::needless_range_loop,
            reason = "these loops unroll, to keep `sums` in registers"
        )]
        for half in 0..2 {
            for at in 0..WIDTH {
                let [left, right] = pair.load(isa, half, column + at * lanes);
                for row in 0..HEIGHT {
                    let (factor, [a, b]) = (ops.splat(factors[row][index][half]), sums[row][at]);
                    sums[row][at] = [ops.mul_add(factor, left, a), ops.mul_add(factor, right, b)];
                }
            }
        }
    }
    ahead.next = next.wrapping_byte_add(panel.len() / STREAMS * step);
    for row in 0..HEIGHT {
        for (at, &sum) in sums[row].as_flattened().iter().enumerate() {
            ops.store(sum, &mut tile[row][P::columns(column + at / 2 * lanes, lanes)[at % 2]..]);
        }
    }
}
