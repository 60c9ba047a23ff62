//! The item of a data queue, and the error that gives one back, which a kernel may return in turn.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::{Error, ErrorKind, Tensor, TensorMut};

/// One item of a queue: a tensor for each that its [`QueueOptions`](crate::queue::QueueOptions) declare, in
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

/// A batch that a queue refused, and why.
#[derive(Clone, Debug)]
pub struct PushError {
    pub(crate) error: Error,
    /// Always there. It is `None` only in the callers, once a batch is accepted.
    pub(crate) batch: Option<Batch>,
}

impl PushError {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Why the batch was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The batch, untouched.
    pub fn into_batch(self) -> Batch {
        self.batch.expect("a refused batch was never taken")
    }
}

impl From<PushError> for Error {
    fn from(refused: PushError) -> Self {
        refused.error
    }
}

impl fmt::Display for PushError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for PushError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
