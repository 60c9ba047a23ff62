//! An array, and the views of it that copy nothing.

use std::fmt;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fanin::{Error, ErrorKind, Tensor};
use smallvec::SmallVec;

use super::element::{Stored, Type, with_stored};
use crate::embedded::arena::Buffer;
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;

pub(crate) type Shape = SmallVec<[usize; 5]>;
type Strides = SmallVec<[isize; 5]>;

/// More than any memory holds, and few enough that no product of an extent and a size overflows.
const MOST_ELEMENTS: usize = isize::MAX as usize >> 8;

#[derive(Clone)]
pub(crate) struct Array {
    ty: Type,
    shape: Shape,
    /// In elements. Zero repeats an element, and a negative one runs backwards.
    strides: Strides,
    offset: usize,
    storage: Arc<Storage>,
}

pub(super) enum Storage {
    Owned(Buffer),
    /// One of the call's inputs as the caller gave it, and how to find its elements.
    Input(Tensor, fn(&Tensor) -> &[u8]),
}

impl Array {
    /// A contiguous array for the caller to fill. Until then its elements are arbitrary.
    pub(crate) fn new(cx: Context<'_>, ty: Type, shape: &[usize]) -> anyhow::Result<Self> {
        let buffer = cx.arena.allocate(ty.size(), element_count(shape)?)?;
        Ok(Self::over(ty, shape, Storage::Owned(buffer)))
    }

    pub(crate) fn from_slice<T: Stored>(
        cx: Context<'_>,
        shape: &[usize],
        elements: &[T],
    ) -> anyhow::Result<Self> {
        Self::from_fn(cx, shape, |at| elements[at])
    }

    /// Each element follows from its position in row-major order.
    pub(crate) fn from_fn<T: Stored>(
        cx: Context<'_>,
        shape: &[usize],
        mut element: impl FnMut(usize) -> T,
    ) -> anyhow::Result<Self> {
        let mut array = Self::new(cx, T::TYPE, shape)?;
        array.elements_mut()?.iter_mut().enumerate().for_each(|(at, own)| *own = element(at));
        Ok(array)
    }

    pub(crate) fn from_vec<T: Stored>(
        cx: Context<'_>,
        shape: &[usize],
        elements: Vec<T>,
    ) -> anyhow::Result<Self> {
        Ok(Self::over(T::TYPE, shape, Storage::Owned(cx.arena.adopt(elements)?)))
    }

    /// An integer type takes the nearest value that it has.
    pub(crate) fn scalar(cx: Context<'_>, ty: Type, value: f64) -> anyhow::Result<Self> {
        let scalar = with_stored!(ty, T => Self::from_slice(cx, &[], &[value as T]));
        Ok(scalar?.typed(ty))
    }

    pub(crate) fn full(
        cx: Context<'_>,
        ty: Type,
        shape: &[usize],
        value: f64,
    ) -> anyhow::Result<Self> {
        Self::scalar(cx, ty, value)?.broadcast(shape)
    }

    pub(super) fn over(ty: Type, shape: &[usize], storage: Storage) -> Self {
        let strides = contiguous_strides(shape);
        Self { ty, shape: shape.into(), strides, offset: 0, storage: Arc::new(storage) }
    }

    pub(crate) fn ty(&self) -> Type {
        self.ty
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub(crate) fn dims<const N: usize>(&self) -> anyhow::Result<[usize; N]> {
        self.shape().try_into().map_err(|_| anyhow!("expected {N} axes, got {self}"))
    }

    /// Resolves an axis that may count from the end.
    pub(crate) fn axis(&self, axis: i64) -> anyhow::Result<usize> {
        let rank = self.rank() as i64;
        ensure!((-rank..rank).contains(&axis), "{self} has no axis {axis}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let is_in_order = axes.all(|(&extent, &stride)| {
            let is_next = extent == 1 || stride == expected;
            expected *= extent as isize;
            is_next
        });
        is_in_order || self.is_empty()
    }

