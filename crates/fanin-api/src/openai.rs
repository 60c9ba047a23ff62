//! OpenAI's `/v1/embeddings` and `/v1/models`.

use axum::Json;
use axum::response::IntoResponse;
use base64::prelude::*;
use fanin_models::{Embedder, LoadedTask, Pending, TaskKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::dialect::OpenAiError;
use crate::exchange::{Answer, Exchange};
use crate::input::Input;
use crate::models::Models;

#[derive(Deserialize, ToSchema)]
struct EmbeddingsRequest {
    /// By default the only embedder.
    model: Option<String>,
    input: Input,
    dimensions: Option<usize>,
    #[schema(inline)]
    encoding_format: Option<Encoding>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
struct Embeddings {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    #[schema(inline)]
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Little-endian `f32`.
    Base64(String),
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    pub(crate) fn of(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

/// Embeds texts. They are normalised if the model's repository says so.
#[utoipa::path(post, path = "/v1/embeddings", tag = "OpenAI", request_body = EmbeddingsRequest,
    responses((status = OK, body = Embeddings), (status = "default", body = OpenAiError)))]
pub(crate) async fn embeddings(exchange: Exchange) -> Answer {
    let EmbeddingsRequest { model, input, dimensions, encoding_format } = exchange.json().await?;
    let embedder: Embedder = exchange.handle(model.as_deref(), TaskKind::Embed)?;
    let call = dimensions.into_iter().fold(input.embed("input", &embedder)?, Pending::dimensions);
    let vectors = exchange.run(call).await?;

    let embedding = move |(index, vector): (usize, Vec<f32>)| {
        let embedding = match encoding_format {
            Some(Encoding::Base64) => {
                let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
            Some(Encoding::Float) | None => Vector::Floats(vector),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let numbers = vectors.iter().map(Vec::len).sum();
    let answer = move || Embeddings {
        object: "list",
        model: embedder.task().name().into(),
        usage: Usage::of(vectors.token_count()),
        data: vectors.into_iter().enumerate().map(embedding).collect(),
    };
    exchange.reply(numbers, answer).await
}

#[derive(Serialize, ToSchema)]
struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
struct Model {
    id: String,
    object: &'static str,
    /// Always zero.
    created: u64,
    owned_by: &'static str,
    /// `embed`, `rerank`, `classify`, `entities`, `classify-image` or `generate`.
    task: String,
}

impl Model {
    fn of(model: &LoadedTask) -> Self {
        let (id, task) = (model.task().name().into(), model.task().kind().to_string());
        Self { id, object: "model", created: 0, owned_by: "fanin", task }
    }
}

/// Lists the models.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI",
    responses((status = OK, body = ModelList), (status = "default", body = OpenAiError)))]
pub(crate) fn models(models: &Models, _: Option<&str>) -> Answer {
    Ok(Json(ModelList { object: "list", data: models.all().iter().map(Model::of).collect() })
        .into_response())
}

/// Describes one model.
#[utoipa::path(get, path = "/v1/models/{model}", tag = "OpenAI", params(("model" = String, Path)),
    responses((status = OK, body = Model), (status = "default", body = OpenAiError)))]
pub(crate) fn model(models: &Models, name: Option<&str>) -> Answer {
    Ok(Json(Model::of(&models.find(name, TaskKind::ALL)?)).into_response())
}
