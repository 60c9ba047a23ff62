//! The REST routes.

mod elements;
mod request;
mod response;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Extension, Json, Router};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, Uri, header};
use serde::Deserialize;
use serde_json::json;

use super::Server;
use super::accepted::check_encoding;
use super::gate::Purpose;
use super::models::{Model, server_metadata, tenant};
use super::refusal::Refusal;
use crate::wire::{clip, sized};

/// In the binary extension, how much of the body is JSON.
const JSON_LENGTH: &str = "inference-header-content-length";

type Answer = Result<Response, Refusal>;

/// The model that a request's path names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
    version: String,
}

/// The name of the only model that a route is for.
#[derive(Clone)]
struct RouteModel(String);

impl FromRequestParts<Server> for Named {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, server: &Server) -> Result<Self, Refusal> {
        let Path(named) =
            Path::<Self>::from_request_parts(head, server).await.map_err(Refusal::invalid)?;
        Ok(match head.extensions.remove() {
            Some(RouteModel(name)) => Self { name, ..named },
            None => named,
        })
    }
}

pub(super) fn metrics_router() -> Router<Server> {
    Router::new().route("/metrics", get(metrics))
}

pub(super) fn router(server: &Server) -> Router<Server> {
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
    let of_models = ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"];
    let router = of_models.into_iter().fold(router, |router, model| {
        router
            .route(model, get(model_metadata))
            .route(&format!("{model}/ready"), get(model_ready))
            .route(&format!("{model}/infer"), post(infer))
            .route(&format!("{model}/{{other}}"), any(extension))
    });
    // Clients leave the slash in a name such as `OWNER/REPO` as it is, so each of those has routes of its own.
    let with_slash =
        server.0.models.iter().map(|model| &model.name).filter(|name| has_plain_slash(name));
    with_slash.fold(router, |router, name| {
        let versions =
            [format!("/v2/models/{name}"), format!("/v2/models/{name}/versions/{{version}}")];
        versions.iter().fold(router, |router, model| {
            let named = || Extension(RouteModel(name.clone()));
            router
                .route(model, get(model_metadata).layer(named()))
                .route(&format!("{model}/ready"), get(model_ready).layer(named()))
                .route(&format!("{model}/infer"), post(infer).layer(named()))
        })
    })
}

/// Whether `name` has a slash, and nothing that a route would take for more than letters.
fn has_plain_slash(name: &str) -> bool {
    name.contains('/') && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"/-_.".contains(&it))
}

/// JSON errors for a request that no route of `router` takes.
pub(super) fn with_fallbacks(router: Router) -> Router {
    let no_route =
        async |uri: Uri| Refusal::no_route(format_args!("there is no route {}", clip(uri.path())));
    let wrong_method =
        async |method: Method| Refusal::wrong_method(format_args!("this route takes no {method}"));
    router.fallback(no_route).method_not_allowed_fallback(wrong_method)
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
    let ready = server.is_ready();
    (readiness(ready), Json(json!({ "ready": ready })))
}

async fn model_ready(State(server): State<Server>, named: Named, headers: HeaderMap) -> Answer {
    let ready = server.are_ready([server.find(&headers, &named)?]);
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

async fn model_metadata(State(server): State<Server>, named: Named, headers: HeaderMap) -> Answer {
    Ok(Json(server.find(&headers, &named)?.metadata()).into_response())
}

async fn infer(State(server): State<Server>, named: Named, request: Request) -> Answer {
    let ((head, body), limit) = (request.into_parts(), server.0.limits.message_bytes);
    let model = server.find(&head.headers, &named)?;
    check_encoding(&head.headers)?;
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
