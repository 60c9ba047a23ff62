use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use super::{Fallible, Optional, Shared, ValueId};
use crate::Tensor;

/// A handle to one value of one graph: an input, a constant or a node's output.
///
/// It wires nodes together, and stands for the value's name in requests and outputs, where it
/// costs no hashing. A value exists before its consumers, so a cycle cannot be written.
pub struct Value<T = Tensor> {
    pub(super) graph: u64,
    pub(super) id: ValueId,
    carries: PhantomData<fn() -> T>,
}

impl<T> Value<T> {
    pub(super) fn new(graph: u64, id: ValueId) -> Self {
        Self { graph, id, carries: PhantomData }
    }

    /// Wires the value to a closure as an `Arc<T>`, so that `T` is never cloned and need not be
    /// `Clone`.
    pub fn shared(self) -> Shared<T> {
        Shared(self)
    }

    /// Wires the value to a closure as an `Option<T>`, so that the node runs even if it is absent.
    pub fn optional(self) -> Optional<T> {
        Optional(self)
    }

    /// As [`Value::optional`], but the closure gets a [`Result<T>`](crate::Result) that says why the value is absent:
    /// the error of an [optional node](super::NodeBuilder::optional), or else [`Skipped`](crate::ErrorKind::Skipped).
    pub fn result(self) -> Fallible<T> {
        Fallible(self)
    }
}

/// What can decide whether a node runs: a `bool`, or a tensor that holds one.
pub trait Condition: Sealed + 'static {}

pub trait Sealed {}

impl Condition for bool {}
impl Sealed for bool {}
impl Condition for Tensor {}
impl Sealed for Tensor {}

impl<T> Clone for Value<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Value<T> {}

impl<T> PartialEq for Value<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.graph, self.id) == (other.graph, other.id)
    }
}

impl<T> Eq for Value<T> {}

impl<T> Hash for Value<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.graph, self.id).hash(state);
    }
}

impl<T> fmt::Debug for Value<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value<{}>({})", std::any::type_name::<T>(), self.id)
    }
}
