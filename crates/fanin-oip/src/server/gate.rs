//! What a request must pass before it is decoded: the token, and the limits on its size and speed.

use std::fmt::Display;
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
    /// One message of several in a gRPC call.
    Stream,
    /// These two carry no tensors.
    RestQuery,
    GrpcQuery,
}

impl Purpose {
    fn is_query(self) -> bool {
        matches!(self, Self::RestQuery | Self::GrpcQuery)
    }

    fn prefix(self) -> usize {
        if matches!(self, Self::Rest | Self::RestQuery) { 0 } else { GRPC_PREFIX }
    }
}

/// A request's body, which may be read in several parts.
pub(super) struct Incoming<B> {
    body: B,
    unread: Bytes,
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> Incoming<B> {
    pub(super) fn new(body: B) -> Self {
        Self { body, unread: Bytes::new() }
    }

    /// Waits for a byte, or for the end.
    pub(super) async fn has_more(&mut self) -> Result<bool, Refusal> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.unread = frame.map_err(Refusal::cancelled)?.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}

/// A share of the server's memory: a request's until it is answered, or an answer's until it is sent.
pub(super) struct Held {
    buffered: Arc<AtomicUsize>,
    /// The most that all may hold together.
    budget: usize,
    bytes: usize,
}

impl Held {
    /// They count even if that is an error.
    pub(super) fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.bytes += bytes;
        match self.buffered.fetch_add(bytes, Relaxed) + bytes > self.budget {
            true => Err(Refusal::overloaded(format_args!(
                "the server holds {} bytes of messages already",
                self.budget
            ))),
            false => Ok(()),
        }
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
        let mut held = Self { buffered: self.buffered.clone(), budget: self.budget, bytes: 0 };
        _ = held.grow(answer.len());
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

    /// The most bytes that a message may have.
    pub(super) fn limit(&self, purpose: Purpose) -> usize {
        if purpose.is_query() { LARGEST_QUERY } else { self.limits.message_bytes }
    }

    pub(super) fn hold_nothing(&self) -> Held {
        let budget =
            self.limits.buffered_bytes.max(self.limits.message_bytes.saturating_add(GRPC_PREFIX));
        Held { buffered: self.buffered.clone(), budget, bytes: 0 }
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.buffered.load(Relaxed) > self.hold_nothing().budget / 2
    }

    /// The whole body.
    pub(super) async fn receive(
        &self,
        body: impl Body<Data = Bytes, Error: Display>,
        purpose: Purpose,
    ) -> Result<(Bytes, Held), Refusal> {
        self.check_size(body.size_hint().lower().try_into().unwrap_or(usize::MAX), purpose)?;
        self.receive_from(&mut Incoming::new(pin!(body)), purpose).await
    }

    /// The rest of the body, or for a stream its next message. Memory is taken only for bytes that have come.
    pub(super) async fn receive_from(
        &self,
        incoming: &mut Incoming<impl Body<Data = Bytes, Error: Display> + Unpin>,
        purpose: Purpose,
    ) -> Result<(Bytes, Held), Refusal> {
        let (mut all, mut held, start) = (Vec::new(), self.hold_nothing(), Instant::now());
        loop {
            let claimed = match all[..] {
                [_, a, b, c, d, ..] if purpose.prefix() > 0 => {
                    u32::from_be_bytes([a, b, c, d]) as usize
                }
                _ => 0,
            };
            let claimed = claimed.saturating_add(purpose.prefix());
            self.check_size(claimed, purpose)?;
            let wanted = if purpose == Purpose::Stream { claimed - all.len() } else { usize::MAX };
            let earned = Duration::from_secs_f64(all.len() as f64 / SLOWEST_BYTES_A_SECOND);
            let due = (start + earned).min(Instant::now()) + self.limits.patience;
            let too_slow = |_| Refusal::too_slow("the request is arriving too slowly");
            if wanted == 0 || !timeout_at(due, incoming.has_more()).await.map_err(too_slow)?? {
                return Ok((all.into(), held));
            }
            let data = incoming.unread.split_to(wanted.min(incoming.unread.len()));
            self.check_size(all.len() + data.len(), purpose)?;
            // A probe is answered however busy the server is.
            held.grow(data.len()).or_else(|busy| purpose.is_query().then_some(()).ok_or(busy))?;
            all.extend_from_slice(&data);
        }
    }

    fn check_size(&self, size: usize, purpose: Purpose) -> Result<(), Refusal> {
        match (size.saturating_sub(purpose.prefix()), self.limit(purpose)) {
            // These words are what gRPC's own libraries say, and how clients tell it from being busy.
            (size, limit) if size > limit => Err(Refusal::too_large(format_args!(
                "the request is larger than max ({size} vs. {limit} bytes)"
            ))),
            _ => Ok(()),
        }
    }
}
