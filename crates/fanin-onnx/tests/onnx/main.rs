//! Small models through the devices and the partitioner.

mod embedded;
mod files;
mod fusions;
mod hints;
mod limits;
mod onnxruntime;
mod operators;
mod ort_limits;
mod partition;
mod quantized;
mod random_models;
mod support;
#[cfg(feature = "tract")]
mod tract;
mod types;
