//! Exact products of 8-bit integers, on rten's kernels for `u8` times `i8`.
//!
//! On x86-64 without VNNI those kernels add each two neighbouring products in 16 bits, and saturate. So two
//! neighbouring weights that could overflow are halved, and the other halves are multiplied apart.

use std::sync::Arc;

use anyhow::ensure;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedBMatrix, QuantParams};
use rten_tensor::Matrix;

use super::matmul::{PANEL, Product, rows_per_piece, transposed_if};
use super::node::Node;
use crate::embedded::arena::Charge;
use crate::embedded::array::{Array, Shape, Type, in_parallel, update};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::scope::Constant;
use crate::embedded::value::Inputs;

type Gemm = GemmExecutor<u8, i8, i32>;

/// Where fewer than one weight in this many is halved, a list of them is faster than a second product.
const SPARSE: usize = 128;

/// 8-bit integers, and the value among them that stands for zero.
#[derive(Clone)]
pub(super) struct Quantized {
    pub(super) values: Array,
    pub(super) zero: Array,
}

impl Quantized {
    pub(super) fn new(cx: Context<'_>, values: Array, zero: Option<Array>) -> anyhow::Result<Self> {
        if !matches!(values.ty(), Type::I8 | Type::U8) {
            unsupported!("with elements of type {}", values.ty());
        }
        let zero = zero.map_or_else(|| Array::scalar(cx, values.ty(), 0.0), Ok)?;
        ensure!(zero.ty() == values.ty(), "the zero point {zero} does not fit {values}");
        let zero = if zero.len() == 1 { zero.reshaped(cx, &[])? } else { zero };
        Ok(Self { values, zero })
    }

    /// The same numbers as `i8` or as `u8`. Flipping the top bit moves them and their zero alike, by 128.
    pub(super) fn shifted_to(self, cx: Context<'_>, ty: Type) -> anyhow::Result<Self> {
        if self.values.ty() == ty {
            return Ok(self);
        }
        let flip = |x: Array| {
            update::<u8>(cx, x.into_words(), 1, &|_, all| all.iter_mut().for_each(|x| *x ^= 0x80))
        };
        Ok(Self { values: flip(self.values)?.typed(ty), zero: flip(self.zero)?.typed(ty) })
    }
}

/// A matrix that is ready to be the right-hand side.
pub(super) struct PackedInts {
    main: PackedBMatrix<i8>,
    halves: Halves,
    _charge: Charge,
}

/// What was taken off the weights that could overflow.
enum Halves {
    /// The row, the column and the amount of each.
    Few(Vec<(u32, u32, i8)>),
    Many(PackedBMatrix<i8>),
}

impl PackedInts {
    /// `b` is a matrix that is not empty, with one zero point or one for each column.
    pub(super) fn new(cx: Context<'_>, b: Quantized) -> anyhow::Result<Self> {
        let (b, gemm) = (b.shifted_to(cx, Type::I8)?, Gemm::new());
        let shape @ [depth, columns] = b.values.dims()?;
        let zeros = b.zero.broadcast(&[1, columns])?.contiguous(cx)?;
        let mut main = b.values.writable(cx)?;
        let mut halves = Array::full(cx, Type::I8, &shape, 0.0)?;
        let mut count = 0;
        if gemm.may_saturate() {
            halves = halves.writable(cx)?;
            count = halve_risky_pairs(main.elements_mut()?, halves.elements_mut()?, columns);
        }

        // Each panel also holds the sums and the zero points of its columns.
        let packed_bytes = (depth.next_multiple_of(4) + 8 * depth.div_ceil(1024))
            * columns.next_multiple_of(PANEL);
        let mut charge = cx.arena.charge(packed_bytes as u64)?;
        let quantization = QuantParams { zero_point: zeros.elements()? };
        let main =
            gemm.prepack_b_quantized(Matrix::from_data(shape, main.elements()?), quantization)?;
        let halves = if count == 0 {
            Halves::Few(Vec::new())
        } else if count <= depth * columns / SPARSE {
            charge.grow((count * size_of::<(u32, u32, i8)>()) as u64)?;
            let taken = halves.elements::<i8>()?.iter().enumerate().filter(|&(_, &half)| half != 0);
            Halves::Few(
                taken
                    .map(|(at, &half)| ((at / columns) as u32, (at % columns) as u32, half))
                    .collect(),
            )
        } else {
            charge.grow(packed_bytes as u64)?;
            Halves::Many(gemm.prepack_b(Matrix::from_data(shape, halves.elements()?)))
        };
        Ok(Self { main, halves, _charge: charge })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.main.rows(), self.main.cols()]
    }

    /// `a` holds contiguous rows, and `zeros` the zero point of each.
    pub(super) fn multiply(
        &self,
        cx: Context<'_>,
        a: &[u8],
        zeros: &[u8],
        out: &mut [i32],
    ) -> anyhow::Result<()> {
        let (gemm, [depth, columns]) = (Gemm::new(), self.shape());
        let step = rows_per_piece(depth, columns);
        for ((a, zeros), out) in
            a.chunks(step * depth).zip(zeros.chunks(step)).zip(out.chunks_mut(step * columns))
        {
            cx.check_cancelled()?;
            let add_product = |out: &mut [i32], b, beta| {
                let options = GemmOptions {
                    beta,
                    a_quant: Some(QuantParams { zero_point: zeros }),
                    ..Default::default()
                };
                gemm.gemm(
                    out,
                    GemmInputA::Unpacked(Matrix::from_data([zeros.len(), depth], a)),
                    GemmInputB::Packed(b),
                    options,
                )
            };
            add_product(out, &self.main, 0)?;
            match &self.halves {
                Halves::Many(halves) => add_product(out, halves, 1)?,
                Halves::Few(halves) if halves.is_empty() => {}
                Halves::Few(halves) => in_parallel(out, columns, &|start, block| {
                    for (row, sums) in (start / columns..).zip(block.chunks_mut(columns)) {
                        let (a, zero) = (&a[row * depth..][..depth], i32::from(zeros[row]));
                        for &(step, column, half) in halves {
                            let sum = &mut sums[column as usize];
                            *sum = sum.wrapping_add(
                                (i32::from(a[step as usize]) - zero) * i32::from(half),
                            );
                        }
                    }
                }),
            }
        }
        Ok(())
    }
}

