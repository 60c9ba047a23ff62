//! What it takes to use a published model: its files from the Hugging Face Hub, and its tokenizer.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `hub` | `hub`: files from the Hugging Face Hub, and `hf:` names in [`locate`] |
//! | `tokenizers` | `tokenizer`: from text to a model's inputs |

#![forbid(unsafe_code)]

mod cache_path;
#[cfg(feature = "hub")]
pub mod hub;
mod locate;
#[cfg(any(feature = "hub", feature = "tokenizers"))]
mod names;
#[cfg(feature = "tokenizers")]
pub mod tokenizer;

pub use locate::{HUB_PREFIX, locate};
