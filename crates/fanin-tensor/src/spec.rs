//! Descriptions of tensors that do not exist yet.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Tensor};

/// The extent of one axis in a [`Spec`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dim {
    /// Exactly this extent.
    Fixed(usize),
    /// Any extent, but the same wherever the name appears.
    Named(Arc<str>),
    /// Any extent.
    Free,
}

impl From<usize> for Dim {
    fn from(extent: usize) -> Self {
        Self::Fixed(extent)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(extent) => write!(f, "{extent}"),
            Self::Named(name) => write!(f, "{}", name.escape_debug()),
            Self::Free => f.write_str("?"),
        }
    }
}

/// The element type and shape that a tensor must have. What is left unsaid may be anything.
///
/// ```
/// # use fanin_tensor::{Dim, Spec};
/// assert_eq!(Spec::f32().to_string(), "f32[..]");
/// assert_eq!(Spec::f32().scalar().to_string(), "f32[]");
/// assert_eq!(Spec::i64().dim("batch").dim(Dim::Free).dim(3).to_string(), "i64[batch, ?, 3]");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Spec {
    dtype: Option<DType>,
    dims: Option<Vec<Dim>>,
}

macro_rules! shorthands {
    ($($name:ident => $dtype:ident),*) => {$(
        #[doc = concat!("A tensor of [`DType::", stringify!($dtype), "`], of any shape.")]
        pub fn $name() -> Self {
            Self::of(DType::$dtype)
        }
    )*};
}

impl Spec {
    /// Any tensor.
    pub fn any() -> Self {
        Self::default()
    }

    /// A tensor of `dtype`, of any shape.
    pub fn of(dtype: DType) -> Self {
        Self { dtype: Some(dtype), dims: None }
    }

    shorthands!(f32 => F32, i32 => I32, i64 => I64, u8 => U8, bool => Bool, bytes => Bytes);

    /// Appends an axis: a number, a name or [`Dim::Free`]. From the first call on, the rank is
    /// the number of axes given.
    pub fn dim(mut self, dim: impl Into<Dim>) -> Self {
        self.dims.get_or_insert_default().push(dim.into());
        self
    }

    /// Sets all axes at once.
    pub fn shape(mut self, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.dims = Some(dims.into_iter().map(Into::into).collect());
        self
    }

    /// Requires rank zero.
    pub fn scalar(self) -> Self {
        self.shape([Dim::Free; 0])
    }

    /// The element type, if one is required.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The axes, if a rank is required.
    #[inline]
    pub fn dims(&self) -> Option<&[Dim]> {
        self.dims.as_deref()
    }

    /// Whether `tensor` has the type, the rank and the fixed extents. Names are not compared.
    #[inline]
    pub fn admits(&self, tensor: &Tensor) -> bool {
        self.dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && self.dims().is_none_or(|dims| {
                dims.len() == tensor.shape().len()
                    && dims.iter().zip(tensor.shape()).all(|pair| match pair {
                        (Dim::Fixed(required), extent) => required == extent,
                        _ => true,
                    })
            })
    }

    /// Whether some tensor could be admitted by both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.dtype.zip(other.dtype).is_none_or(|(ours, theirs)| ours == theirs)
            && self.dims().zip(other.dims()).is_none_or(|(ours, theirs)| {
                ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|pair| match pair {
                        (Dim::Fixed(ours), Dim::Fixed(theirs)) => ours == theirs,
                        _ => true,
                    })
            })
    }
}

/// The exact type and shape of a tensor.
impl From<&Tensor> for Spec {
    fn from(tensor: &Tensor) -> Self {
        Self::of(tensor.dtype()).shape(tensor.shape().iter().copied())
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            Some(dtype) => write!(f, "{dtype}")?,
            None => f.write_str("tensor")?,
        }
        match self.dims() {
            Some(dims) => {
                write!(f, "[{}]", dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
            }
            None => f.write_str("[..]"),
        }
    }
}
