//! The types of edges.

use std::any::{TypeId, type_name};
use std::fmt;

use crate::{Dim, Spec, Tensor};

/// What an edge may carry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Type {
    /// A tensor that the spec admits.
    Tensor(Spec),
    /// A Rust value, which stays on the host.
    Rust(RustType),
    /// The way to the caller for items of this type: see [`Channel`](crate::graph::Channel).
    Channel(RustType),
}

impl Type {
    /// The type of a `T`. For [`Tensor`] that is any tensor.
    pub fn of<T: 'static>() -> Self {
        if TypeId::of::<T>() == TypeId::of::<Tensor>() {
            Self::Tensor(Spec::any())
        } else {
            Self::Rust(RustType::of::<T>())
        }
    }

    /// The type of a [`Channel<T>`](crate::graph::Channel), for an [optional input](crate::Signature::optional_input)
    /// of a kernel that emits.
    pub fn channel<T: 'static>() -> Self {
        Self::Channel(RustType::of::<T>())
    }

    /// The spec, if this is a tensor's type.
    pub fn spec(&self) -> Option<&Spec> {
        match self {
            Self::Tensor(spec) => Some(spec),
            Self::Rust(_) | Self::Channel(_) => None,
        }
    }

    /// The same, with each named dimension free.
    pub(crate) fn without_names(&self) -> Self {
        let Some((spec, dims)) = self.spec().and_then(|spec| Some((spec, spec.dims()?))) else {
            return self.clone();
        };
        let unnamed = |dim: &Dim| if let Dim::Named(_) = dim { Dim::Free } else { dim.clone() };
        spec.clone().shape(dims.iter().map(unnamed)).into()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(ours), Self::Tensor(theirs)) => ours.overlaps(theirs),
            _ => self == other,
        }
    }
}

impl From<Spec> for Type {
    fn from(spec: Spec) -> Self {
        Self::Tensor(spec)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(spec) => spec.fmt(f),
            Self::Rust(ty) => write!(f, "a Rust value of type {}", ty.name),
            Self::Channel(item) => write!(f, "a channel of {}", item.name),
        }
    }
}

/// The identity and name of a Rust type. Made by [`Type::of`].
#[derive(Clone, Copy, Debug, Eq)]
pub struct RustType {
    pub(super) id: TypeId,
    name: &'static str,
    /// Its size, if it owns nothing else.
    pub(super) plain_size: Option<usize>,
}

impl RustType {
    pub(crate) fn of<T: 'static>() -> Self {
        let plain_size = (!std::mem::needs_drop::<T>()).then_some(size_of::<T>());
        Self { id: TypeId::of::<T>(), name: type_name::<T>(), plain_size }
    }
}

impl PartialEq for RustType {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}
