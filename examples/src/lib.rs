//! What several examples share.

pub mod minilm;
