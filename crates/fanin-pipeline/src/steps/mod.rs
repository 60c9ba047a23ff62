//! Programs for the work before and after a model. Each runs on a compute thread.

mod pooling;
#[cfg(feature = "tokenizers")]
mod tokenize;

pub use pooling::{mean_pool, normalize};
#[cfg(feature = "tokenizers")]
pub use tokenize::tokenize;
