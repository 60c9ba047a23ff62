//! Host tensors as bytes, and pinned blocks as tensors.

use std::marker::PhantomData;

use anyhow::{Context, Result};
use fanin::{DType, Element, Error, ErrorKind, Tensor, TensorMut, with_element};

use super::Block;
use crate::driver::Memory;

/// How many bytes a tensor of this type and shape takes on a GPU.
pub(crate) fn bytes_of(dtype: DType, shape: &[usize]) -> Result<usize> {
    if dtype == DType::Bytes {
        return Err(Error::new(ErrorKind::InvalidInput, "a GPU cannot hold byte strings").into());
    }
    let element = with_element!(dtype, T => size_of::<T>());
    let bytes = shape.iter().try_fold(element, |bytes, &extent| bytes.checked_mul(extent));
    bytes.with_context(|| format!("the size of {dtype}{shape:?} overflows"))
}

pub(crate) fn size_of_tensor(tensor: &Tensor) -> Result<usize> {
    bytes_of(tensor.dtype(), &[tensor.len()])
}

pub(crate) fn host_bytes(tensor: &Tensor) -> Result<&[u8]> {
    let len = size_of_tensor(tensor)?;
    let start = with_element!(tensor.dtype(), T => tensor.as_slice::<T>()?.as_ptr().cast::<u8>());
    // SAFETY: the elements are numbers or bools, which have no padding, and take `len` bytes.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

impl Block {
    fn start(&self, bytes: usize) -> *mut u8 {
        assert!(self.pool.memory == Memory::Pinned && bytes <= self.size);
        self.address as *mut u8
    }

    /// Fills the start of a pinned block that no copy is using.
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        // SAFETY: the block is ours alone, on the host, and large enough.
        unsafe { self.start(bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn into_zeros(self, dtype: DType, shape: &[usize]) -> Result<TensorMut> {
        let bytes = bytes_of(dtype, shape)?;
        // SAFETY: as in `write`; then every byte is written.
        unsafe {
            self.start(bytes).write_bytes(0, bytes);
            self.into_tensor(dtype, shape)
        }
    }

    /// Makes a pinned block a tensor's storage.
    ///
    /// # Safety
    /// All the tensor's bytes have been written, and no copy is using them.
    pub(crate) unsafe fn into_tensor(self, dtype: DType, shape: &[usize]) -> Result<TensorMut> {
        let bytes = bytes_of(dtype, shape)?;
        let start = self.start(bytes);
        if dtype == DType::Bool {
            // SAFETY: the caller's promise. A kernel may have written any byte for `true`.
            let flags = unsafe { std::slice::from_raw_parts_mut(start, bytes) };
            flags.iter_mut().for_each(|flag| *flag = (*flag).min(1));
        }
        Ok(with_element!(dtype, T => {
            let elements = Elements::<T> { block: self, len: bytes / size_of::<T>(), ty: PhantomData };
            TensorMut::from_owner(shape, elements)?
        }))
    }
}

/// A pinned block that holds `len` valid `T`s. The driver aligns blocks for any type.
struct Elements<T> {
    block: Block,
    len: usize,
    ty: PhantomData<T>,
}

impl<T: Element> AsRef<[T]> for Elements<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: the type's invariant.
        unsafe { std::slice::from_raw_parts(self.block.address as *const T, self.len) }
    }
}

impl<T: Element> AsMut<[T]> for Elements<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: the type's invariant, and the block is ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.block.address as *mut T, self.len) }
    }
}
