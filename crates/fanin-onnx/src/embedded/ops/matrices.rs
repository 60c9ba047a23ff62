//! An array's last two axes as the matrices that rten's products take.

use rten_tensor::Matrix;

use crate::embedded::array::{Array, Stored};
use crate::embedded::context::Context;

/// A batch of matrices, none of them empty, whose rows or columns are contiguous.
pub(super) struct Matrices(Array);

impl Matrices {
    /// Copies `x` only if its strides do not suit, and repeats it over `batch`.
    pub(super) fn new(cx: Context<'_>, x: Array, batch: &[usize]) -> anyhow::Result<Self> {
        let (shape @ [rows, columns], [down, across]) = layout(&x);
        let suits = across == 1 && down >= columns as isize || down == 1 && across >= rows as isize;
        let x = if suits { x } else { x.contiguous(cx)? };
        Ok(Self(x.broadcast(&[batch, &shape].concat())?))
    }

    /// The matrix at `index` in the batch's row-major order. `T` must be the type that it is stored as.
    pub(super) fn at<T: Stored>(&self, mut index: usize) -> Matrix<'_, T> {
        let ((buffer, mut start), (shape, strides)) = (self.0.buffer(), layout(&self.0));
        for (&extent, &stride) in self.0.shape().iter().zip(self.0.strides()).rev().skip(2) {
            start = start.wrapping_add_signed((index % extent) as isize * stride);
            index /= extent;
        }
        Matrix::from_slice_with_strides(shape, &buffer[start..], strides.map(isize::cast_unsigned))
            .expect("a view lies within its buffer")
    }
}

/// The extents and strides of the last two axes. An extent of 1 gets the stride that it would have in a copy.
fn layout(x: &Array) -> ([usize; 2], [isize; 2]) {
    let last = x.rank() - 1;
    let (rows, columns) = (x.shape()[last - 1], x.shape()[last]);
    let across = if columns == 1 { 1 } else { x.strides()[last] };
    let down = if rows == 1 { across * columns as isize } else { x.strides()[last - 1] };
    ([rows, columns], [down, across])
}
