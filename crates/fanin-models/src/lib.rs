//! Published models by name: embed, rerank, classify or generate with a Hugging Face repository or a folder like one.
//!
//! ```no_run
//! use fanin::Executor;
//! use fanin_models::Embedder;
//!
//! # async fn embed() -> anyhow::Result<()> {
//! let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
//! let embedder = Embedder::load(&executor, "hf:sentence-transformers/all-MiniLM-L6-v2").await?;
//! let vectors = embedder.embed(["a cat", "a dog"]).await?;
//! assert_eq!(vectors[0].len(), 384);
//! # Ok(()) }
//! ```
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `hub` | `hub`: files from the Hugging Face Hub, and names that start with `hf:` |
//! | `tokenizers` | `tokenizer`: from text to a model's inputs |
//! | `tasks` | `Embedder`, `Reranker`, `Classifier`, `EntityRecognizer` and `Generator`, and `tokenizers` |
//! | `chat` | Lets a `Generator` apply chat templates, and `tasks` |
//! | `json-schema` | Lets a `Generator` keep to a JSON schema, and `tasks` |
//! | `images` | Lets an `ImageClassifier` load, and `tasks` |
//! | `test-util` | `test`: tiny repositories for your own tests |

#![forbid(unsafe_code)]

mod cache_path;
#[cfg(feature = "tasks")]
mod choice;
#[cfg(feature = "tasks")]
mod generation;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "tokenizers")]
mod json;
mod locate;
#[cfg(any(feature = "hub", feature = "tokenizers"))]
mod names;
#[cfg(feature = "tasks")]
mod network;
#[cfg(feature = "tasks")]
mod task;
#[cfg(feature = "test-util")]
pub mod test;
#[cfg(feature = "tokenizers")]
pub mod tokenizer;

#[cfg(feature = "tasks")]
pub use generation::{Completion, FinishReason, GenerationOptions};
pub use locate::{HUB_PREFIX, is_repository, locate};
#[cfg(feature = "tasks")]
pub use network::{Pooling, Precision};
#[cfg(feature = "tasks")]
pub use task::{
    Aggregation, Classifier, CompletionStream, Embedder, Entity, EntityRecognizer, Generator,
    ImageClassifier, Label, LoadedTask, Message, Pending, PendingCompletion, Pretrained, Ranked,
    Reranker, Results, Role, Scoring, Task, TaskKind,
};

#[cfg(feature = "tasks")]
fn invalid(message: String) -> fanin::Error {
    fanin::Error::new(fanin::ErrorKind::InvalidInput, message)
}
