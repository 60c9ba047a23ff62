//! Token generation with continuous batching.
//!
//! ```text
//! job ─ scheduler ─ policy: which sequences, and how many tokens of each ─ step: decoder, sampler ─ transcript
//!                      └─ pages, pace
//! ```
//!
//! The [`Scheduler`] knows a model only as a [`Decoder`]. [`paged`] and [`export`] are the two that run ONNX.

mod decoder;
pub(crate) mod export;
mod metrics;
mod options;
mod pace;
pub(crate) mod paged;
mod pages;
mod policy;
mod sampler;
mod scheduler;
#[cfg_attr(not(feature = "json-schema"), path = "no_schema.rs")]
mod schema;
mod step;
#[cfg(test)]
mod tests;
mod transcript;

pub(crate) use decoder::{Decoder, PAGE_TOKENS};
pub use options::GenerationOptions;
pub(crate) use options::setters;
pub(crate) use policy::Limits;
pub(crate) use sampler::Sampler;
pub(crate) use scheduler::{Job, Scheduler};
pub(crate) use schema::Schemas;
pub(crate) use step::Stepper;
pub(crate) use transcript::Transcript;
pub use transcript::{Completion, FinishReason};
