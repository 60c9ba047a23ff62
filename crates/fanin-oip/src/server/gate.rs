//! What a request must pass before it is decoded: the token, and the limits on its size and speed.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use subtle::ConstantTimeEq;
use tokio::time::{Instant, timeout_at};

use super::Limits;
use super::refusal::Refusal;

const SLOWEST_BYTES_A_SECOND: f64 = 65_536.0;
/// A gRPC message follows a flag and its length.
pub(super) const GRPC_PREFIX: usize = 5;

pub(super) struct Gate {
    token: Option<String>,
    limits: Limits,
    buffered: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    Plain,
    Grpc,
}

/// A request's share of the server's memory, to keep until it is answered.
pub(super) struct Held<'a> {
    gate: &'a Gate,
    bytes: usize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.gate.buffered.fetch_sub(self.bytes, Relaxed);
    }
}

impl Gate {
    pub(super) fn new(token: Option<String>, limits: Limits) -> Self {
        Self { token, limits, buffered: 0.into() }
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

    /// The whole body, of at most `limit` bytes. Memory is taken only for bytes that have come.
    pub(super) async fn receive(
        &self,
        body: impl Body<Data = Bytes, Error: std::fmt::Display>,
        framing: Framing,
        limit: usize,
    ) -> Result<(Bytes, Held<'_>), Refusal> {
        let prefix = if framing == Framing::Grpc { GRPC_PREFIX } else { 0 };
        let check = |size: usize| match size.saturating_sub(prefix) {
            // These words are what gRPC's own libraries say, and how clients tell it from being busy.
            size if size > limit => Err(Refusal::too_large(format_args!(
                "the request is larger than max ({size} vs. {limit} bytes)"
            ))),
            _ => Ok(()),
        };
        check(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let (mut body, mut all, start) = (pin!(body), Vec::new(), Instant::now());
        let mut held = Held { gate: self, bytes: 0 };
        loop {
            let earned = Duration::from_secs_f64(all.len() as f64 / SLOWEST_BYTES_A_SECOND);
            let frame = timeout_at(start + self.limits.patience + earned, body.frame()).await;
            let frame =
                frame.map_err(|_| Refusal::too_slow("the request is arriving too slowly"))?;
            let Some(frame) = frame.transpose().map_err(Refusal::cancelled)? else {
                return Ok((all.into(), held));
            };
            let Ok(data) = frame.into_data() else { continue };
            check(all.len() + data.len())?;
            held.grow(data.len())?;
            all.extend_from_slice(&data);
            if let (Framing::Grpc, &[_, a, b, c, d, ..]) = (framing, &all[..]) {
                check(prefix.saturating_add(u32::from_be_bytes([a, b, c, d]) as usize))?;
            }
        }
    }
}

impl Held<'_> {
    fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Gate { limits, buffered, .. } = self.gate;
        let limit = limits.buffered_bytes.max(limits.message_bytes.saturating_add(GRPC_PREFIX));
        self.bytes += bytes;
        match buffered.fetch_add(bytes, Relaxed) + bytes {
            total if total > limit => Err(Refusal::unavailable(format_args!(
                "the server holds {limit} bytes of requests already"
            ))),
            _ => Ok(()),
        }
    }
}
