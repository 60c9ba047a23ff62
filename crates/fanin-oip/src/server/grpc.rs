//! The gRPC service.

use std::convert::Infallible;
use std::fmt::Display;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use fanin::MemoryReservation;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderMap, HeaderValue, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use tonic::codec::{EncodeBody, SingleMessageCompressionOverride};

use super::Server;
use super::gate::{GRPC_PREFIX, Purpose};
use super::models::{Inference, check_parameters, server_metadata, tenant};
use super::refusal::Refusal;
use crate::wire::messages::{
    Choice, InferRequest, InferResponse, Parameter, Parameters, Query, Verdict,
};
use crate::wire::{Codec, FAILURES, SERVICE, clip, decode_bounded, from_grpc, sized, to_grpc};

const RAW_INPUTS: u32 = 7;

type Response = http::Response<tonic::body::Body>;

/// `inference.GRPCInferenceService`, from [`Server::grpc`].
#[derive(Clone, Debug)]
pub struct GrpcService(pub(super) Server);

impl tonic::server::NamedService for GrpcService {
    const NAME: &'static str = SERVICE;
}

impl<B> tower_service::Service<http::Request<B>> for GrpcService
where
    B: Body<Data = Bytes, Error: Display + Send> + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let server = self.0.clone();
        async move {
            Ok(answer(&server, request).await.unwrap_or_else(|it| Status::from(it).into_http()))
        }
        .boxed()
    }
}

async fn answer(
    server: &Server,
    request: http::Request<impl Body<Data = Bytes, Error: Display>>,
) -> Result<Response, Refusal> {
    let ((head, body), gate) = (request.into_parts(), &server.0.gate);
    let method =
        head.uri.path().get(1..).and_then(|path| path.strip_prefix(SERVICE)?.strip_prefix('/'));
    let method = method.unwrap_or(head.uri.path());
    if !matches!(method, "ServerLive" | "ServerReady") {
        gate.authenticate(&head.headers)?;
    }
    let deadline = timeout(&head.headers).and_then(|timeout| Instant::now().checked_add(timeout));
    let purpose = if method == "ModelInfer" { Purpose::Grpc } else { Purpose::Query };
    let (framed, held) = gate.receive(body, purpose).await?;
    let message = unframe(&framed)?;

    let model = || {
        let Query { name, version } =
            decode_bounded(message.clone(), None).map_err(Refusal::invalid)?;
        server.model(&name, &version)
    };
    Ok(match method {
        "ModelInfer" => {
            drop(framed);
            let (response, mut memory) =
                infer(server, message, deadline, tenant(&head.headers)?).await?;
            let charge =
                move |frame: Frame<Bytes>| frame.map_data(|data| held.charge(data, memory.take()));
            respond(response).map(|body| tonic::body::Body::new(body.map_frame(charge)))
        }
        "ServerLive" => respond(Verdict { is_so: true }),
        "ServerReady" => respond(Verdict { is_so: server.are_ready(&server.0.models) }),
        "ModelReady" => {
            respond(Verdict { is_so: model().is_ok_and(|model| server.are_ready([model])) })
        }
        "ServerMetadata" => respond(server_metadata()),
        "ModelMetadata" => respond(model()?.metadata()),
        other => {
            return Err(Refusal::unsupported(format_args!("there is no method {:?}", clip(other))));
        }
    })
}

async fn infer(
    server: &Server,
    message: Bytes,
    deadline: Option<Instant>,
    tenant: Option<&str>,
) -> Result<(InferResponse, Option<MemoryReservation>), Refusal> {
    let size = message.len();
    let request = decode_bounded(message, Some(RAW_INPUTS)).map_err(Refusal::invalid)?;
    let InferRequest { model_name, model_version, id, parameters, inputs, outputs, raw_contents } =
        request;
    let model = server.model(&model_name, &model_version)?;
    let mut all =
        inputs.iter().map(|it| &it.parameters).chain(outputs.iter().map(|it| &it.parameters));
    all.try_for_each(|parameters| check_parameters(|name| parameters.contains_key(name)))?;

    let limit = server.0.limits.message_bytes;
    let inputs = sized(size, move || from_grpc("input", inputs, &raw_contents, limit)).await;
    let inference = Inference {
        inputs: inputs.map_err(Refusal::unreadable)?,
        outputs: outputs.into_iter().map(|output| output.name).collect(),
        priority: whole(&parameters, "priority")?,
        timeout_micros: whole(&parameters, "timeout")?,
        deadline,
    };
    let answer = server.infer(model, inference, tenant).await?;
    let outputs = answer.outputs.iter().map(|(name, tensor)| (&**name, tensor));
    let (outputs, raw_contents) = to_grpc(outputs).map_err(Refusal::internal)?;
    let model_version = answer.version.clone();
    let failures =
        answer.failures.iter().map(|text| Parameter { choice: Some(Choice::Text(text.clone())) });
    let parameters = failures.map(|failures| (FAILURES.into(), failures)).collect();
    let response =
        InferResponse { model_name, model_version, id, parameters, outputs, raw_contents };
    let memory = answer.hold(response.encoded_len())?;
    Ok((response, memory))
}

fn whole(parameters: &Parameters, name: &str) -> Result<u64, Refusal> {
    match parameters.get(name).map(|parameter| &parameter.choice) {
        None => Ok(0),
        Some(&Some(Choice::Unsigned(number))) => Ok(number),
        Some(&Some(Choice::Signed(number @ 0..))) => Ok(number as u64),
        Some(_) => Err(Refusal::invalid(format_args!(
            "the parameter {name:?} must be a whole number from 0"
        ))),
    }
}

/// The gate has read the body, since tonic would allocate all that a message claims before it arrives.
fn unframe(framed: &Bytes) -> Result<Bytes, Refusal> {
    match framed[..] {
        [1, ..] => Err(Refusal::unsupported("compressed messages are not supported")),
        [0, a, b, c, d, ref rest @ ..]
            if u32::from_be_bytes([a, b, c, d]) as usize == rest.len() =>
        {
            Ok(framed.slice(GRPC_PREFIX..))
        }
        _ => Err(Refusal::invalid("expected one gRPC message")),
    }
}

fn respond<M: Message + 'static>(message: M) -> Response {
    let source = futures::stream::iter([Ok(message)]);
    let body = EncodeBody::new_server(
        Codec::<M>::new(),
        source,
        None,
        SingleMessageCompressionOverride::default(),
        None,
    );
    let mut response = Response::new(tonic::body::Body::new(body));
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

fn timeout(headers: &HeaderMap) -> Option<Duration> {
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
    unit.checked_mul(count.parse().ok()?)
}
