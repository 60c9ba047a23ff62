//! The routes under `/v2/repository`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::IntoResponse;
use http::Method;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Reply, check_method, unknown_extension};
use crate::server::Server;
use crate::server::gate::Purpose;
use crate::server::refusal::Refusal;
use crate::server::repository::Control;
use crate::wire::extensions::IndexRequest;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ControlRequest {
    parameters: BTreeMap<String, IgnoredAny>,
}

/// Takes `index`, `models/NAME/load` and `models/NAME/unload`.
pub(super) async fn route(
    State(server): State<Server>,
    path: Result<Path<String>, PathRejection>,
    request: Request,
) -> Reply {
    server.0.gate.authenticate(request.headers())?;
    check_method(request.method(), Method::POST)?;
    let Path(path) = path.map_err(Refusal::invalid)?;
    let (name, control) = match path.strip_prefix("models/").and_then(|it| it.rsplit_once('/')) {
        Some((name, "load")) => (name, Control::Load),
        Some((name, "unload")) => (name, Control::Unload),
        _ if path == "index" => {
            let IndexRequest { ready } = read(&server, request).await?;
            return Ok(Json(server.repository_index(ready).await?).into_response());
        }
        _ => return Err(unknown_extension()),
    };
    let ControlRequest { parameters } = read(&server, request).await?;
    Ok(server.control(control, name, parameters.into_keys()).await?.into_response())
}

/// The body may be empty.
async fn read<T: Default + DeserializeOwned>(
    server: &Server,
    request: Request,
) -> Result<T, Refusal> {
    let (head, body) = request.into_parts();
    let (body, _held) = server.receive_body(&head.headers, body, Purpose::RestQuery).await?;
    if body.is_empty() {
        Ok(T::default())
    } else {
        serde_json::from_slice(&body).map_err(Refusal::invalid)
    }
}
