//! Serve [`fanin_models`]' tasks behind the APIs that clients already speak: OpenAI's embeddings and completions, the rerank API of
//! Cohere and Jina, Text Embeddings Inference, and Hugging Face's inference API.
//!
//! ```no_run
//! use fanin::Executor;
//! use fanin_api::{Api, Server};
//! use fanin_models::{Embedder, Reranker};
//!
//! # async fn serve() -> anyhow::Result<()> {
//! let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
//! let embedder = Embedder::load(&executor, "hf:sentence-transformers/all-MiniLM-L6-v2").await?;
//! let reranker = Reranker::load(&executor, "hf:cross-encoder/ms-marco-MiniLM-L6-v2").await?;
//!
//! let api = Api::new(Server::builder(), [embedder.into(), reranker.into()])?;
//! let app: axum::Router = axum::Router::new().merge(api.router());
//! # Ok(()) }
//! ```
//!
//! # Inputs
//! `GET /openapi.json` describes every field. These rules apply as well:
//!
//! - An empty text or document is processed like any other.
//! - `/v1/embeddings` takes texts or token ids, accepts `dimensions`, and returns floats or base64.
//!   Token ids must come from the model's own vocabulary, and get no prompt and no special tokens.
//! - `/v1/rerank` and `/v2/rerank` accept `top_n`, `return_documents` and `max_tokens_per_doc`. A
//!   document is a string, or an object with a `text` field.
//! - `/predict` takes an image as the request's body, or in base64. It reads a list of two texts as
//!   one pair, as TEI does. With `parameters`, and on the route `/`, the list is two separate
//!   texts.
//! - `/tokenize` returns the tokens of whole texts, without truncating them.
//! - A generator answers only OpenAI's routes and `/info`.
//!
//! # Completions
//! A message has the role `system`, `developer`, `user` or `assistant`. Its content is a string, or
//! a list of text parts, which are joined with line breaks.
//!
//! An `n` above 1 turns sampling on, unless the temperature is set to zero. A request can ask for
//! at most 128 choices over all its prompts. If one choice of a stream fails, the whole stream ends
//! with an error event.
//!
//! An unsupported parameter, such as `tools` or a message's `name`, is rejected with 400. Neutral
//! values, such as an empty list of `tools` or `"logprobs": false`, are accepted.

#![forbid(unsafe_code)]

mod cohere;
mod completions;
mod dialect;
mod exchange;
mod hugging_face;
mod input;
mod models;
mod openai;
mod openapi;
mod routes;
mod tei;

use std::sync::Arc;

pub use fanin_models::LoadedTask;
pub use fanin_oip::{Listeners, Server, ServerBuilder};

use self::models::Models;

/// The routes for some models. Cheap to clone.
///
/// The token, the limits, the metrics and draining are those of its [`Server`], which also serves each model over the
/// Open Inference Protocol. A client that leaves cancels its run.
#[derive(Clone, Debug)]
pub struct Api(Arc<Models>);

impl Api {
    /// Adds `models` to `server` under their [names](fanin_models::Pretrained::name), and builds it.
    ///
    /// # Errors
    /// As [`ServerBuilder::build`], such as if two models have one name.
    pub fn new(
        server: ServerBuilder,
        models: impl IntoIterator<Item = LoadedTask>,
    ) -> anyhow::Result<Self> {
        let api = Self(Arc::new(Models { server: server.build()? }));
        for model in models {
            let name = model.task().name();
            let is_new = api.server().model_names().iter().all(|own| own != name);
            anyhow::ensure!(is_new, "two models are named {name:?}");
            api.insert(model)?;
        }
        Ok(api)
    }

    /// Serves `model` from now on, in place of any of its name, as [`Server::insert`] does. [`Server::remove`] ends that.
    ///
    /// # Errors
    /// As [`Server::insert`].
    pub fn insert(&self, model: impl Into<LoadedTask>) -> anyhow::Result<()> {
        let model = model.into();
        self.server().insert_with(model.task().name(), model.plan().clone(), model.clone())
    }

    /// Its routes, to mount in an application. Those of its [server](Api::server) are apart.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> axum::Router<S> {
        routes::router().with_state(self.0.clone())
    }

    /// Its server, for its metrics, its other routes, and draining.
    pub fn server(&self) -> &Server {
        &self.0.server
    }

    /// As [`Server::serve`], with these routes too on the HTTP listener.
    ///
    /// # Cancel safety
    /// As that.
    pub async fn serve(&self, listeners: Listeners, stop: impl Future<Output = ()>) {
        self.server()
            .serve(listeners.routes(self.router().merge(routes::unknown_to_openai())), stop)
            .await;
    }
}
