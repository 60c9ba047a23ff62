//! Damaged input for the parsers that fanin has written, which must answer or refuse, and never panic, hang
//! or allocate what a few bytes claim. `cargo test --workspace` tries a few thousand cases; for ten minutes of one:
//!
//!     FUZZ_SECONDS=600 FUZZ_SEED=1 cargo test -p fanin-tests --test fuzz -- --nocapture onnx_files

mod driver;
mod files;
mod mutate;
mod routes;
mod samples;
