use std::sync::Arc;

use crate::error::Problem;
use crate::storage::{Header, Storage, Store, element_count, reserve};
use crate::{DType, Element, Tensor, TensorError, with_element};

/// A tensor with one owner, who may write to it. [`TensorMut::freeze`] shares it for free.
// Invariant: no other handle to the header exists, and it owns a writable store. That is why
// no `&Tensor`, which could be cloned, is ever handed out.
#[derive(Debug, PartialEq)]
pub struct TensorMut(pub(crate) Tensor);

impl TensorMut {
    /// Wraps `elements`.
    ///
    /// # Errors
    /// If `shape` overflows or does not have exactly that many elements.
    pub fn new<T: Element>(
        shape: impl AsRef<[usize]>,
        elements: Vec<T>,
    ) -> Result<Self, TensorError> {
        Tensor::new(shape, elements).map(Self)
    }

    /// Wraps writable memory that something else owns, such as a device's pinned memory. The owner
    /// is dropped with the last tensor that uses it.
    ///
    /// # Errors
    /// As [`TensorMut::new`].
    pub fn from_owner<T: Element>(
        shape: impl AsRef<[usize]>,
        owner: impl AsRef<[T]> + AsMut<[T]> + Send + Sync + 'static,
    ) -> Result<Self, TensorError> {
        let store = Store::ForeignMut(Box::new(owner));
        let len = store.as_slice().len();
        Tensor::checked(T::DTYPE, shape.as_ref(), len, Storage::owned(store)).map(Self)
    }

    /// Allocates a tensor of zeros, `false` or empty strings.
    ///
    /// # Errors
    /// If `shape` overflows or the allocator refuses.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self, TensorError> {
        let shape = shape.as_ref();
        let len = element_count(shape)?;
        with_element!(dtype, T => {
            let mut elements = reserve::<T>(len, shape)?;
            elements.resize(len, T::default());
            Self::new(shape, elements)
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// How many elements the buffer holds, which [`TensorMut::reset`] may use.
    pub fn capacity(&self) -> usize {
        match &self.0.0.storage {
            Storage::Owned { store, .. } => store.len(),
            Storage::View { .. } | Storage::Device(_) => {
                unreachable!("a TensorMut owns its storage")
            }
        }
    }

    /// The elements, last axis fastest.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        self.0.as_slice()
    }

    /// The elements, to write to.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        let len = self.0.len();
        match self.store_mut()? {
            Store::Vec(elements) => Ok(&mut elements[..len]),
            Store::ForeignMut(owner) => Ok(&mut (**owner).as_mut()[..len]),
            Store::Foreign(_) => unreachable!("a TensorMut's store is writable"),
        }
    }

    /// Turns the buffer into zeros of another shape, without allocating.
    ///
    /// # Errors
    /// If the buffer is of another type than `dtype`, or too small. It is then unchanged.
    pub fn reset(&mut self, dtype: DType, shape: impl AsRef<[usize]>) -> Result<(), TensorError> {
        self.set_shape(dtype, shape.as_ref())?;
        with_element!(dtype, T => self.as_mut_slice::<T>()?.fill(T::default()));
        Ok(())
    }

