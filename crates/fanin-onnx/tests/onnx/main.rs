//! Small models through the devices and the partitioner.

mod embedded;
mod files;
mod onnxruntime;
mod partition;
mod random_models;
mod repairs;
mod support;
#[cfg(feature = "tract")]
mod tract;
