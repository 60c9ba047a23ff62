use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::error::Problem;
use crate::storage::{Header, Storage, Store, element_count};
use crate::{DType, Element, TensorError, TensorMut, bf16, f16, with_element};

/// A shared, immutable, row-major array.
///
/// It is one pointer wide. Wrapping a `Vec`, cloning, reshaping and taking rows copy no elements.
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Header>);

impl Tensor {
    /// Wraps `elements`.
    ///
    /// # Errors
    /// If `shape` overflows or does not have exactly that many elements.
    pub fn new<T: Element>(
        shape: impl AsRef<[usize]>,
        elements: Vec<T>,
    ) -> Result<Self, TensorError> {
        Self::checked(
            T::DTYPE,
            shape.as_ref(),
            elements.len(),
            Storage::owned(Store::Vec(elements)),
        )
    }

    /// Wraps memory that something else owns, such as an `Arc<[T]>` or a request body. The owner
    /// is dropped with the last tensor that uses it.
    ///
    /// # Errors
    /// As [`Tensor::new`].
    pub fn from_owner<T: Element>(
        shape: impl AsRef<[usize]>,
        owner: impl AsRef<[T]> + Send + Sync + 'static,
    ) -> Result<Self, TensorError> {
        let store = Store::Foreign(Box::new(owner));
        Self::checked(T::DTYPE, shape.as_ref(), store.as_slice().len(), Storage::owned(store))
    }

