//! The gRPC service.

mod framing;
mod health;
mod infer;
mod stream;

use std::convert::Infallible;
use std::fmt::Display;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::body::Body;
use prost::Message;
use tracing::Instrument;

use self::framing::{Framing, Response};
use self::stream::StreamCall;
use super::Server;
use super::caller::Caller;
use super::gate::Purpose;
use super::refusal::Refusal;
use super::repository::Control;
use crate::wire::extensions::{ConfigResponse, ControlRequest, Index, IndexRequest};
use crate::wire::messages::{Query, Verdict};
use crate::wire::{SERVICE, clip, decode_bounded};

const INFER: &str = "ModelInfer";
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
const HEALTH_WATCH: &str = "/grpc.health.v1.Health/Watch";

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
        async move { Ok(answer(&server, request).await.unwrap_or_else(framing::refuse)) }.boxed()
    }
}

async fn answer(
    server: &Server,
    request: http::Request<impl Body<Data = Bytes, Error: Display + Send> + Send + 'static>,
) -> Result<Response, Refusal> {
    let ((head, body), gate) = (request.into_parts(), &server.0.gate);
    let method =
        head.uri.path().get(1..).and_then(|path| path.strip_prefix(SERVICE)?.strip_prefix('/'));
    let method = method.unwrap_or(head.uri.path());
    if !matches!(method, "ServerLive" | "ServerReady" | HEALTH_CHECK | HEALTH_WATCH) {
        gate.authenticate(&head.headers)?;
    }
    let (framing, deadline) = (Framing::of(&head.headers)?, framing::deadline(&head.headers));
    if method == stream::METHOD {
        let caller = Caller::of(&head.headers)?;
        return Ok(StreamCall { server: server.clone(), caller, deadline, framing }.respond(body));
    }
    let purpose = if method == INFER { Purpose::Grpc } else { Purpose::GrpcQuery };
    let message = framing.unframe(gate.receive(body, purpose).await?, gate, purpose).await?;
    if method != INFER {
        return answer_query(server, method, message.0, framing).await;
    }
    let (request, caller) = (infer::decode(message, framing)?, Caller::of(&head.headers)?);
    let frame =
        infer::unary(server, request, deadline, &caller).instrument(caller.span(INFER)).await?;
    Ok(framing.respond(futures::stream::iter([Ok(frame)])))
}

/// The methods that carry no tensors.
async fn answer_query(
    server: &Server,
    method: &str,
    message: Bytes,
    framing: Framing,
) -> Result<Response, Refusal> {
    let query = || decode::<Query>(&message);
    let model = || query().and_then(|Query { name, version }| server.model(&name, &version));
    match method {
        HEALTH_CHECK => framing.respond_with(health::check(server, &query()?.name)?).await,
        HEALTH_WATCH => Ok(health::watch(server.clone(), query()?.name, framing)),
        "ServerLive" => framing.respond_with(Verdict { is_so: true }).await,
        "ServerReady" => framing.respond_with(Verdict { is_so: server.is_ready() }).await,
        "ModelReady" => {
            let is_so = model().is_ok_and(|model| server.is_model_ready(&model));
            framing.respond_with(Verdict { is_so }).await
        }
        "ServerMetadata" => framing.respond_with(server.metadata()).await,
        "ModelMetadata" => framing.respond_with(model()?.metadata()).await,
        "ModelConfig" => {
            framing.respond_with(ConfigResponse { config: Some(model()?.config()) }).await
        }
        "ModelStatistics" => {
            let Query { name, version } = query()?;
            framing.respond_with(server.statistics(&name, &version)?).await
        }
        "RepositoryIndex" => {
            let IndexRequest { ready } = decode(&message)?;
            framing.respond_with(Index { models: server.repository_index(ready).await? }).await
        }
        "RepositoryModelLoad" | "RepositoryModelUnload" => {
            let control =
                if method == "RepositoryModelLoad" { Control::Load } else { Control::Unload };
            let ControlRequest { model_name, parameters } = decode(&message)?;
            server.control(control, &model_name, parameters.into_keys()).await?;
            framing.respond_with(()).await
        }
        other => Err(Refusal::unsupported(format_args!("there is no method {:?}", clip(other)))),
    }
}

fn decode<M: Message + Default>(message: &Bytes) -> Result<M, Refusal> {
    decode_bounded(message.clone(), None).map_err(Refusal::invalid)
}
