//! Tensors, their descriptions and a pool for their buffers. Most programs reach these types
//! through the `fanin` crate.
//!
//! ```
//! use fanin_tensor::{Spec, Tensor};
//!
//! let pairs = Tensor::new([3, 2], vec![1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! assert!(Spec::f32().dim("batch").dim(2).admits(&pairs));
//! assert_eq!(pairs.rows(1..2)?.as_slice::<f32>()?, [3.0, 4.0]);
//! # Ok::<(), fanin_tensor::TensorError>(())
//! ```

#![forbid(unsafe_code)]

mod buffer_pool;
mod convert;
mod element;
mod error;
mod number;
mod resident;
mod spec;
mod storage;
mod tensor;
mod tensor_mut;

pub use buffer_pool::{BufferPool, BufferStats};
pub use element::{DType, Element};
pub use error::{TensorError, TensorErrorKind};
pub use half::{bf16, f16};
pub use number::Number;
pub use resident::{DeviceBuffer, Download, MemorySpace};
pub use spec::{Dim, Spec};
pub use tensor::Tensor;
pub use tensor_mut::TensorMut;
