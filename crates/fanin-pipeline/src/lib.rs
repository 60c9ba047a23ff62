//! What a model needs around it: pipeline files, ready-made steps, downloads, and array files.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokenizers` | `steps::tokenize` |
//! | `hub` | `hub`: files from the Hugging Face Hub |
//! | `npy` | `npy`: NumPy's `.npy` and `.npz` files |
//! | `ort` | The [engines](Engine) `ort` and `ort-cuda` |
//! | `cuda` | The engine `cuda` |

#![forbid(unsafe_code)]

mod engine;
mod file;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "npy")]
pub mod npy;
pub mod steps;

pub use engine::Engine;
pub use file::{Pipeline, write_partition};
