//! Programs for the work before and after a model. Each runs on a compute thread, unless its input is
//! so small that waking one would take longer.

mod pooling;
#[cfg(feature = "tokenizers")]
mod tokenize;

pub use pooling::{mean_pool, normalize};
#[cfg(feature = "tokenizers")]
pub use tokenize::tokenize;
