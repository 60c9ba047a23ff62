//! The OpenAPI document, which is made from the routes' own types.

use axum::Json;
use axum::response::IntoResponse;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use crate::exchange::Answer;
use crate::models::Models;
use crate::{cohere, completions, hugging_face, openai, tei};

#[derive(OpenApi)]
#[openapi(
    info(title = "fanin", description = "Embedding, reranking, classification and generation."),
    security((), ("token" = [])),
    paths(
        openai::embeddings,
        completions::chat,
        completions::complete,
        openai::models,
        openai::model,
        cohere::rerank,
        tei::embed,
        tei::similarity,
        tei::rerank,
        tei::tokenize,
        tei::info,
        tei::health,
        hugging_face::predict,
        hugging_face::infer,
        document,
    )
)]
struct Document;

/// This document.
#[utoipa::path(get, path = "/openapi.json", tag = "fanin", responses((status = OK, body = Object)))]
pub(crate) fn document(_: &Models, _: Option<&str>) -> Answer {
    let mut document = Document::openapi();
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    let paths = &mut document.paths.paths;
    for (alias, path) in [("/v1/rerank", "/v2/rerank"), ("/embeddings", "/v1/embeddings")] {
        let mut same = paths[path].clone();
        // An operation's id has to be unique.
        same.post.iter_mut().for_each(|operation| operation.operation_id = None);
        paths.insert(alias.into(), same);
    }
    Ok(Json(document).into_response())
}