    /// Whether [`Array::elements_mut`] may be called.
    pub(crate) fn is_writable(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
            && matches!(*self.storage, Storage::Owned(_))
            && self.is_contiguous()
    }

    /// Fails unless its elements are stored as `T`.
    pub(crate) fn expect<T: Stored>(&self) -> anyhow::Result<()> {
        if self.ty.stored() != T::TYPE {
            unsupported!("with elements of type {}", self.ty);
        }
        Ok(())
    }

    /// The whole buffer, and the position of the first element in it. `T` must be of the elements' size.
    pub(crate) fn buffer<T: Pod>(&self) -> (&[T], usize) {
        let bytes = match &*self.storage {
            _ if self.is_empty() => return (&[], 0),
            Storage::Owned(buffer) => buffer.bytes(),
            Storage::Input(tensor, bytes) => bytes(tensor),
        };
        (cast_slice(bytes), self.offset)
    }

    /// # Panics
    /// Unless it is contiguous.
    pub(crate) fn elements<T: Stored>(&self) -> anyhow::Result<&[T]> {
        self.expect::<T>()?;
        assert!(self.is_contiguous(), "a strided array has no slice");
        let (buffer, start) = self.buffer();
        Ok(&buffer[start..start + self.len()])
    }

    /// # Panics
    /// Unless it [is writable](Array::is_writable).
    pub(crate) fn elements_mut<T: Stored>(&mut self) -> anyhow::Result<&mut [T]> {
        self.expect::<T>()?;
        assert!(self.is_contiguous(), "a strided array has no slice");
        let range = self.offset..self.offset + self.len();
        match Arc::get_mut(&mut self.storage) {
            _ if range.is_empty() => Ok(&mut []),
            Some(Storage::Owned(buffer)) => Ok(&mut cast_slice_mut(buffer.bytes_mut())[range]),
            _ => panic!("a shared array cannot be written"),
        }
    }

    /// Its buffer, if it is the only view and starts where the buffer does.
    pub(crate) fn into_buffer(self) -> Result<Buffer, Self> {
        if !self.is_writable() || self.offset != 0 {
            return Err(self);
        }
        match Arc::into_inner(self.storage) {
            Some(Storage::Owned(buffer)) => Ok(buffer),
            _ => unreachable!("a writable array owns its buffer"),
        }
    }

    /// The same bits as another type of the same size in memory.
    pub(crate) fn typed(self, ty: Type) -> Self {
        assert_eq!(ty.size(), self.ty.size());
        Self { ty, ..self }
    }

    /// The same bits as unsigned integers, for work that only moves them.
    pub(crate) fn into_words(self) -> Self {
        let word = self.ty.word();
        self.typed(word)
    }

    /// `len` elements of `axis`, from `start` on and `step` apart. All of them must exist.
    pub(crate) fn stepped(mut self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        if len > 0 {
            self.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        self.shape[axis] = len;
        self.strides[axis] *= if len > 1 { step } else { 1 };
        self
    }

    pub(crate) fn narrowed(self, axis: usize, start: usize, len: usize) -> Self {
        self.stepped(axis, start, len, 1)
    }

    pub(crate) fn reversed(self, axis: usize) -> Self {
        let len = self.shape[axis];
        self.stepped(axis, len.saturating_sub(1), len, -1)
    }

    /// The part at `index` along `axis`, without that axis.
    pub(crate) fn at(&self, axis: usize, index: usize) -> Self {
        self.clone().narrowed(axis, index, 1).squeezed(axis)
    }

    /// Without `axis`, whose extent must be 1.
    pub(crate) fn squeezed(mut self, axis: usize) -> Self {
        self.shape.remove(axis);
        self.strides.remove(axis);
        self
    }

    pub(crate) fn unsqueezed(mut self, axis: usize) -> Self {
        self.shape.insert(axis, 1);
        self.strides.insert(axis, 0);
        self
    }

    /// With axes of extent 1 appended, up to `rank`.
    pub(crate) fn with_trailing_axes(self, rank: usize) -> Self {
        (self.rank()..rank).fold(self, Self::unsqueezed)
    }

    /// `order` must name each axis once.
    pub(crate) fn permuted(self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        let strides = order.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, ..self }
    }

