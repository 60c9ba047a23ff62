//! What a model needs around it: ready-made steps, downloads, and array files.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokenizers` | `steps::tokenize` |
//! | `hub` | `hub`: files from the Hugging Face Hub |
//! | `npy` | `npy`: NumPy's `.npy` and `.npz` files |

#![forbid(unsafe_code)]

#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "npy")]
pub mod npy;
pub mod steps;
