//! The tensors inside a model: strided views of shared buffers.
//!
//! Transposing, slicing and broadcasting change only the view. An array that is the only view of its
//! buffer is changed in place.

mod convert;
mod element;
mod elementwise;
mod reader;
mod strided;
mod weight;

pub(super) use element::{Number, Stored, Type, with_float, with_number, with_one_of, with_word};
pub(super) use elementwise::{combine, compare, in_parallel, map, update};
pub(super) use reader::Reader;
pub(super) use strided::{Array, Shape, broadcast_shapes};
