//! The REST routes.

mod elements;
mod request;
mod response;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::json;

use super::Server;
use super::gate::Purpose;
use super::models::{Model, server_metadata, tenant};
use super::refusal::Refusal;
use crate::wire::sized;

/// In the binary extension, how much of the body is JSON.
const JSON_LENGTH: &str = "inference-header-content-length";

type Answer = Result<Response, Refusal>;

#[derive(Deserialize)]
struct Named {
    name: String,
    #[serde(default)]
    version: String,
}

pub(super) fn metrics_router() -> Router<Server> {
    Router::new().route("/metrics", get(metrics))
}

pub(super) fn router() -> Router<Server> {
    let health = Router::new()
        .route("/v2/health/live", get(async || Json(json!({ "live": true }))))
        .route("/v2/health/ready", get(server_ready));
    let router = health.route("/v2", get(about)).route("/v2/", get(about));
    let extension =
        async || Refusal::unsupported("this extension of the protocol is not supported");
    let router = [
        "/v2/repository/{*rest}",
        "/v2/systemsharedmemory/{*rest}",
        "/v2/cudasharedmemory/{*rest}",
    ]
    .into_iter()
    .fold(router, |router, path| router.route(path, any(extension)));
    ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"].into_iter().fold(
        router,
        |router, model| {
            router
                .route(model, get(model_metadata))
                .route(&format!("{model}/ready"), get(model_ready))
                .route(&format!("{model}/infer"), post(infer))
                .route(&format!("{model}/{{other}}"), any(extension))
        },
    )
}

impl Server {
    fn find(
        &self,
        headers: &HeaderMap,
        Named { name, version }: &Named,
    ) -> Result<&Model, Refusal> {
        self.0.gate.authenticate(headers)?;
        self.model(name, version)
    }
}

fn readiness(is_ready: bool) -> StatusCode {
    if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn server_ready(State(server): State<Server>) -> impl IntoResponse {
    let ready = server.is_ready(&server.0.models);
    (readiness(ready), Json(json!({ "ready": ready })))
}

async fn model_ready(
    State(server): State<Server>,
    Path(named): Path<Named>,
    headers: HeaderMap,
) -> Answer {
    let ready = server.is_ready([server.find(&headers, &named)?]);
    Ok((readiness(ready), Json(json!({ "name": named.name, "ready": ready }))).into_response())
}

async fn about(State(server): State<Server>, headers: HeaderMap) -> Answer {
    server.0.gate.authenticate(&headers)?;
    Ok(Json(server_metadata()).into_response())
}

async fn metrics(State(server): State<Server>, headers: HeaderMap) -> Answer {
    server.0.gate.authenticate(&headers)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], server.prometheus())
        .into_response())
}

async fn model_metadata(
    State(server): State<Server>,
    Path(named): Path<Named>,
    headers: HeaderMap,
) -> Answer {
    Ok(Json(server.find(&headers, &named)?.metadata()).into_response())
}

async fn infer(State(server): State<Server>, Path(named): Path<Named>, request: Request) -> Answer {
    let ((head, body), limit) = (request.into_parts(), server.0.limits.message_bytes);
    let model = server.find(&head.headers, &named)?;
    if head.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::unsupported("compressed requests are not supported"));
    }
    let json_length = head.headers.get(JSON_LENGTH).map(|value| value.to_str().ok()?.parse().ok());
    let wrong = || Refusal::invalid("Inference-Header-Content-Length is not a number");
    let json_length = json_length.map(|length| length.ok_or_else(wrong)).transpose()?;

    let (body, held) = server.0.gate.receive(body, Purpose::Rest).await?;
    let bare = (json_length == Some(0)).then(|| model.metadata().inputs);
    let parse = move |body: &[u8]| match bare {
        Some(inputs) => request::bare(body, inputs, limit),
        None => request::parse(body, json_length, limit),
    };
    let (inference, wishes) = sized(body.len(), move || parse(&body)).await?;
    let answer = server.infer(model, inference, tenant(&head.headers)?).await?;
    // Printing a number takes about as long as copying sixteen bytes.
    let size = answer.outputs.iter().map(|(_, tensor)| tensor.len().saturating_mul(16)).sum();
    sized(size, move || response::write(&named.name, &answer, &wishes, &held)).await
}
