//! Tasks: a repository's files become a graph, and a typed handle runs it.
//!
//! Every task's graph has a node `answer` with a Rust value for each input, which is all that a handle asks for.
//! The graph's outputs are the same answers as tensors, for pipeline files and servers.

mod call;
mod classify;
mod description;
mod embed;
mod entities;
mod files;
mod generate;
mod handles;
#[cfg(feature = "images")]
mod image;
mod kind;
mod origin;
mod outputs;
mod pending;
mod pretrained;
mod read;
mod rerank;
mod sentence;
mod text;

pub use call::{Aggregation, Scoring};
pub use classify::Label;
pub use description::Task;
pub use entities::Entity;
pub use generate::{CompletionStream, Message, PendingCompletion, Role};
pub use handles::{
    Classifier, Embedder, EntityRecognizer, Generator, ImageClassifier, LoadedTask, Reranker,
};
pub use kind::TaskKind;
pub use pending::{Pending, Results};
pub use pretrained::Pretrained;
pub use rerank::Ranked;

use crate::invalid;

const ANSWER: &str = "answer";
