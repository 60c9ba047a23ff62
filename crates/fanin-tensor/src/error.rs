use std::fmt;
use std::ops::Range;

use crate::{DType, MemorySpace};

/// Why a tensor could not be made or read as asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorError(Box<Problem>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Problem {
    WrongType { expected: DType, found: DType },
    WrongRank { expected: usize, shape: Vec<usize> },
    WrongLength { shape: Vec<usize>, needed: usize, given: usize },
    TooSmall { shape: Vec<usize>, needed: usize, capacity: usize },
    Overflow { shape: Vec<usize> },
    OutOfMemory { dtype: DType, shape: Vec<usize> },
    NoSuchRows { rows: Range<usize>, shape: Vec<usize> },
    NotUtf8 { index: usize, cause: std::str::Utf8Error },
    Misfit { index: usize, number: String, dtype: DType },
    UnknownType { name: String },
    OnDevice { space: MemorySpace },
    Download { space: MemorySpace, cause: String },
}

/// What kind of thing a [`TensorError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TensorErrorKind {
    /// The type, shape, elements or place of the tensor are not as asked.
    Invalid,
    /// There is not enough memory.
    OutOfMemory,
    /// A copy from a device failed.
    TransferFailed,
}

impl TensorError {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> TensorErrorKind {
        match *self.0 {
            Problem::OutOfMemory { .. } => TensorErrorKind::OutOfMemory,
            Problem::Download { .. } => TensorErrorKind::TransferFailed,
            _ => TensorErrorKind::Invalid,
        }
    }
}

impl From<Problem> for TensorError {
    #[cold]
    fn from(problem: Problem) -> Self {
        Self(Box::new(problem))
    }
}

impl fmt::Display for TensorError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Problem::WrongType { expected, found } => {
                write!(f, "expected {expected} elements, got {found}")
            }
            Problem::WrongRank { expected, shape } => {
                write!(f, "expected a tensor of rank {expected}, got shape {shape:?}")
            }
            Problem::WrongLength { shape, needed, given } => {
                write!(f, "shape {shape:?} needs {needed} elements, got {given}")
            }
            Problem::TooSmall { shape, needed, capacity } => {
                write!(f, "shape {shape:?} needs {needed} elements, the buffer holds {capacity}")
            }
            Problem::Overflow { shape } => write!(f, "the size of shape {shape:?} overflows"),
            Problem::OutOfMemory { dtype, shape } => {
                write!(f, "not enough memory for a tensor of {dtype}{shape:?}")
            }
            Problem::NoSuchRows { rows, shape } => {
                write!(f, "shape {shape:?} has no rows {rows:?}")
            }
            Problem::NotUtf8 { index, cause } => write!(f, "string {index} is not UTF-8: {cause}"),
            Problem::Misfit { index, number, dtype } => {
                write!(f, "element {index} is {number}, which {dtype} cannot hold")
            }
            Problem::UnknownType { name } => {
                write!(f, "there is no element type {name:?} (types: {})", DType::NAMES.join(", "))
            }
            Problem::OnDevice { space } => write!(f, "the tensor is on {space}, not on the host"),
            Problem::Download { space, cause } => {
                write!(f, "cannot copy a tensor from {space} to the host: {cause}")
            }
        }
    }
}

impl std::error::Error for TensorError {}
