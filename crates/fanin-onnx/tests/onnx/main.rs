//! Small models through the devices and the partitioner.

mod embedded;
mod files;
mod hints;
mod onnxruntime;
mod ort_limits;
mod partition;
mod random_models;
mod repairs;
mod support;
#[cfg(feature = "tract")]
mod tract;
