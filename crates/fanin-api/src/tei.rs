//! The routes of Text Embeddings Inference, apart from `/predict`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use fanin_models::tokenizer::{Side, Tokens};
use fanin_models::{Embedder, Pending, Ranked, Reranker, TaskKind};
use fanin_oip::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use crate::dialect::TeiError;
use crate::exchange::{Answer, Exchange, invalid};
use crate::input::{Input, MOST_INPUTS};
use crate::models::Models;

/// The end of a long text that is dropped.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

pub(crate) fn truncated<T: Clone + Send + Sync + 'static>(
    call: Pending<T>,
    truncate: Option<bool>,
    direction: Option<Direction>,
) -> Pending<T> {
    let call = truncate.into_iter().fold(call, Pending::truncate);
    match direction {
        Some(Direction::Left) => call.truncate_side(Side::Left),
        Some(Direction::Right) => call.truncate_side(Side::Right),
        None => call,
    }
}

#[derive(Deserialize, ToSchema)]
struct EmbedRequest {
    model: Option<String>,
    inputs: Input,
    /// True by default.
    normalize: Option<bool>,
    dimensions: Option<usize>,
    prompt_name: Option<String>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
}

/// Embeds texts. The reply is a list of vectors, even for one text.
#[utoipa::path(post, path = "/embed", tag = "TEI", request_body = EmbedRequest,
    responses((status = OK, body = Vec<Vec<f32>>), (status = "default", body = TeiError)))]
pub(crate) async fn embed(exchange: Exchange) -> Answer {
    let request: EmbedRequest = exchange.json().await?;
    let embedder: Embedder = exchange.handle(request.model.as_deref(), TaskKind::Embed)?;
    let call =
        request.inputs.embed("inputs", &embedder)?.normalize(request.normalize.unwrap_or(true));
    let call = request.dimensions.into_iter().fold(call, Pending::dimensions);
    let call = request.prompt_name.into_iter().fold(call, Pending::prompt_name);
    let vectors =
        exchange.run(truncated(call, request.truncate, request.truncation_direction)).await?;
    exchange.reply(vectors.iter().map(Vec::len).sum(), move || vectors.into_vec()).await
}

#[derive(Deserialize, ToSchema)]
struct SimilarityRequest {
    model: Option<String>,
    #[schema(inline)]
    inputs: Sentences,
    #[schema(inline)]
    parameters: Option<SimilarityParameters>,
}

#[derive(Deserialize, ToSchema)]
struct Sentences {
    source_sentence: String,
    sentences: Input,
}

#[derive(Default, Deserialize, ToSchema)]
struct SimilarityParameters {
    prompt_name: Option<String>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
}

/// Gives the cosine between one sentence and each of the others.
#[utoipa::path(post, path = "/similarity", tag = "TEI", request_body = SimilarityRequest,
    responses((status = OK, body = Vec<f32>), (status = "default", body = TeiError)))]
pub(crate) async fn similarity(exchange: Exchange) -> Answer {
    let SimilarityRequest { model, inputs, parameters } = exchange.json().await?;
    let SimilarityParameters { prompt_name, truncate, truncation_direction } =
        parameters.unwrap_or_default();
    let embedder: Embedder = exchange.handle(model.as_deref(), TaskKind::Embed)?;
    let texts =
        [inputs.source_sentence].into_iter().chain(inputs.sentences.into_texts("sentences")?);
    let call =
        prompt_name.into_iter().fold(embedder.embed(texts).normalize(true), Pending::prompt_name);
    let vectors = exchange.run(truncated(call, truncate, truncation_direction)).await?;
    exchange
        .reply(vectors.len(), move || {
            let cosine = |other: &Vec<f32>| vectors[0].iter().zip(other).map(|(a, b)| a * b).sum();
            vectors[1..].iter().map(cosine).collect::<Vec<f32>>()
        })
        .await
}

#[derive(Deserialize, ToSchema)]
struct RerankRequest {
    model: Option<String>,
    query: String,
    texts: Input,
    /// Gives logits in place of scores from 0 to 1.
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
}

#[derive(Serialize, ToSchema)]
struct Rank {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

/// Ranks texts by how well they answer a query, the best first.
#[utoipa::path(post, path = "/rerank", tag = "TEI", request_body = RerankRequest,
    responses((status = OK, body = Vec<Rank>), (status = "default", body = TeiError)))]
pub(crate) async fn rerank(exchange: Exchange) -> Answer {
    let request: RerankRequest = exchange.json().await?;
    let reranker: Reranker = exchange.handle(request.model.as_deref(), TaskKind::Rerank)?;
    let texts = request.texts.into_texts("texts")?;
    let mut returned = (request.return_text == Some(true)).then(|| texts.clone());
    let call = truncated(
        reranker.rerank(request.query, texts),
        request.truncate,
        request.truncation_direction,
    );
    let ranking = exchange.run(call).await?;
    let rank = move |Ranked { index, score, logit, .. }| Rank {
        index,
        score: if request.raw_scores == Some(true) { logit } else { score },
        text: returned.as_mut().map(|all| std::mem::take(&mut all[index])),
    };
    exchange.reply(ranking.len(), move || ranking.into_iter().map(rank).collect::<Vec<_>>()).await
}

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    model: Option<String>,
    inputs: Input,
    /// True by default.
    add_special_tokens: Option<bool>,
    prompt_name: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    /// Whether the tokenizer has added it. It then has no offsets.
    special: bool,
    /// In bytes, counting any prompt.
    start: Option<usize>,
    stop: Option<usize>,
}

