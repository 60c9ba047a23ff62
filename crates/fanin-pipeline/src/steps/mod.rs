//! Programs for the work before and after a model. Each runs on a compute thread, unless its input is
//! so small that waking one would take longer.

mod pooling;
mod ranking;
#[cfg(feature = "tokenizers")]
mod tokenize;

use fanin::{Error, ErrorKind};
pub use pooling::{mean_pool, normalize};
pub use ranking::{softmax, top_k};
#[cfg(feature = "tokenizers")]
pub use tokenize::tokenize;

fn last_axis(input: &str, shape: &[usize]) -> Result<usize, Error> {
    let scalar = || {
        Error::new(
            ErrorKind::InvalidInput,
            format!("input {input:?}: expected vectors, got a scalar"),
        )
    };
    shape.last().copied().ok_or_else(scalar)
}
