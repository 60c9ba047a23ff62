//! The rerank API of Cohere and of Jina. One reply has the fields of both.

use fanin_models::{Pending, Ranked, Reranker, TaskKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::dialect::CohereError;
use crate::exchange::{Answer, Exchange, invalid};
use crate::input::Input;
use crate::openai::Usage;

#[derive(Deserialize, ToSchema)]
struct RerankDocuments {
    /// By default the only reranker.
    model: Option<String>,
    query: String,
    documents: Input,
    top_n: Option<usize>,
    return_documents: Option<bool>,
    max_tokens_per_doc: Option<usize>,
    /// Only `text` can be ranked.
    #[schema(value_type = Option<Vec<String>>)]
    rank_fields: Option<Input>,
}

#[derive(Serialize, ToSchema)]
struct RankedDocuments {
    id: String,
    model: String,
    /// The best first.
    results: Vec<RankedDocument>,
    usage: Usage,
    #[schema(value_type = Object)]
    meta: serde_json::Value,
}

#[derive(Serialize, ToSchema)]
struct RankedDocument {
    index: usize,
    /// From 0 to 1.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

#[derive(Serialize, ToSchema)]
struct Document {
    text: String,
}

/// Ranks documents by how well they answer a query. `/v1/rerank` is the same.
#[utoipa::path(post, path = "/v2/rerank", tag = "Cohere and Jina", operation_id = "rerank_documents",
    request_body = RerankDocuments,
    responses((status = OK, body = RankedDocuments), (status = "default", body = CohereError)))]
pub(crate) async fn rerank(exchange: Exchange) -> Answer {
    let request: RerankDocuments = exchange.json().await?;
    let reranker: Reranker = exchange.handle(request.model.as_deref(), TaskKind::Rerank)?;
    if request
        .rank_fields
        .is_some_and(|fields| fields.into_texts("rank_fields").is_ok_and(|it| it != ["text"]))
    {
        return Err(invalid("`rank_fields` can name only `text`"));
    }
    if [request.top_n, request.max_tokens_per_doc].contains(&Some(0)) {
        return Err(invalid("`top_n` and `max_tokens_per_doc` must be at least 1"));
    }
    let documents = request.documents.into_texts("documents")?;
    let mut returned = (request.return_documents == Some(true)).then(|| documents.clone());
    let call = reranker.rerank(request.query, documents);
    let ranking = exchange
        .run(request.max_tokens_per_doc.into_iter().fold(call, Pending::max_text_tokens))
        .await?;

    let (count, tokens) = (ranking.len(), ranking.token_count());
    let result = move |Ranked { index, score, .. }| {
        let document =
            returned.as_mut().map(|all| Document { text: std::mem::take(&mut all[index]) });
        RankedDocument { index, relevance_score: score, document }
    };
    let answer = move || RankedDocuments {
        id: format!("{:032x}", fastrand::u128(..)),
        model: reranker.task().name().into(),
        results: ranking.into_iter().take(request.top_n.unwrap_or(count)).map(result).collect(),
        usage: Usage::of(tokens),
        meta: serde_json::json!({ "tokens": { "input_tokens": tokens } }),
    };
    exchange.reply(count, answer).await
}
