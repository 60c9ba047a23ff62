//! The connection to one server.

use std::error::Error as _;
use std::time::Duration;

use bytes::Bytes;
use fanin::{Error, ErrorKind};
use http::HeaderMap;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::Model;
use super::probe::Prober;
use crate::wire::extensions::ConfigResponse;
use crate::wire::messages::{ModelMetadata, Query};
use crate::wire::{Codec, LOWEST_PRIORITY, decode_bounded};

pub(super) const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub(super) const READY: &str = "/inference.GRPCInferenceService/ModelReady";
const METADATA: &str = "/inference.GRPCInferenceService/ModelMetadata";
const CONFIG: &str = "/inference.GRPCInferenceService/ModelConfig";

/// How Triton refuses a call that lacks its header, with the code that otherwise means that it is busy.
const RESTRICTED: &str = "This protocol is restricted";

/// The source of the error for a question that got no answer in time.
#[derive(Debug)]
pub(super) struct Silence(Duration);

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer within {:?}", self.0)
    }
}

impl std::error::Error for Silence {}

/// Whether an `E` is among the causes of `status`.
pub(super) fn is_caused_by<E: std::error::Error + 'static>(status: &Status) -> bool {
    causes(status).any(|cause| cause.is::<E>())
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(status.source(), |&cause| cause.source())
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) max_message_bytes: usize,
    pub(super) probe_interval: Duration,
    pub(super) probe_timeout: Duration,
}

pub(super) struct Link {
    pub(super) address: String,
    pub(super) options: Options,
    pub(super) prober: Prober,
    endpoint: Endpoint,
    headers: HeaderMap,
    /// For inferences, and for questions, which must not queue behind those. The first question makes both, as that
    /// needs a runtime.
    channels: Mutex<Option<[Channel; 2]>>,
}

impl Link {
    pub(super) fn new(endpoint: Endpoint, headers: HeaderMap, options: Options) -> Self {
        Self {
            address: endpoint.uri().to_string().trim_end_matches('/').into(),
            options,
            prober: Prober::default(),
            endpoint,
            headers,
            channels: Mutex::default(),
        }
    }

    /// An error with a source is the transport's, and any other the server's. The link's own headers outrank those given.
    pub(super) async fn call(
        &self,
        method: &'static str,
        message: impl Message + 'static,
        timeout: Option<Duration>,
        mut headers: HeaderMap,
    ) -> Result<Bytes, Status> {
        let mut client = self.client(method);
        // A channel ends with its runtime.
        if client.ready().await.is_err() {
            self.hang_up();
            client = self.client(method);
            client.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
        }
        headers.extend(self.headers.clone());
        let mut request = tonic::Request::from_parts(
            MetadataMap::from_headers(headers),
            Default::default(),
            message,
        );
        // The header has room for eight digits of hours.
        timeout
            .into_iter()
            .for_each(|timeout| request.set_timeout(timeout.min(Duration::from_secs(1 << 30))));
        match client.unary(request, PathAndQuery::from_static(method), Codec::new()).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status)
                if status.code() == Code::Unavailable
                    && status.message().starts_with(RESTRICTED) =>
            {
                Err(Status::failed_precondition(format!("access is refused: {}", status.message())))
            }
            Err(status) => Err(status),
        }
    }

    fn client(&self, method: &str) -> Grpc<Channel> {
        let connect = || [(); 2].map(|()| self.endpoint.connect_lazy());
        let channel =
            self.channels.lock().get_or_insert_with(connect)[usize::from(method != INFER)].clone();
        Grpc::new(channel).max_decoding_message_size(self.options.max_message_bytes)
    }

    /// Makes the next call connect anew, as after a connection that has gone silent.
    pub(super) fn hang_up(&self) {
        *self.channels.lock() = None;
    }

    /// A question that must be answered within the probe's time-out.
    pub(super) async fn ask<M: Message + Default>(
        &self,
        method: &'static str,
        query: Query,
    ) -> Result<M, Status> {
        let limit = self.options.probe_timeout;
        let silent = |_| Status::from_error(Silence(limit).into());
        let answer = tokio::time::timeout(limit, self.call(method, query, None, HeaderMap::new()))
            .await
            .map_err(silent)??;
        decode_bounded(answer, None).map_err(|cause| Status::internal(format!("{cause:#}")))
    }

    /// Its metadata, and its lowest level of priority. Triton takes any lower one for the default.
    pub(super) async fn describe_model(
        &self,
        model: &Model,
    ) -> Result<(ModelMetadata, u64), Error> {
        let failed =
            |status| Error::new(ErrorKind::LoadFailed, self.describe(&model.name, &status));
        let metadata = self.ask(METADATA, model.query()).await.map_err(failed)?;
        // This method is an extension, which a server may lack or restrict.
        let config = self.ask::<ConfigResponse>(CONFIG, model.query()).await.ok();
        let levels = config.and_then(|it| Some(it.config?.dynamic_batching?.priority_levels));
        Ok((metadata, levels.filter(|&levels| levels > 0).unwrap_or(LOWEST_PRIORITY)))
    }

    pub(super) fn describe(&self, model: &str, status: &Status) -> String {
        let cause = causes(status).last();
        let problem = match (cause, status.code()) {
            (Some(cause), _) => format!("cannot reach it: {cause}"),
            (None, Code::Unauthenticated | Code::PermissionDenied) => {
                format!("access is refused ({:?})", status.code())
            }
            (None, code) => format!("{} ({code:?})", status.message()),
        };
        // A server may repeat what it was sent.
        let secrets =
            self.headers.values().filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
        let problem = secrets
            .filter(|it| it.len() >= 4)
            .fold(problem, |text, it| text.replace(it, "[hidden]"));
        format!("{}: model {model:?}: {problem}", self.address)
    }
}