/// Moves half of each pair of weights that, times 255 each, leaves 16 bits. Returns how many weights it has halved.
fn halve_risky_pairs(weights: &mut [i8], halves: &mut [i8], columns: usize) -> usize {
    let mut count = 0;
    for (pair, taken) in
        weights.chunks_exact_mut(2 * columns).zip(halves.chunks_exact_mut(2 * columns))
    {
        for column in 0..columns {
            if (i16::from(pair[column]) + i16::from(pair[columns + column])).abs() > 128 {
                for at in [column, columns + column] {
                    taken[at] = pair[at] / 2;
                    pair[at] -= taken[at];
                }
                count += 2;
            }
        }
    }
    count
}

/// The inputs that are a product's right-hand side and its zero point. Constant ones are packed at load.
pub(super) enum IntWeights {
    Packed(Arc<PackedInts>),
    Inputs { values: usize, zero: usize, is_transposed: bool },
}

impl IntWeights {
    pub(super) fn read(
        node: &Node<'_>,
        [values, zero]: [usize; 2],
        is_transposed: bool,
    ) -> anyhow::Result<Self> {
        let is_matrix = |(_, shape): (_, Shape)| shape.len() == 2 && !shape.contains(&0);
        if !node.constant(values).and_then(|own| own.type_and_shape()).is_some_and(is_matrix)
            || node.is_variable(zero)
        {
            return Ok(Self::Inputs { values, zero, is_transposed });
        }
        let form = format!(
            "zero point: {:?}, transposed: {is_transposed}",
            node.constant(zero).map(Constant::id)
        );
        let packed = node.prepare(values, form, |b| {
            let zero = node.constant(zero).map(|zero| zero.array(node.cx)).transpose()?;
            PackedInts::new(
                node.cx,
                Quantized::new(node.cx, transposed_if(is_transposed, b), zero)?,
            )
        });
        Ok(Self::Packed(packed?))
    }

    /// The `i32` product of `a` and these weights. A zero point of `a` that is a vector has one for each row.
    pub(super) fn apply(
        &self,
        cx: Context<'_>,
        a: Quantized,
        inputs: &mut Inputs<'_>,
    ) -> anyhow::Result<Array> {
        let b = match *self {
            Self::Packed(ref b) => {
                return by_rows(cx, a, &b.shape(), |_, a, zeros, out| {
                    b.multiply(cx, a, zeros, out)
                });
            }
            Self::Inputs { values, zero, is_transposed } => Quantized::new(
                cx,
                transposed_if(is_transposed, inputs.array(values)?),
                inputs.optional(zero)?,
            )?,
        };
        let shape = Shape::from(b.values.shape());
        by_rows(cx, a, &shape, |&Product { ref batch, rows, depth, columns, .. }, a, zeros, out| {
            let values = b.values.with_trailing_axes(2);
            if values.rank() == 2 {
                return PackedInts::new(cx, Quantized { values, ..b })?.multiply(cx, a, zeros, out);
            }
            let count = batch.iter().product();
            let listed = |x: Array, rows| {
                x.broadcast(&[&batch[..], &[rows, columns]].concat())?
                    .reshaped(cx, &[count, rows, columns])
            };
            let (values, zero) = (listed(values, depth)?, listed(b.zero, 1)?);
            let matrices =
                a.chunks(rows * depth).zip(zeros.chunks(rows)).zip(out.chunks_mut(rows * columns));
            matrices.enumerate().try_for_each(|(index, ((a, zeros), out))| {
                let b = Quantized { values: values.at(0, index), zero: zero.at(0, index) };
                PackedInts::new(cx, b)?.multiply(cx, a, zeros, out)
            })
        })
    }
}

/// The product of `a` and an array of shape `b`. Unless that is empty, `multiply` computes it from the
/// contiguous rows of `a` and their zero points.
pub(super) fn by_rows(
    cx: Context<'_>,
    a: Quantized,
    b: &[usize],
    multiply: impl FnOnce(&Product, &[u8], &[u8], &mut [i32]) -> anyhow::Result<()>,
) -> anyhow::Result<Array> {
    let product = Product::of(a.values.shape(), b)?;
    if product.depth == 0 || product.result.contains(&0) {
        return Array::full(cx, Type::I32, &product.result, 0.0);
    }
    let Quantized { values, zero } = a.shifted_to(cx, Type::U8)?;
    let rows_of = |x: Array, width| {
        x.broadcast(&[&product.batch[..], &[product.rows, width]].concat())?.contiguous(cx)
    };
    let zeros = rows_of(if zero.rank() == 1 { zero.unsqueezed(1) } else { zero }, 1)?;
    let (values, mut y) =
        (rows_of(values, product.depth)?, Array::new(cx, Type::I32, &product.result)?);
    multiply(&product, values.elements()?, zeros.elements()?, y.elements_mut()?)?;
    Ok(y)
}