    /// Takes the shape and elements of `source`, without allocating.
    ///
    /// # Errors
    /// As [`TensorMut::reset`], or if `source` is not on the host.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<(), TensorError> {
        with_element!(source.dtype(), T => {
            let elements = source.as_slice::<T>()?;
            self.set_shape(source.dtype(), source.shape())?;
            self.as_mut_slice::<T>()?.clone_from_slice(elements);
        });
        Ok(())
    }

    /// Sets every element to the only one of `value`.
    ///
    /// # Errors
    /// If `value` is of another type, is not on the host, or does not have exactly one element.
    pub fn fill(&mut self, value: &Tensor) -> Result<(), TensorError> {
        with_element!(self.dtype(), T => {
            let value = value.reshape([])?;
            let value = &value.as_slice::<T>()?[0];
            self.as_mut_slice::<T>()?.iter_mut().for_each(|element| element.clone_from(value));
        });
        Ok(())
    }

    /// Copies the rows of `source` to those from `first_row` on. Along every other axis it copies as
    /// much as both tensors have, so it pads into a larger one and trims into a smaller one.
    ///
    /// # Errors
    /// If the types or ranks differ, `source` is not on the host, or its rows do not fit.
    pub fn paste(&mut self, first_row: usize, source: &Tensor) -> Result<(), TensorError> {
        self.paste_aligned(first_row, source, false)
    }

    /// As [`TensorMut::paste`], with the ends of the other axes aligned, so it pads and trims at their starts.
    ///
    /// # Errors
    /// As [`TensorMut::paste`].
    #[doc(hidden)]
    pub fn paste_at_end(&mut self, first_row: usize, source: &Tensor) -> Result<(), TensorError> {
        self.paste_aligned(first_row, source, true)
    }

    fn paste_aligned(
        &mut self,
        first_row: usize,
        source: &Tensor,
        at_end: bool,
    ) -> Result<(), TensorError> {
        let (ours, theirs) = (self.shape().to_vec(), source.shape());
        if ours.len() != theirs.len() {
            return Err(Problem::WrongRank { expected: ours.len(), shape: theirs.to_vec() }.into());
        }
        let rows = first_row..first_row.saturating_add(theirs.first().copied().unwrap_or(0));
        if ours.first().is_none_or(|&count| rows.end > count) {
            return Err(Problem::NoSuchRows { rows, shape: ours }.into());
        }
        let width: usize = ours[1..].iter().product();
        with_element!(self.dtype(), T => {
            let target = &mut self.as_mut_slice::<T>()?[rows.start * width..rows.end * width];
            copy_overlap(target, &ours[1..], source.as_slice()?, &theirs[1..], at_end);
        });
        Ok(())
    }

    /// Gives up the right to write, so that the tensor can be shared.
    pub fn freeze(self) -> Tensor {
        self.0
    }

    /// Keeps `guard` until the last tensor that uses this buffer is dropped, as an account of its memory
    /// needs. Any earlier guard is dropped.
    #[doc(hidden)]
    pub fn attach(&mut self, guard: impl Send + Sync + 'static) {
        if let Storage::Owned { attached, .. } = &mut self.header().storage {
            *attached = Some(Box::new(guard));
        }
    }

    /// The elements, copied only out of a foreign owner. A pooled buffer leaves its pool for good.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, TensorError> {
        let Store::Vec(elements) = self.store_mut()? else { return Ok(self.as_slice()?.to_vec()) };
        let mut elements = std::mem::take(elements);
        elements.truncate(self.0.len());
        if let Storage::Owned { loan, .. } = &mut self.header().storage {
            *loan = None;
        }
        Ok(elements)
    }

    fn set_shape(&mut self, dtype: DType, shape: &[usize]) -> Result<(), TensorError> {
        if dtype != self.dtype() {
            return Err(self.0.0.wrong_type(dtype));
        }
        let (needed, capacity) = (element_count(shape)?, self.capacity());
        if needed > capacity {
            return Err(Problem::TooSmall { shape: shape.to_vec(), needed, capacity }.into());
        }
        let header = self.header();
        header.shape = shape.into();
        header.len = needed;
        Ok(())
    }

    fn header(&mut self) -> &mut Header {
        Arc::get_mut(&mut self.0.0).expect("a TensorMut is the only handle to its header")
    }

    fn store_mut<T: Element>(&mut self) -> Result<&mut Store<T>, TensorError> {
        if T::DTYPE != self.dtype() {
            return Err(self.0.0.wrong_type(T::DTYPE));
        }
        if let Storage::Owned { store, .. } = &mut self.header().storage
            && let Some(store) = T::store_mut(store)
        {
            return Ok(store);
        }
        unreachable!("a TensorMut owns a store of its element type")
    }
}

/// Each slice is a run of blocks of the shape beside it. Either their first blocks meet, or their last.
fn copy_overlap<T: Clone>(
    target: &mut [T],
    ours: &[usize],
    source: &[T],
    theirs: &[usize],
    at_end: bool,
) {
    if target.is_empty() || source.is_empty() {
        return;
    }
    let (our_block, their_block): (usize, usize) = (ours.iter().product(), theirs.iter().product());
    let count = (target.len() / our_block).min(source.len() / their_block);
    let shared =
        |len: usize, block: usize| if at_end { len - count * block..len } else { 0..count * block };
    let (our_range, their_range) =
        (shared(target.len(), our_block), shared(source.len(), their_block));
    let (target, source) = (&mut target[our_range], &source[their_range]);
    if ours == theirs {
        return target.clone_from_slice(source);
    }
    for (target, source) in target.chunks_mut(our_block).zip(source.chunks(their_block)) {
        copy_overlap(target, &ours[1..], source, &theirs[1..], at_end);
    }
}