/// Gives the tokens of each whole text, however long the model lets a text be.
#[utoipa::path(post, path = "/tokenize", tag = "TEI", request_body = TokenizeRequest,
    responses((status = OK, body = Vec<Vec<Token>>), (status = "default", body = TeiError)))]
pub(crate) async fn tokenize(exchange: Exchange) -> Answer {
    const ON_TEXT: &[TaskKind] =
        &[TaskKind::Embed, TaskKind::Rerank, TaskKind::Classify, TaskKind::Entities];
    let TokenizeRequest { model, inputs, add_special_tokens, prompt_name } =
        exchange.json().await?;
    let (model, mut texts) =
        (exchange.find(model.as_deref(), ON_TEXT)?, inputs.into_texts("inputs")?);
    if let Some(name) = prompt_name {
        let prompt = model
            .task()
            .prompt(&name)
            .ok_or_else(|| invalid(format_args!("the model has no prompt {name:?}")))?;
        texts.iter_mut().for_each(|text| text.insert_str(0, prompt));
    }
    let rows = exchange.run(model.tokenize(texts.clone())).await?;

    let list = move |(text, tokens): (String, Tokens)| -> Vec<_> {
        let token = |(&id, bytes): (&u32, &std::ops::Range<usize>)| {
            let special = *bytes == (0..0);
            let own = text.get(bytes.clone()).filter(|_| !special).map(String::from);
            let text = own.or_else(|| model.task().tokenizer()?.token(id)).unwrap_or_default();
            let (start, stop) = (!special).then_some((bytes.start, bytes.end)).unzip();
            Token { id, text, special, start, stop }
        };
        let all = tokens.ids().iter().zip(tokens.offsets().unwrap_or_default()).map(token);
        all.filter(|token| !token.special || add_special_tokens != Some(false)).collect()
    };
    let count = rows.iter().map(|row| 5 * row.ids().len()).sum();
    exchange.reply(count, move || texts.into_iter().zip(rows).map(list).collect::<Vec<_>>()).await
}

#[derive(Serialize, ToSchema)]
struct Info<'a> {
    model_id: &'a str,
    model_sha: Option<&'a str>,
    model_dtype: &'a str,
    /// `embedding` with its pooling, or `reranker` or `classifier` with its labels, or `generator`.
    #[schema(value_type = Object)]
    model_type: serde_json::Value,
    max_input_length: Option<usize>,
    max_batch_tokens: Option<usize>,
    max_client_batch_size: usize,
    auto_truncate: bool,
    version: &'a str,
}

/// Describes a model.
#[utoipa::path(get, path = "/info", tag = "TEI", params(("model" = Option<String>, Query)),
    responses((status = OK, body = Info), (status = "default", body = TeiError)))]
pub(crate) fn info(models: &Models, name: Option<&str>) -> Answer {
    let model = models.find(name, TaskKind::ALL)?;
    let task = model.task();
    let labels = || task.labels().iter().enumerate();
    let classes = json!({
        "id2label": labels().map(|(id, name)| (id.to_string(), json!(**name))).collect::<serde_json::Map<_, _>>(),
        "label2id": labels().map(|(id, name)| (name.to_string(), json!(id))).collect::<serde_json::Map<_, _>>(),
    });
    let pooling = task.pooling().map(|pooling| pooling.to_string().replace('-', "_"));
    let model_type = match task.kind() {
        TaskKind::Embed => json!({ "embedding": { "pooling": pooling } }),
        TaskKind::Rerank => json!({ "reranker": classes }),
        TaskKind::Generate => json!({ "generator": {} }),
        _ => json!({ "classifier": classes }),
    };
    let info = Info {
        model_id: task.name(),
        model_sha: task.commit(),
        model_dtype: &task.precision().to_string().replace('f', "float"),
        model_type,
        max_input_length: task.tokenizer().and_then(|tokenizer| tokenizer.max_length()),
        max_batch_tokens: task.batch_tokens(),
        max_client_batch_size: MOST_INPUTS,
        auto_truncate: task.truncates(),
        version: env!("CARGO_PKG_VERSION"),
    };
    Ok(Json(info).into_response())
}

/// Says whether all models can run. It needs no token.
#[utoipa::path(get, path = "/health", tag = "TEI", security(()),
    responses((status = OK), (status = SERVICE_UNAVAILABLE, body = TeiError)))]
pub(crate) fn health(models: &Models, _: Option<&str>) -> Answer {
    match models.server.is_ready() {
        true => Ok(StatusCode::OK.into_response()),
        false => Err(Refusal::new(
            RefusalKind::Unavailable,
            "the server is shutting down, or a model cannot run",
        )),
    }
}
