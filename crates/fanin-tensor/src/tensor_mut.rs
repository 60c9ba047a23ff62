use std::sync::Arc;

use crate::element::with_element;
use crate::error::Problem;
use crate::storage::{Header, Storage, Store, element_count, reserve};
use crate::{DType, Element, Tensor, TensorError};

/// A tensor with one owner, who may write to it. [`TensorMut::freeze`] shares it for free.
// Invariant: no other handle to the header exists, and its storage is an owned `Vec`. That is why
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
            Storage::View { .. } => unreachable!("a TensorMut owns its storage"),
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
        Ok(&mut self.vec_mut()?[..len])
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
    /// As [`TensorMut::reset`].
    pub fn copy_from(&mut self, source: &Tensor) -> Result<(), TensorError> {
        self.set_shape(source.dtype(), source.shape())?;
        with_element!(source.dtype(), T => {
            self.as_mut_slice::<T>()?.clone_from_slice(source.elements());
        });
        Ok(())
    }

    /// Gives up the right to write, so that the tensor can be shared.
    pub fn freeze(self) -> Tensor {
        self.0
    }

    /// The elements, without copying. A pooled buffer leaves its pool for good.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, TensorError> {
        let mut elements = std::mem::take(self.vec_mut()?);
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

    fn vec_mut<T: Element>(&mut self) -> Result<&mut Vec<T>, TensorError> {
        if T::DTYPE != self.dtype() {
            return Err(self.0.0.wrong_type(T::DTYPE));
        }
        if let Storage::Owned { store, .. } = &mut self.header().storage
            && let Some(Store::Vec(elements)) = T::store_mut(store)
        {
            return Ok(elements);
        }
        unreachable!("a TensorMut owns a Vec of its element type")
    }
}
