//! Reading the elements of any view in row-major order.

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::strided::Array;

#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    stride: isize,
    index: usize,
}

/// A position in an array. `T` is any type of its elements' size.
pub(crate) struct Reader<'a, T> {
    buffer: &'a [T],
    position: usize,
    /// The innermost first. Neighbours that step through memory as one axis would are merged.
    axes: SmallVec<[Axis; 5]>,
    /// Holds what [`Reader::next`] returns, where the array does not.
    scratch: Vec<T>,
}

impl<'a, T: Pod> Reader<'a, T> {
    /// Starts at element `start`.
    pub(crate) fn new(array: &'a Array, start: usize) -> Self {
        let mut axes: SmallVec<[Axis; 5]> = SmallVec::new();
        let own = array.shape().iter().zip(array.strides()).rev();
        for (&extent, &stride) in own.filter(|&(&extent, _)| extent > 1) {
            match axes.last_mut() {
                Some(inner) if stride == inner.stride * inner.extent as isize => {
                    inner.extent *= extent
                }
                _ => axes.push(Axis { extent, stride, index: 0 }),
            }
        }
        if axes.is_empty() {
            axes = smallvec![Axis { extent: 1, stride: 1, index: 0 }];
        }
        let ((buffer, mut position), mut rest) = (array.buffer(), start);
        for axis in axes.iter_mut() {
            if rest == 0 {
                break;
            }
            (axis.index, rest) = (rest % axis.extent, rest / axis.extent);
            position = position.wrapping_add_signed(axis.index as isize * axis.stride);
        }
        Self { buffer, position, axes, scratch: Vec::new() }
    }

    /// Copies the next elements to `out`.
    pub(crate) fn fill(&mut self, mut out: &mut [T]) {
        while !out.is_empty() {
            let Axis { extent, stride, index } = self.axes[0];
            let (run, rest) = out.split_at_mut(out.len().min(extent - index));
            match stride {
                0 => run.fill(self.buffer[self.position]),
                1 => run.copy_from_slice(&self.buffer[self.position..][..run.len()]),
                _ => {
                    for (step, element) in (0..).zip(run.iter_mut()) {
                        *element = self.buffer[self.position.wrapping_add_signed(step * stride)];
                    }
                }
            }
            self.advance(run.len());
            out = rest;
        }
    }

    /// The next `len` elements, which are copied only if they do not lie in a row.
    pub(crate) fn next(&mut self, len: usize) -> &[T] {
        let Axis { extent, stride, index } = self.axes[0];
        if stride == 1 && (1..=extent - index).contains(&len) {
            let run = &self.buffer[self.position..][..len];
            self.advance(len);
            return run;
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(len, T::zeroed());
        self.fill(&mut scratch);
        self.scratch = scratch;
        &self.scratch
    }

    /// Moves on by `steps`, which must not pass the end of the innermost axis.
    #[inline]
    fn advance(&mut self, mut steps: usize) {
        for axis in self.axes.iter_mut() {
            axis.index += steps;
            self.position = self.position.wrapping_add_signed(steps as isize * axis.stride);
            if axis.index < axis.extent {
                return;
            }
            self.position =
                self.position.wrapping_add_signed(-(axis.extent as isize) * axis.stride);
            (axis.index, steps) = (0, 1);
        }
    }
}
