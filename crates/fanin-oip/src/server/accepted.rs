//! Lets the routes of other APIs use the server's token, limits and draining.

use axum::body::Body;
use axum::extract::{MatchedPath, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, header};
use serde::Serialize;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Server;
use super::caller::Caller;
use super::compression::Encoding;
use super::gate::{Held, Purpose};
use super::refusal::Refusal;
use crate::wire::sized;

/// A request that has passed a server's checks, from [`Server::accept`]. Until it is dropped, its body counts
/// against the server's limits and a drain waits for it.
#[must_use = "the request counts as in flight only until this is dropped"]
pub struct Accepted {
    body: Bytes,
    caller: Caller,
    span: tracing::Span,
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
        let caller = Caller::of(&head.headers)?;
        let route = head.extensions.get().map_or("", MatchedPath::as_str);
        let span = caller.span(&format!("{} {route}", head.method));
        let (body, held) = self.receive_body(&head.headers, body, Purpose::Rest).await?;
        Ok(Accepted { body, caller, span, held, _counted: self.count_inference()? })
    }

    /// The body of a REST request, decompressed.
    pub(super) async fn receive_body(
        &self,
        headers: &HeaderMap,
        body: Body,
        purpose: Purpose,
    ) -> Result<(Bytes, Held), Refusal> {
        let (gate, encoding) = (&self.0.gate, Encoding::of(headers.get(header::CONTENT_ENCODING))?);
        let (body, held) = gate.receive(body, purpose).await?;
        match encoding {
            Some(encoding) => encoding.decompress(body, gate, gate.limit(purpose)).await,
            None => Ok((body, held)),
        }
    }
}

impl Accepted {
    /// Its whole body, decompressed.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The tenant that its header names.
    pub fn tenant(&self) -> Option<&str> {
        self.caller.tenant.as_deref()
    }

    /// Gives a run the tenant and the trace context of its headers.
    pub fn apply(&self, request: fanin::Request) -> fanin::Request {
        self.caller.apply(request)
    }

    /// The span in which to work on it, which continues its client's trace.
    pub fn span(&self) -> &tracing::Span {
        &self.span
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