    /// A tensor of rank zero.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::assemble(T::DTYPE, &[], 1, Storage::owned(Store::Vec(vec![value])))
    }

    pub(crate) fn assemble(dtype: DType, shape: &[usize], len: usize, storage: Storage) -> Self {
        let is_on_device = match &storage {
            Storage::Owned { .. } => false,
            Storage::View { base, .. } => base.0.is_on_device,
            Storage::Device(_) => true,
        };
        Self(Arc::new(Header { dtype, is_on_device, shape: shape.into(), len, storage }))
    }

    pub(crate) fn checked(
        dtype: DType,
        shape: &[usize],
        given: usize,
        storage: Storage,
    ) -> Result<Self, TensorError> {
        let needed = element_count(shape)?;
        if needed != given {
            return Err(Problem::WrongLength { shape: shape.to_vec(), needed, given }.into());
        }
        Ok(Self::assemble(dtype, shape, needed, storage))
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The shape as an array, to take apart: `let [batch, tokens] = ids.dims()?`.
    ///
    /// # Errors
    /// If the rank is not `N`.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N], TensorError> {
        let shape = self.shape();
        shape
            .try_into()
            .map_err(|_| Problem::WrongRank { expected: N, shape: shape.to_vec() }.into())
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether some axis has extent zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, last axis fastest.
    ///
    /// # Errors
    /// If they are not of type `T`, or not on the host.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        let (base, start) = self.base();
        let store = match &base.0.storage {
            Storage::Owned { store, .. } => T::store(store),
            Storage::View { .. } | Storage::Device(_) => None,
        };
        let store = store.ok_or_else(|| match self.space() {
            Some(space) => Problem::OnDevice { space: space.clone() }.into(),
            None => self.0.wrong_type(T::DTYPE),
        })?;
        Ok(&store.as_slice()[start..start + self.len()])
    }

    /// The elements of a tensor of byte strings, as text.
    ///
    /// # Errors
    /// If they are not byte strings or not on the host, or one is not UTF-8.
    pub fn strings(&self) -> Result<Vec<&str>, TensorError> {
        let elements = self.as_slice::<Vec<u8>>()?.iter().enumerate();
        elements
            .map(|(index, bytes)| {
                str::from_utf8(bytes).map_err(|cause| Problem::NotUtf8 { index, cause }.into())
            })
            .collect()
    }

    /// The elements as `f64`s, if they are floating-point numbers in host memory.
    pub fn to_f64s(&self) -> Option<Vec<f64>> {
        fn widen<T: Element + Copy + Into<f64>>(tensor: &Tensor) -> Option<Vec<f64>> {
            Some(tensor.as_slice::<T>().ok()?.iter().map(|&x| x.into()).collect())
        }
        let ways = [widen::<f32>, widen::<f64>, widen::<crate::f16>, widen::<crate::bf16>];
        ways.iter().find_map(|widen| widen(self))
    }

    /// The elements as a `Vec`: the original one if nothing else uses it, otherwise a copy.
    ///
    /// # Errors
    /// If they are not of type `T`, or not on the host.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>, TensorError> {
        match self.try_into_mut() {
            Ok(unique) => unique.into_vec(),
            Err(shared) => Ok(shared.as_slice()?.to_vec()),
        }
    }

    /// A range of the first axis, sharing this tensor's memory.
    ///
    /// # Errors
    /// If the tensor is a scalar or the range is out of bounds.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self, TensorError> {
        let mut shape = self.0.shape.clone();
        match shape.first_mut() {
            Some(count) if rows.start <= rows.end && rows.end <= *count => *count = rows.len(),
            _ => return Err(Problem::NoSuchRows { rows, shape: shape.to_vec() }.into()),
        }
        let width: usize = shape[1..].iter().product();
        Ok(Self::assemble(self.dtype(), &shape, rows.len() * width, self.view(rows.start * width)))
    }

    /// The same elements under another shape, sharing this tensor's memory.
    ///
    /// # Errors
    /// If the number of elements differs.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self, TensorError> {
        Self::checked(self.dtype(), shape.as_ref(), self.len(), self.view(0))
    }

    /// Whether another tensor keeps the same memory alive: a clone, a view, or the tensor that this is a view of.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1 || Arc::strong_count(&self.base().0.0) > 1
    }

    /// Feeds the type, the shape and the bits of the elements to `state`. Two tensors give the same bytes only if
    /// they are the same in all of those, so `0.0` and `-0.0` differ.
    ///
    /// # Errors
    /// If it is not on the host.
    #[doc(hidden)]
    pub fn hash_bits(&self, state: &mut impl Hasher) -> Result<(), TensorError> {
        /// In pieces, since a hasher is slow to take one element at a time.
        fn floats<T: Copy, Bits: Hash + Copy + Default>(
            all: &[T],
            bits: impl Fn(T) -> Bits,
            state: &mut impl Hasher,
        ) {
            let mut buffer = [Bits::default(); 64];
            for piece in all.chunks(buffer.len()) {
                buffer.iter_mut().zip(piece).for_each(|(own, &float)| *own = bits(float));
                Bits::hash_slice(&buffer[..piece.len()], state);
            }
        }
        macro_rules! by_type {
            ($($exact:ident: $ty:ty),*) => {
                match self.dtype() {
                    $(DType::$exact => <$ty>::hash_slice(self.as_slice()?, state),)*
                    DType::F16 => floats(self.as_slice()?, f16::to_bits, state),
                    DType::BF16 => floats(self.as_slice()?, bf16::to_bits, state),
                    DType::F32 => floats(self.as_slice()?, f32::to_bits, state),
                    DType::F64 => floats(self.as_slice()?, f64::to_bits, state),
                }
            };
        }
        (self.dtype(), self.shape()).hash(state);
        by_type!(Bool: bool, U8: u8, U16: u16, U32: u32, U64: u64, I8: i8, I16: i16, I32: i32, I64: i64, Bytes: Vec<u8>);
        Ok(())
    }

    /// Makes the tensor writable without copying.
    ///
    /// # Errors
    /// Gives the tensor back if it has clones or views, is a view, is on a device, or came from
    /// [`Tensor::from_owner`].
    pub fn try_into_mut(mut self) -> Result<TensorMut, Self> {
        match Arc::get_mut(&mut self.0).map(|header| &header.storage) {
            Some(Storage::Owned { store, .. }) if store.is_writable() => Ok(TensorMut(self)),
            _ => Err(self),
        }
    }

    /// Makes the tensor writable, copying only where [`Tensor::try_into_mut`] would fail.
    ///
    /// # Errors
    /// If it is not on the host.
    pub fn into_mut(self) -> Result<TensorMut, TensorError> {
        self.try_into_mut().or_else(|shared| shared.to_mut())
    }

    /// A writable copy.
    ///
    /// # Errors
    /// If it is not on the host.
    pub fn to_mut(&self) -> Result<TensorMut, TensorError> {
        with_element!(self.dtype(), T => TensorMut::new(self.shape(), self.as_slice::<T>()?.to_vec()))
    }

    /// The tensor that owns the elements, and where in it this one starts.
    #[inline]
    pub(crate) fn base(&self) -> (&Self, usize) {
        match &self.0.storage {
            Storage::Owned { .. } | Storage::Device(_) => (self, 0),
            Storage::View { base, start } => (base, *start),
        }
    }

    pub(crate) fn view(&self, offset: usize) -> Storage {
        let (base, start) = self.base();
        Storage::View { base: base.clone(), start: start + offset }
    }
}

/// Compares elements. A tensor on a device equals only its clones.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        if self.0.is_on_device || other.0.is_on_device {
            return Arc::ptr_eq(&self.0, &other.0);
        }
        self.dtype() == other.dtype()
            && self.shape() == other.shape()
            && with_element!(self.dtype(), T => self.as_slice::<T>() == other.as_slice::<T>())
    }
}

/// The type and shape, as in `f32[2, 384]`. Never the elements, which may be a user's data.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}

/// The type, the shape and the first few elements.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        write!(f, "{self} ")?;
        if let Some(space) = self.space() {
            return write!(f, "on {space}");
        }
        let mut list = f.debug_list();
        with_element!(self.dtype(), T => list.entries(self.as_slice::<T>().unwrap_or_default().iter().take(SHOWN)));
        if self.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}