    pub(crate) fn moved(mut self, from: usize, to: usize) -> Self {
        let (extent, stride) = (self.shape.remove(from), self.strides.remove(from));
        self.shape.insert(to, extent);
        self.strides.insert(to, stride);
        self
    }

    /// With its last two axes swapped, if it has two.
    pub(crate) fn transposed(self) -> Self {
        match self.rank() {
            0 | 1 => self,
            rank => self.moved(rank - 1, rank - 2),
        }
    }

    /// The elements whose indices along `kept` and `dropped` are equal. Both have the same extent.
    pub(crate) fn diagonal(mut self, kept: usize, dropped: usize) -> Self {
        self.strides[kept] += self.strides[dropped];
        self.squeezed(dropped)
    }

    /// Makes `axis` count the windows that start `stride` apart, and appends an axis for the `size`
    /// elements of each, which are `dilation` apart. All of them must exist.
    pub(crate) fn windows(
        mut self,
        axis: usize,
        [count, stride]: [usize; 2],
        [size, dilation]: [usize; 2],
    ) -> anyhow::Result<Self> {
        self.shape.push(size);
        self.strides.push(self.strides[axis] * if size > 1 { dilation as isize } else { 1 });
        let windows = self.stepped(axis, 0, count, stride as isize);
        element_count(&windows.shape).map(|_| windows)
    }

    pub(crate) fn broadcast(self, shape: &[usize]) -> anyhow::Result<Self> {
        if self.shape() == shape {
            return Ok(self);
        }
        let own = self.shape.iter().zip(&self.strides).rev();
        let fits = |((&own, _), &wanted): ((&usize, _), &usize)| own == wanted || own == 1;
        ensure!(
            self.rank() <= shape.len() && own.clone().zip(shape.iter().rev()).all(fits),
            "cannot broadcast {self} to {shape:?}"
        );
        element_count(shape)?;
        let mut strides = Strides::from_elem(0, shape.len());
        for (stride, (&extent, &own)) in strides.iter_mut().rev().zip(own) {
            *stride = if extent == 1 { 0 } else { own };
        }
        Ok(Self { shape: shape.into(), strides, ..self })
    }

    /// The same elements in another shape. It must be contiguous.
    pub(super) fn reinterpreted(self, shape: &[usize]) -> anyhow::Result<Self> {
        ensure!(element_count(shape)? == self.len(), "cannot reshape {self} to {shape:?}");
        Ok(Self { shape: shape.into(), strides: contiguous_strides(shape), ..self })
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.ty, self.shape())
    }
}

/// The shape that both broadcast to.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> anyhow::Result<Shape> {
    let (mut longer, shorter) =
        if a.len() >= b.len() { (Shape::from(a), b) } else { (b.into(), a) };
    for (extent, &other) in longer.iter_mut().rev().zip(shorter.iter().rev()) {
        ensure!(
            *extent == other || *extent == 1 || other == 1,
            "cannot broadcast {a:?} with {b:?}"
        );
        if *extent == 1 {
            *extent = other;
        }
    }
    Ok(longer)
}

/// An empty axis does not excuse the others, so the product of any of an array's extents fits.
fn element_count(shape: &[usize]) -> anyhow::Result<usize> {
    let bound =
        shape.iter().fold(1_usize, |product, &extent| product.saturating_mul(extent.max(1)));
    if bound > MOST_ELEMENTS {
        let message = format!("no memory can hold a tensor of shape {shape:?}");
        return Err(Error::new(ErrorKind::OutOfMemory, message).into());
    }
    Ok(shape.iter().product())
}

fn contiguous_strides(shape: &[usize]) -> Strides {
    let (mut strides, mut next) = (Strides::from_elem(0, shape.len()), 1);
    for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
        *stride = next;
        next *= extent as isize;
    }
    strides
}
