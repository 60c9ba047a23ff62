//! Lets the routes of other APIs use the server's token, limits and draining.

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, header};
use serde::Serialize;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Server;
use super::gate::{Held, Purpose};
use super::models::tenant;
use super::refusal::Refusal;
use crate::wire::sized;

/// A request that has passed a server's checks, from [`Server::accept`]. Until it is dropped, its body counts
/// against the server's limits and a drain waits for it.
pub struct Accepted {
    body: Bytes,
    tenant: Option<String>,
    held: Held,
    _counted: TaskTrackerToken,
}

impl Server {
    /// For a route of your own that only reads.
    ///
    /// # Errors
    /// If the server has a token, and `headers` lack it.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        self.0.gate.authenticate(headers)
    }

    /// Receives a request for an inference on a route of your own, as the server receives those on its routes.
    ///
    /// # Errors
    /// If it lacks the token or passes a limit, or the server drains.
    ///
    /// # Cancel safety
    /// Dropping the future frees what has been received.
    pub async fn accept(&self, request: Request) -> Result<Accepted, Refusal> {
        let (head, body) = request.into_parts();
        self.authenticate(&head.headers)?;
        check_encoding(&head.headers)?;
        let (body, held) = self.0.gate.receive(body, Purpose::Rest).await?;
        let tenant = tenant(&head.headers)?.map(String::from);
        Ok(Accepted { body, tenant, held, _counted: self.count_inference()? })
    }
}

pub(super) fn check_encoding(headers: &HeaderMap) -> Result<(), Refusal> {
    match headers.get(header::CONTENT_ENCODING) {
        Some(encoding) if encoding != "identity" => {
            Err(Refusal::unsupported("compressed requests are not supported"))
        }
        _ => Ok(()),
    }
}

impl Accepted {
    /// Its whole body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The tenant that its header names.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// What `decode` makes of its body. A large one is decoded off the runtime's workers.
    pub async fn decode<T: Send + 'static>(
        &self,
        decode: impl FnOnce(&[u8]) -> T + Send + 'static,
    ) -> T {
        let body = self.body.clone();
        sized(body.len(), move || decode(&body)).await
    }

    /// A JSON response with what `answer` gives, which counts against the server's limits until it is sent. If it will
    /// have many `bytes`, it is made off the runtime's workers.
    ///
    /// # Errors
    /// If it cannot be written as JSON.
    pub async fn reply<T: Serialize>(
        self,
        bytes: usize,
        answer: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Response, Refusal> {
        let json = sized(bytes, move || serde_json::to_vec(&answer())).await;
        let json = self.held.charge(json.map_err(Refusal::internal)?.into(), None);
        Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
    }
}

impl std::fmt::Debug for Accepted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Accepted").field("bytes", &self.body.len()).finish_non_exhaustive()
    }
}
