//! What travels along an edge.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::error;
use crate::{DType, Error, MemorySpace, Result, RustType, Tensor, TensorMut, Type};

/// A tensor or a shared Rust value, with its type erased. Cloning copies nothing.
#[derive(Clone)]
pub struct Data(Repr);

#[derive(Clone)]
enum Repr {
    Tensor(Tensor),
    Value(Arc<dyn AnyValue>),
}

/// Travels in place of a value that a request left out or a node did not compute. It has the error of the optional
/// node that is the reason, if one is.
struct Absent(Option<Error>);

/// The sending end of a channel that the caller reads.
pub(crate) struct Sink {
    item: RustType,
    sender: Box<dyn Any + Send + Sync>,
}

impl Sink {
    pub(crate) fn new<T: Send + 'static>(sender: mpsc::Sender<T>) -> Self {
        Self { item: RustType::of::<T>(), sender: Box::new(sender) }
    }

    pub(crate) fn sender<T: 'static>(&self) -> Option<&mpsc::Sender<T>> {
        self.sender.downcast_ref()
    }
}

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
        Self::absent_because(None)
    }

    pub(crate) fn absent_because(failure: Option<Error>) -> Self {
        Self::new(Absent(failure))
    }

    /// Whether this stands for a value that is left out, as [`Data::absent`] does.
    #[inline]
    pub fn is_absent(&self) -> bool {
        self.get::<Absent>().is_some()
    }

    /// If it is absent because an [optional node](crate::graph::NodeBuilder::optional) has failed, that node's error.
    pub fn failure(&self) -> Option<&Error> {
        self.get::<Absent>()?.0.as_ref()
    }

    /// The first of `values` that is present. If none is, the first that is absent for a failure.
    pub(crate) fn first_present(values: impl IntoIterator<Item = Self>) -> Self {
        let best =
            values.into_iter().min_by_key(|data| (data.is_absent(), data.failure().is_none()));
        best.unwrap_or_else(Self::absent)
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

    /// As `get`, with no virtual call for another value.
    #[inline]
    pub(crate) fn as_tensor(&self) -> Option<&Tensor> {
        if let Repr::Tensor(tensor) = &self.0 { Some(tensor) } else { None }
    }

    pub(crate) fn as_any(&self) -> &dyn Any {
        match &self.0 {
            Repr::Tensor(tensor) => tensor,
            Repr::Value(value) => &**value,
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
            Repr::Value(value) => match self.get::<Sink>() {
                Some(sink) => Type::Channel(sink.item),
                None => Type::Rust((**value).rust_type()),
            },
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
            (Self::Rust(ty), Repr::Value(_)) => ty.id == data.as_any().type_id(),
            (Self::Channel(item), _) => data.get::<Sink>().is_some_and(|sink| sink.item == *item),
            _ => false,
        }
    }
}
