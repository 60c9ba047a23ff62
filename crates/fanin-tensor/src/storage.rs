//! Who owns a tensor's elements.

use smallvec::SmallVec;

use crate::buffer_pool::Loan;
use crate::element::AnyStore;
use crate::error::Problem;
use crate::resident::Resident;
use crate::{DType, Element, Tensor, TensorError};

#[expect(missing_debug_implementations, reason = "public only to seal `Element`")]
pub enum Store<T> {
    Vec(Vec<T>),
    Foreign(Box<dyn AsRef<[T]> + Send + Sync>),
    ForeignMut(Box<dyn Writable<T>>),
}

pub trait Writable<T>: AsRef<[T]> + AsMut<[T]> + Send + Sync {}

impl<T, Owner: AsRef<[T]> + AsMut<[T]> + Send + Sync> Writable<T> for Owner {}

impl<T> Store<T> {
    #[inline]
    pub(crate) fn as_slice(&self) -> &[T] {
        match self {
            Self::Vec(elements) => elements,
            Self::Foreign(owner) => (**owner).as_ref(),
            Self::ForeignMut(owner) => (**owner).as_ref(),
        }
    }
}

pub(crate) enum Storage {
    /// The tensor is a prefix of the store; the rest is spare capacity.
    Owned {
        store: AnyStore,
        loan: Option<Loan>,
        /// See [`TensorMut::attach`](crate::TensorMut::attach).
        attached: Option<Box<dyn Send + Sync>>,
    },
    /// `base` is never a view, so views of views do not form chains.
    View {
        base: Tensor,
        start: usize,
    },
    Device(Box<Resident>),
}

impl Storage {
    pub(crate) fn owned<T: Element>(store: Store<T>) -> Self {
        Self::Owned { store: T::erase(store), loan: None, attached: None }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Self::Owned { store, loan, .. } = self
            && let Some(loan) = loan.take()
        {
            loan.repay(std::mem::replace(store, AnyStore::U8(Store::Vec(Vec::new()))));
        }
    }
}

/// What a [`Tensor`] points to.
pub(crate) struct Header {
    pub(crate) dtype: DType,
    /// Follows from `storage`, but is read for every edge of every run.
    pub(crate) is_on_device: bool,
    pub(crate) shape: SmallVec<[usize; 4]>,
    pub(crate) len: usize,
    pub(crate) storage: Storage,
}

impl Header {
    pub(crate) fn wrong_type(&self, expected: DType) -> TensorError {
        Problem::WrongType { expected, found: self.dtype }.into()
    }
}

/// The number of elements in `shape`.
///
/// The non-zero extents must multiply without overflow even if another is zero, so that code
/// which multiplies some of a tensor's extents, as for a stride, need not check again.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize, TensorError> {
    let product = shape
        .iter()
        .try_fold(1_usize, |product, &extent| product.checked_mul(extent.max(1)))
        .filter(|&product| isize::try_from(product).is_ok())
        .ok_or_else(|| Problem::Overflow { shape: shape.to_vec() })?;
    Ok(if shape.contains(&0) { 0 } else { product })
}

/// An empty vector with room for `capacity` elements, or an error in place of an abort.
pub(crate) fn reserve<T: Element>(capacity: usize, shape: &[usize]) -> Result<Vec<T>, TensorError> {
    let mut elements = Vec::new();
    elements
        .try_reserve_exact(capacity)
        .map_err(|_| Problem::OutOfMemory { dtype: T::DTYPE, shape: shape.to_vec() })?;
    Ok(elements)
}
