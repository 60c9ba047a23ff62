//! What several examples share.

pub mod minilm;

/// Compiles and runs the README's program.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
