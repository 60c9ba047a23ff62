//! The connection to one server.

use std::error::Error as _;
use std::time::Duration;

use bytes::Bytes;
use fanin::{Error, ErrorKind};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::probe::Prober;
use super::transport::{Address, Transport};
use crate::wire::messages::{ModelMetadata, Query};
use crate::wire::{Codec, TENANT, decode_bounded};

pub(super) const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub(super) const READY: &str = "/inference.GRPCInferenceService/ModelReady";
const METADATA: &str = "/inference.GRPCInferenceService/ModelMetadata";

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
    origin: http::Uri,
    headers: HeaderMap,
    /// For inferences, and for questions, which must not queue behind those.
    transports: [Transport; 2],
}

impl Link {
    pub(super) fn new(address: Address, headers: HeaderMap, options: Options) -> Self {
        Self {
            address: address.uri.to_string().trim_end_matches('/').into(),
            options,
            prober: Prober::default(),
            origin: address.uri.clone(),
            headers,
            transports: [address.clone(), address].map(Transport::new),
        }
    }

    /// An error with a source is the transport's, and any other the server's.
    pub(super) async fn call(
        &self,
        method: &'static str,
        message: impl Message + 'static,
        timeout: Option<Duration>,
        tenant: Option<HeaderValue>,
    ) -> Result<Bytes, Status> {
        let transport = self.transports[usize::from(method != INFER)].clone();
        let limit = self.options.max_message_bytes;
        let mut client =
            Grpc::with_origin(transport, self.origin.clone()).max_decoding_message_size(limit);
        let mut headers = self.headers.clone();
        if let Some(tenant) = tenant {
            headers.entry(TENANT).or_insert(tenant);
        }
        let mut request = tonic::Request::from_parts(
            MetadataMap::from_headers(headers),
            Default::default(),
            message,
        );
        // The header has room for eight digits of hours.
        timeout
            .into_iter()
            .for_each(|timeout| request.set_timeout(timeout.min(Duration::from_secs(1 << 30))));
        Ok(client
            .unary(request, PathAndQuery::from_static(method), Codec::new())
            .await?
            .into_inner())
    }

    /// Makes the next call connect anew, as after a connection that has gone silent.
    pub(super) fn hang_up(&self) {
        self.transports.iter().for_each(Transport::hang_up);
    }

    /// A question that must be answered within the probe's time-out.
    pub(super) async fn ask<M: Message + Default>(
        &self,
        method: &'static str,
        query: Query,
    ) -> Result<M, Status> {
        let limit = self.options.probe_timeout;
        let silent = |_| Status::from_error(format!("no answer within {limit:?}").into());
        let answer = tokio::time::timeout(limit, self.call(method, query, None, None))
            .await
            .map_err(silent)??;
        decode_bounded(answer, None).map_err(|cause| Status::internal(format!("{cause:#}")))
    }

    pub(super) async fn metadata(&self, query: Query) -> Result<ModelMetadata, Error> {
        let name = query.name.clone();
        let failed = |status| Error::new(ErrorKind::LoadFailed, self.describe(&name, &status));
        self.ask(METADATA, query).await.map_err(failed)
    }

    pub(super) fn describe(&self, model: &str, status: &Status) -> String {
        let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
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
