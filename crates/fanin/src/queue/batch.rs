use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::{Tensor, TensorMut};

/// One item of a queue: a tensor for each that its [`QueueOptions`](super::QueueOptions) declare, in
/// order. Made from one tensor, or an array or `Vec` of them.
#[derive(Clone, PartialEq)]
pub struct Batch(SmallVec<[Tensor; 3]>);

impl Deref for Batch {
    type Target = [Tensor];

    #[inline]
    fn deref(&self) -> &[Tensor] {
        &self.0
    }
}

impl From<Tensor> for Batch {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        [tensor].into()
    }
}

impl From<TensorMut> for Batch {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze().into()
    }
}

impl<const N: usize> From<[Tensor; N]> for Batch {
    #[inline]
    fn from(tensors: [Tensor; N]) -> Self {
        tensors.into_iter().collect()
    }
}

impl From<Vec<Tensor>> for Batch {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self(tensors.into())
    }
}

impl FromIterator<Tensor> for Batch {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Tensor>>(tensors: I) -> Self {
        Self(tensors.into_iter().collect())
    }
}

impl IntoIterator for Batch {
    type Item = Tensor;
    type IntoIter = std::vec::IntoIter<Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_vec().into_iter()
    }
}

/// The types only: the contents may be a user's data.
impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensors: Vec<_> = self.iter().map(Tensor::to_string).collect();
        write!(f, "Batch({})", tensors.join(", "))
    }
}
