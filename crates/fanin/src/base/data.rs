//! What travels along an edge.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::error;
use crate::{DType, MemorySpace, Result, RustType, Tensor, TensorMut, Type};

/// A tensor or a shared Rust value, with its type erased. Cloning copies nothing.
#[derive(Clone)]
pub struct Data(Repr);

#[derive(Clone)]
enum Repr {
    Tensor(Tensor),
    Value(Arc<dyn AnyValue>),
}

/// Travels in place of a value that a request left out or a skipped node did not compute.
struct Absent;

trait AnyValue: Any + Send + Sync {
    fn rust_type(&self) -> RustType;
}

impl<T: Any + Send + Sync> AnyValue for T {
    fn rust_type(&self) -> RustType {
        RustType::of::<T>()
    }
}

/// Moves `value` into the type that it is known, only at run time, to have.
#[inline]
fn cast<From: 'static, To: 'static>(value: From) -> Result<To, From> {
    let mut slot = Some(value);
    let cast = (&mut slot as &mut dyn Any).downcast_mut::<Option<To>>().and_then(Option::take);
    cast.ok_or_else(|| slot.expect("a failed cast leaves the value in place"))
}

impl Data {
    /// Wraps any value. A [`Tensor`] stays a tensor.
    #[inline]
    pub fn new<T: Send + Sync + 'static>(value: T) -> Self {
        Self(cast(value).map_or_else(|value: T| Repr::Value(Arc::new(value)), Repr::Tensor))
    }

    /// What a kernel returns for an [optional output](crate::Signature::optional_output) that it
    /// leaves out.
    pub fn absent() -> Self {
        Self::new(Absent)
    }

    /// Whether this is [`Data::absent`].
    pub fn is_absent(&self) -> bool {
        self.get::<Absent>().is_some()
    }

    /// A tensor's elements, with the bytes of its strings. Nothing is known of a Rust value's.
    pub(crate) fn size(&self) -> usize {
        let Some(tensor) = self.get::<Tensor>() else { return 0 };
        let strings = (tensor.dtype() == DType::Bytes).then(|| tensor.as_slice::<Vec<u8>>().ok());
        tensor.len() + strings.flatten().into_iter().flatten().map(Vec::len).sum::<usize>()
    }

    /// Replaces a tensor that is on a device with its copy on the host.
    pub(crate) async fn download(&mut self) -> Result<()> {
        if let Some(tensor) = self.get::<Tensor>() {
            let copy = tensor.to_host().await;
            *self = copy.map_err(|cause| error!(TransferFailed, "{cause}"))?.into();
        }
        Ok(())
    }

    /// The value, if it is a `T`. Tensors are of type [`Tensor`].
    #[inline]
    pub fn get<T: 'static>(&self) -> Option<&T> {
        match &self.0 {
            Repr::Tensor(tensor) => (tensor as &dyn Any).downcast_ref(),
            Repr::Value(value) => (&**value as &dyn Any).downcast_ref(),
        }
    }

    /// The value: moved out if nothing else shares it, otherwise cloned.
    ///
    /// # Errors
    /// Gives the data back if it is not a `T`.
    #[inline]
    pub fn into_value<T: Clone + Send + Sync + 'static>(self) -> Result<T, Self> {
        match self.0 {
            Repr::Tensor(tensor) => cast(tensor).map_err(Self::from),
            Repr::Value(_) => self.into_shared().map(Arc::unwrap_or_clone),
        }
    }

    /// The value in an `Arc`, for types that cannot or should not be cloned.
    ///
    /// # Errors
    /// Gives the data back if it is not a `T`.
    pub fn into_shared<T: Send + Sync + 'static>(self) -> Result<Arc<T>, Self> {
        if self.get::<T>().is_none() {
            return Err(self);
        }
        let erased: Arc<dyn Any + Send + Sync> = match self.0 {
            Repr::Tensor(tensor) => Arc::new(tensor),
            Repr::Value(value) => value,
        };
        Ok(erased.downcast().expect("the type was checked above"))
    }

    /// The device memory that holds it. `None` is the host.
    #[inline]
    pub fn space(&self) -> Option<&MemorySpace> {
        self.get::<Tensor>()?.space()
    }

    /// The exact type: for a tensor, with its element type and shape.
    pub fn ty(&self) -> Type {
        match &self.0 {
            Repr::Tensor(tensor) => Type::Tensor(tensor.into()),
            Repr::Value(value) => Type::Rust((**value).rust_type()),
        }
    }
}

impl From<Tensor> for Data {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self(Repr::Tensor(tensor))
    }
}

impl From<TensorMut> for Data {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze().into()
    }
}

/// The type only: the contents may be a user's data.
impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Data({})", self.ty())
    }
}

impl Type {
    #[inline]
    pub(crate) fn admits(&self, data: &Data) -> bool {
        match (self, &data.0) {
            (Self::Tensor(spec), Repr::Tensor(tensor)) => spec.admits(tensor),
            (Self::Rust(ty), Repr::Value(value)) => *ty == (**value).rust_type(),
            _ => false,
        }
    }
}
