//! What a model needs around it: pipeline files, ready-made steps, downloads, and array files.
//!
//! [`steps`] has the steps of pipeline files as programs. [`Lines`] reads a text line by line in
//! bounded memory, and [`Draft`] writes a file atomically.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokenizers` | `steps::tokenize`, and `tokenizer` for its options |
//! | `tasks`, `images` | The steps that run a model by its name, such as `embed`, and the one for images |
//! | `json-schema` | The key `json_schema` of the step `generate` |
//! | `hub` | `hf:` in pipeline files, and `hub`: files from the Hugging Face Hub |
//! | `npy` | `npy`: NumPy's `.npy` and `.npz` files, and `RowWriter` to append rows to one |
//! | `ort` | The [engines](Engine) `ort` and `ort-cuda` |
//! | `remote` | The device kind and the step `remote`, for servers of the Open Inference Protocol |
//! | `cuda` | The engine `cuda` |

#![forbid(unsafe_code)]

mod draft;
mod engine;
mod file;
mod lines;
#[cfg(feature = "npy")]
pub mod npy;
pub mod steps;

pub use draft::Draft;
pub use engine::Engine;
#[cfg(feature = "hub")]
pub use fanin_models::hub;
pub use fanin_models::locate;
#[cfg(feature = "tokenizers")]
pub use fanin_models::tokenizer;
pub use file::{Pipeline, Registry, Settings, load, write_partition};
pub use lines::Lines;
