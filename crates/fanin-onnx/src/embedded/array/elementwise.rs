//! The loops around elementwise work.
//!
//! They deal with strides, broadcasting, reuse of buffers and threads, and call a kernel on short
//! contiguous blocks. So a kernel is one plain loop, compiled once for each type.

use rayon::prelude::*;

use super::element::{Stored, Type, with_word};
use super::reader::Reader;
use super::strided::{Array, broadcast_shapes};
use crate::embedded::context::Context;

/// Elements in a block, so that it stays in the first-level cache from one pass to the next.
const BLOCK: usize = 2048;
/// Fewer elements than this are not worth waking another thread for.
const SMALLEST_TASK: usize = 16 << 10;

/// Calls `work` on blocks of `out`, with the position of each. A block is a whole number of `unit`s.
pub(crate) fn in_parallel<T: Send>(
    out: &mut [T],
    unit: usize,
    work: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let block = BLOCK.next_multiple_of(unit.max(1));
    if out.len() < 2 * SMALLEST_TASK {
        out.chunks_mut(block).enumerate().for_each(|(index, own)| work(index * block, own));
    } else {
        let blocks =
            out.par_chunks_mut(block).enumerate().with_min_len(SMALLEST_TASK.div_ceil(block));
        blocks.for_each(|(index, own)| work(index * block, own));
    }
}

/// A new array of the same shape, whose elements `kernel` writes.
pub(crate) fn map<I: Stored, O: Stored>(
    cx: Context<'_>,
    x: &Array,
    kernel: &(dyn Fn(&[I], &mut [O]) + Sync),
) -> anyhow::Result<Array> {
    x.expect::<I>()?;
    let mut y = Array::new(cx, O::TYPE, x.shape())?;
    in_parallel(y.elements_mut()?, 1, &|start, out| {
        kernel(Reader::new(x, start).next(out.len()), out)
    });
    Ok(y)
}

/// `x` after `kernel` has changed its elements, in place if no other array shares them. The kernel is
/// given a whole number of `unit`s, and their position.
pub(crate) fn update<T: Stored>(
    cx: Context<'_>,
    mut x: Array,
    unit: usize,
    kernel: &(dyn Fn(usize, &mut [T]) + Sync),
) -> anyhow::Result<Array> {
    if x.is_writable() {
        in_parallel(x.elements_mut()?, unit, kernel);
        return Ok(x);
    }
    let mut y = Array::new(cx, x.ty(), x.shape())?;
    in_parallel(y.elements_mut()?, unit, &|start, out| {
        Reader::new(&x, start).fill(out);
        kernel(start, out);
    });
    Ok(y)
}

/// Broadcasts both, and lets `kernel` change the elements of `a` by those of `b`.
pub(crate) fn combine<T: Stored, U: Stored>(
    cx: Context<'_>,
    a: Array,
    b: Array,
    kernel: &(dyn Fn(&mut [T], &[U]) + Sync),
) -> anyhow::Result<Array> {
    b.expect::<U>()?;
    let shape = broadcast_shapes(a.shape(), b.shape())?;
    let (a, b) = (a.broadcast(&shape)?, b.broadcast(&shape)?);
    update(cx, a, 1, &|start, own| kernel(own, Reader::new(&b, start).next(own.len())))
}

/// Broadcasts both, and lets `kernel` write a truth value for each pair.
pub(crate) fn compare<T: Stored>(
    cx: Context<'_>,
    a: Array,
    b: Array,
    kernel: fn(&[T], &[T], &mut [u8]),
) -> anyhow::Result<Array> {
    a.expect::<T>().and(b.expect::<T>())?;
    let shape = broadcast_shapes(a.shape(), b.shape())?;
    let (a, b) = (a.broadcast(&shape)?, b.broadcast(&shape)?);
    let mut y = Array::new(cx, Type::Bool, &shape)?;
    in_parallel(y.elements_mut()?, 1, &|start, out| {
        let (mut a, mut b) = (Reader::new(&a, start), Reader::new(&b, start));
        kernel(a.next(out.len()), b.next(out.len()), out);
    });
    Ok(y)
}

impl Array {
    /// Itself if its elements lie in row-major order, and otherwise a copy in which they do.
    pub(crate) fn contiguous(self, cx: Context<'_>) -> anyhow::Result<Self> {
        if self.is_contiguous() { Ok(self) } else { self.writable(cx) }
    }

    /// Itself if it [is writable](Array::is_writable), and otherwise a copy.
    pub(crate) fn writable(self, cx: Context<'_>) -> anyhow::Result<Self> {
        if self.is_writable() {
            return Ok(self);
        }
        let ty = self.ty();
        let copy = with_word!(ty, W => update::<W>(cx, self.into_words(), 1, &|_, _| {}));
        Ok(copy?.typed(ty))
    }

    /// The same elements in another shape, copied if they are not contiguous.
    pub(crate) fn reshaped(self, cx: Context<'_>, shape: &[usize]) -> anyhow::Result<Self> {
        if self.shape() == shape { Ok(self) } else { self.contiguous(cx)?.reinterpreted(shape) }
    }
}
