//! What a request must pass before it is decoded: the token, and the limits on its size and speed.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use fanin::MemoryReservation;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use subtle::ConstantTimeEq;
use tokio::time::{Instant, timeout_at};

use super::Limits;
use super::refusal::Refusal;

const LARGEST_QUERY: usize = 4 << 10;
const SLOWEST_BYTES_A_SECOND: f64 = 65_536.0;
/// A gRPC message follows a flag and its length.
pub(super) const GRPC_PREFIX: usize = 5;

pub(super) struct Gate {
    token: Option<String>,
    limits: Limits,
    buffered: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Rest,
    Grpc,
    /// A gRPC method that carries no tensors.
    Query,
}

/// A share of the server's memory: a request's until it is answered, or an answer's until it is sent.
pub(super) struct Held {
    buffered: Arc<AtomicUsize>,
    bytes: usize,
}

impl Held {
    /// Returns how much all hold now.
    fn grow(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.buffered.fetch_add(bytes, Relaxed) + bytes
    }

    /// `answer`, counted for as long as it exists, as is the `memory` that it has in its executor's budget.
    pub(super) fn charge(&self, answer: Bytes, memory: Option<MemoryReservation>) -> Bytes {
        struct Charged {
            answer: Bytes,
            _held: Held,
            _memory: Option<MemoryReservation>,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.answer
            }
        }
        let mut held = Self { buffered: self.buffered.clone(), bytes: 0 };
        held.grow(answer.len());
        Bytes::from_owner(Charged { answer, _held: held, _memory: memory })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.buffered.fetch_sub(self.bytes, Relaxed);
    }
}

impl Gate {
    pub(super) fn new(token: Option<String>, limits: Limits) -> Self {
        Self { token, limits, buffered: Arc::default() }
    }

    pub(super) fn authenticate(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(token) = &self.token else { return Ok(()) };
        let given = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        match given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, given)) if given.trim().as_bytes().ct_eq(token.as_bytes()).into() => Ok(()),
            _ => Err(Refusal::unauthenticated("a valid bearer token is required")),
        }
    }

    /// The whole body. Memory is taken only for bytes that have come.
    pub(super) async fn receive(
        &self,
        body: impl Body<Data = Bytes, Error: std::fmt::Display>,
        purpose: Purpose,
    ) -> Result<(Bytes, Held), Refusal> {
        let prefix = if purpose == Purpose::Rest { 0 } else { GRPC_PREFIX };
        let limit =
            if purpose == Purpose::Query { LARGEST_QUERY } else { self.limits.message_bytes };
        let check = |size: usize| match size.saturating_sub(prefix) {
            // These words are what gRPC's own libraries say, and how clients tell it from being busy.
            size if size > limit => Err(Refusal::too_large(format_args!(
                "the request is larger than max ({size} vs. {limit} bytes)"
            ))),
            _ => Ok(()),
        };
        check(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let (mut body, mut all, start) = (pin!(body), Vec::new(), Instant::now());
        let mut held = Held { buffered: self.buffered.clone(), bytes: 0 };
        let Limits { buffered_bytes, message_bytes, patience, .. } = self.limits;
        let budget = buffered_bytes.max(message_bytes.saturating_add(GRPC_PREFIX));
        loop {
            let earned = Duration::from_secs_f64(all.len() as f64 / SLOWEST_BYTES_A_SECOND);
            let frame =
                timeout_at((start + earned).min(Instant::now()) + patience, body.frame()).await;
            let frame =
                frame.map_err(|_| Refusal::too_slow("the request is arriving too slowly"))?;
            let Some(frame) = frame.transpose().map_err(Refusal::cancelled)? else {
                return Ok((all.into(), held));
            };
            let Ok(data) = frame.into_data() else { continue };
            check(all.len() + data.len())?;
            // A probe is answered however busy the server is.
            if held.grow(data.len()) > budget && purpose != Purpose::Query {
                return Err(Refusal::overloaded(format_args!(
                    "the server holds {budget} bytes of messages already"
                )));
            }
            all.extend_from_slice(&data);
            if let (GRPC_PREFIX, &[_, a, b, c, d, ..]) = (prefix, &all[..]) {
                check(prefix.saturating_add(u32::from_be_bytes([a, b, c, d]) as usize))?;
            }
        }
    }
}
