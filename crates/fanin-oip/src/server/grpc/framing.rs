//! How gRPC carries messages, deadlines and statuses in HTTP/2.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use tokio::time::Instant;
use tonic::Status;

use crate::server::compression::Encoding;
use crate::server::gate::{GRPC_PREFIX, Gate, Held, Purpose};
use crate::server::refusal::Refusal;

const ENCODING: &str = "grpc-encoding";
const ACCEPTED_ENCODINGS: &str = "grpc-accept-encoding";

pub(super) type Response = http::Response<tonic::body::Body>;

/// The compression of one call. Its answers have that of its requests, since every client says that it accepts some.
#[derive(Clone, Copy)]
pub(super) struct Framing(Option<Encoding>);

impl Framing {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
        Encoding::of(headers.get(ENCODING)).map(Self)
    }

    /// The gate has read the message, since tonic would allocate all that it claims before it arrives.
    pub(super) async fn unframe(
        self,
        (framed, held): (Bytes, Held),
        gate: &Gate,
        purpose: Purpose,
    ) -> Result<(Bytes, Held), Refusal> {
        let is_compressed = match framed[..] {
            [flag @ (0 | 1), a, b, c, d, ref rest @ ..]
                if u32::from_be_bytes([a, b, c, d]) as usize == rest.len() =>
            {
                flag == 1
            }
            _ => return Err(Refusal::invalid("expected one gRPC message")),
        };
        let message = framed.slice(GRPC_PREFIX..);
        match (is_compressed, self.0) {
            (false, _) => Ok((message, held)),
            (true, Some(encoding)) => encoding.decompress(message, gate, gate.limit(purpose)).await,
            (true, None) => Err(Refusal::invalid(format_args!(
                "a compressed message needs the header {ENCODING}"
            ))),
        }
    }

    pub(super) async fn frame(self, message: impl Message) -> Result<Bytes, Refusal> {
        let prefix = |is_compressed: bool, len: usize| {
            let too_large = |_| Refusal::too_large("the answer is larger than max (4 GiB)");
            let [a, b, c, d] = u32::try_from(len).map_err(too_large)?.to_be_bytes();
            Ok::<_, Refusal>([is_compressed.into(), a, b, c, d])
        };
        let (len, mut framed) = (message.encoded_len(), Vec::new());
        let plain = prefix(false, len)?;
        framed.reserve_exact(GRPC_PREFIX + len);
        framed.extend(plain);
        message.encode(&mut framed).map_err(Refusal::internal)?;
        let Some(encoding) = self.0 else { return Ok(framed.into()) };
        let packed = encoding.compress(Bytes::from(framed).slice(GRPC_PREFIX..)).await?;
        Ok([&prefix(true, packed.len())?[..], &packed].concat().into())
    }

    pub(super) async fn respond_with(self, message: impl Message) -> Result<Response, Refusal> {
        Ok(self.respond(stream::iter([Ok(self.frame(message).await?)])))
    }

    /// Sends `frames`. A refusal among them is the call's status, and ends it.
    pub(super) fn respond(
        self,
        frames: impl Stream<Item = Result<Bytes, Refusal>> + Send + 'static,
    ) -> Response {
        let body = stream::unfold(Some(frames.boxed()), async |frames| {
            let mut frames = frames?;
            let status = match frames.next().await {
                Some(Ok(frame)) => return Some((Frame::data(frame), Some(frames))),
                Some(Err(refusal)) => refusal.into(),
                None => Status::ok(""),
            };
            let mut trailers = HeaderMap::new();
            _ = status.add_header(&mut trailers);
            Some((Frame::trailers(trailers), None))
        });
        let mut response =
            Response::new(tonic::body::Body::new(StreamBody::new(body.map(Ok::<_, Infallible>))));
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        if let Some(encoding) = self.0 {
            headers.insert(ENCODING, encoding.header());
        }
        response
    }
}

pub(super) fn refuse(refusal: Refusal) -> Response {
    let mut response = Status::from(refusal).into_http();
    response
        .headers_mut()
        .insert(ACCEPTED_ENCODINGS, HeaderValue::from_static("identity,gzip,deflate"));
    response
}

pub(super) fn deadline(headers: &HeaderMap) -> Option<Instant> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit.checked_mul(count.parse().ok()?)?)
}
