//! The routes under `/v2/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::IntoResponse;
use http::{HeaderMap, Method, header};
use serde_json::json;
use tracing::Instrument;

use super::{JSON_LENGTH, Reply, check_method, readiness, request, response, unknown_extension};
use crate::server::Server;
use crate::server::caller::Caller;
use crate::server::compression::Encoding;
use crate::server::gate::Purpose;
use crate::server::model::Model;
use crate::server::refusal::Refusal;
use crate::wire::sized;

const ACTIONS: [&str; 4] = ["config", "infer", "ready", "stats"];

/// Takes `NAME[/versions/VERSION][/ACTION]`. Clients leave the slash in a name such as `OWNER/REPO` as it is.
pub(super) async fn route(
    State(server): State<Server>,
    path: Result<Path<String>, PathRejection>,
    request: Request,
) -> Reply {
    server.0.gate.authenticate(request.headers())?;
    let Path(path) = path.map_err(Refusal::invalid)?;
    let is_model = |name: &str| server.model(name, "").is_ok();
    let (named, action) = match path.rsplit_once('/') {
        Some((named, action))
            if ACTIONS.contains(&action)
                && (request.method() == Method::POST || !is_model(&path)) =>
        {
            (named, action)
        }
        None if path == "stats" && !is_model(&path) => ("", "stats"),
        _ => (&*path, ""),
    };
    let (name, version) = named.rsplit_once("/versions/").unwrap_or((named, ""));
    let model = server.model(name, version);
    let is_extension = || path.match_indices('/').any(|(end, _)| is_model(&path[..end]));
    if action.is_empty()
        && model.is_err()
        && (version.contains('/') || version.is_empty() && is_extension())
    {
        return Err(unknown_extension());
    }
    check_method(request.method(), if action == "infer" { Method::POST } else { Method::GET })?;
    Ok(match action {
        "infer" => {
            let caller = Caller::of(request.headers())?;
            infer(&server, model?, request, &caller).instrument(caller.span("ModelInfer")).await?
        }
        "ready" => {
            let ready = server.is_model_ready(&*model?);
            (readiness(ready), Json(json!({ "name": name, "ready": ready }))).into_response()
        }
        "config" => Json(model?.config()).into_response(),
        "stats" => Json(server.statistics(name, version)?).into_response(),
        _ => Json(model?.metadata()).into_response(),
    })
}

async fn infer(server: &Server, model: Arc<Model>, request: Request, caller: &Caller) -> Reply {
    let ((head, body), limit) = (request.into_parts(), server.0.limits.message_bytes);
    let json_length = head.headers.get(JSON_LENGTH).map(|value| value.to_str().ok()?.parse().ok());
    let wrong = || Refusal::invalid("Inference-Header-Content-Length is not a number");
    let json_length = json_length.map(|length| length.ok_or_else(wrong)).transpose()?;

    let (body, held) = server.receive_body(&head.headers, body, Purpose::Rest).await?;
    let bare = (json_length == Some(0)).then(|| model.metadata().inputs);
    let parse = move |body: &[u8]| match bare {
        Some(inputs) => request::bare(body, inputs, limit),
        None => request::parse(body, json_length, limit),
    };
    let (inference, wishes) = sized(body.len(), move || parse(&body)).await?;
    let answer = server.infer(&model, inference, caller).await?;
    // Printing a number takes about as long as copying sixteen bytes.
    let size = answer.outputs.iter().map(|(_, tensor)| tensor.len().saturating_mul(16)).sum();
    let (mut headers, mut body, memory) =
        sized(size, move || response::write(&model.name, &answer, &wishes)).await?;
    if let Some(encoding) = wanted_encoding(&head.headers) {
        body = encoding.compress(body).await?.into();
        headers.insert(header::CONTENT_ENCODING, encoding.header());
    }
    Ok((headers, held.charge(body, memory)).into_response())
}

/// Tensors compress slowly and poorly, so a list of encodings, which most clients send unasked, does not count.
fn wanted_encoding(headers: &HeaderMap) -> Option<Encoding> {
    Encoding::named(headers.get(header::ACCEPT_ENCODING)?)
}
