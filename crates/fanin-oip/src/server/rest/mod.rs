//! The REST routes.

mod elements;
mod models;
mod parameters;
mod repository;
mod request;
mod response;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use http::{HeaderMap, Method, StatusCode, Uri, header};
use serde_json::json;

use super::Server;
use super::refusal::Refusal;
use crate::wire::clip;

/// In the binary extension, how much of the body is JSON.
const JSON_LENGTH: &str = "inference-header-content-length";

type Reply = Result<Response, Refusal>;

pub(super) fn metrics_router() -> Router<Server> {
    Router::new().route("/metrics", get(metrics))
}

pub(super) fn router() -> Router<Server> {
    let unknown = any(async || unknown_extension());
    Router::new()
        .route("/v2/health/live", get(async || Json(json!({ "live": true }))))
        .route("/v2/health/ready", get(server_ready))
        .route("/v2", get(about))
        .route("/v2/", get(about))
        .route("/v2/models/{*rest}", any(models::route))
        .route("/v2/repository/{*rest}", any(repository::route))
        .route("/v2/systemsharedmemory/{*rest}", unknown.clone())
        .route("/v2/cudasharedmemory/{*rest}", unknown)
}

/// JSON errors for a request that no route of `router` takes.
pub(super) fn with_fallbacks(router: Router) -> Router {
    let no_route =
        async |uri: Uri| Refusal::no_route(format_args!("there is no route {}", clip(uri.path())));
    router
        .fallback(no_route)
        .method_not_allowed_fallback(async |method: Method| wrong_method(&method))
}

fn check_method(given: &Method, expected: Method) -> Result<(), Refusal> {
    let is_right = given == expected || (given, expected) == (&Method::HEAD, Method::GET);
    is_right.then_some(()).ok_or_else(|| wrong_method(given))
}

fn wrong_method(method: &Method) -> Refusal {
    Refusal::wrong_method(format_args!("this route takes no {method}"))
}

fn unknown_extension() -> Refusal {
    Refusal::unsupported("this extension of the protocol is not supported")
}

fn readiness(is_ready: bool) -> StatusCode {
    if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn server_ready(State(server): State<Server>) -> impl IntoResponse {
    let ready = server.is_ready();
    (readiness(ready), Json(json!({ "ready": ready })))
}

async fn about(State(server): State<Server>, headers: HeaderMap) -> Reply {
    server.0.gate.authenticate(&headers)?;
    Ok(Json(server.metadata()).into_response())
}

async fn metrics(State(server): State<Server>, headers: HeaderMap) -> Reply {
    server.0.gate.authenticate(&headers)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], server.prometheus())
        .into_response())
}
