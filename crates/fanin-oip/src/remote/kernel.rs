//! One call on a server.

use std::error::Error as _;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanin::{
    Call, Data, Error, ErrorKind, Kernel, KernelInfo, Port, Priority, Reply, Signature, Tensor,
    async_trait,
};
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tokio::time::Instant;
use tonic::{Code, Status, TimeoutExpired};

use super::Model;
use super::link::{INFER, Link, is_caused_by};
use super::probe::Watch;
use crate::wire::messages::{Choice, InferRequest, InferResponse, Parameter, RequestedOutput};
use crate::wire::{
    FAILURES, LONGEST_TENANT, MOST_FAILURES, TENANT, clip, decode_bounded, from_grpc, sized,
    to_grpc, trace,
};

const RAW_OUTPUTS: u32 = 6;

pub(super) struct RemoteKernel {
    pub(super) link: Arc<Link>,
    /// That link, and those of its replicas.
    pub(super) group: Arc<[Arc<Link>]>,
    pub(super) model: Model,
    pub(super) lowest_priority: u64,
    pub(super) info: KernelInfo,
    pub(super) _watch: Arc<Watch>,
}

#[async_trait]
impl Kernel for RemoteKernel {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    /// Dropping the future resets the stream, which cancels the call on the server.
    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let signature = self.info.signature().context("a remote kernel has a signature")?;
        let (request, limit) =
            (self.request(&call, signature)?, self.link.options.max_message_bytes);
        let size = request.encoded_len();
        if size > limit {
            let problem = format_args!("the request has {size} bytes, over the limit of {limit}");
            return Err(self.error(ErrorKind::InvalidInput, problem).into());
        }
        let timeout =
            call.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut headers = HeaderMap::new();
        if let Some(tenant) = self.tenant(&call)? {
            headers.insert(TENANT, tenant);
        }
        trace::inject(call.trace_context(), &mut headers);
        let reply = self
            .link
            .call(INFER, request, timeout, headers)
            .await
            .map_err(|status| self.failure(&status, &call))?;
        let answer = sized(reply.len(), move || decode(reply, limit)).await;
        let reply = answer.and_then(|Answer { outputs, failures }| {
            for failure in failures.lines().take(MOST_FAILURES).map(clip) {
                call.note_failure(&self.error(ErrorKind::KernelFailed, format_args!("{failure}")));
            }
            signature.outputs().iter().map(|port| pick(port, &outputs)).collect()
        });
        reply.map_err(|cause| self.error(ErrorKind::InvalidReply, format_args!("{cause:#}")).into())
    }
}

impl RemoteKernel {
    fn request(&self, call: &Call, signature: &Signature) -> anyhow::Result<InferRequest> {
        let inputs = signature.inputs().iter().enumerate();
        let (inputs, raw_contents) =
            to_grpc(inputs.filter_map(|(at, port)| Some((port.name(), call.input(at).ok()?))))?;
        // A server may leave out an optional output, but not one that is asked for by name.
        let asks = !signature.outputs().iter().any(Port::is_optional);
        let outputs = signature.outputs().iter().filter(|_| asks);
        let level = match call.priority() {
            Priority::High => Some(1),
            Priority::Low => Some(self.lowest_priority.try_into().unwrap_or(i64::MAX)),
            _ => None,
        };
        let priority = level
            .map(|level| ("priority".into(), Parameter { choice: Some(Choice::Signed(level)) }));
        Ok(InferRequest {
            model_name: self.model.name.clone(),
            model_version: self.model.version.clone(),
            id: call.run_id().to_string(),
            parameters: priority.into_iter().collect(),
            inputs,
            outputs: outputs
                .map(|port| RequestedOutput { name: port.name().into(), ..Default::default() })
                .collect(),
            raw_contents,
        })
    }

    /// Without it, the server's caches would take all tenants for one.
    fn tenant(&self, call: &Call) -> Result<Option<HeaderValue>, Error> {
        let Some(name) = call.tenant() else { return Ok(None) };
        let fits = (1..=LONGEST_TENANT).contains(&name.len()) && name.trim_ascii() == name;
        HeaderValue::from_bytes(name.as_bytes()).ok().filter(|_| fits).map(Some).ok_or_else(|| {
            let problem = format_args!(
                "tenant {:?} does not fit a header, which takes 1 to {LONGEST_TENANT} bytes without control \
                 characters or spaces at the ends",
                clip(name)
            );
            self.error(ErrorKind::InvalidInput, problem)
        })
    }

    fn failure(&self, status: &Status, call: &Call) -> Error {
        let is_late = call.deadline().is_some_and(|deadline| deadline <= Instant::now());
        let is_too_large = status.message().contains("larger than max");
        let lacks_memory = status.message().contains("not enough memory");
        let kind = match status.code() {
            _ if is_late || is_caused_by::<TimeoutExpired>(status) => ErrorKind::DeadlineExceeded,
            _ if status.source().is_some() => ErrorKind::Unavailable,
            // The server's deadline is rounded, or its own.
            Code::DeadlineExceeded => ErrorKind::DeadlineExceeded,
            Code::ResourceExhausted if is_too_large => ErrorKind::KernelFailed,
            Code::ResourceExhausted if lacks_memory => ErrorKind::OutOfMemory,
            Code::Unavailable | Code::ResourceExhausted => ErrorKind::Overloaded,
            Code::Cancelled | Code::Aborted | Code::NotFound => ErrorKind::Unavailable,
            Code::InvalidArgument => ErrorKind::InvalidInput,
            _ => ErrorKind::KernelFailed,
        };
        let error = Error::new(kind, self.link.describe(&self.model.name, status));
        // Only a probe tells a server that is busy from one that drains, or one lost call from a dead server. In a
        // rolling restart, another has just come back.
        if error.is_transient() {
            self.group.iter().for_each(|link| link.prober.doubt());
        }
        error
    }

    fn error(&self, kind: ErrorKind, problem: std::fmt::Arguments<'_>) -> Error {
        Error::new(kind, format!("{}: model {:?}: {problem}", self.link.address, self.model.name))
    }
}

struct Answer {
    outputs: Vec<(String, Tensor)>,
    /// What the server's run has done without, each on a line.
    failures: String,
}

fn decode(reply: Bytes, limit: usize) -> anyhow::Result<Answer> {
    let InferResponse { outputs, raw_contents, mut parameters, .. } =
        decode_bounded(reply, Some(RAW_OUTPUTS))?;
    let failures = match parameters.remove(FAILURES).and_then(|it| it.choice) {
        Some(Choice::Text(failures)) => failures,
        _ => String::new(),
    };
    Ok(Answer { outputs: from_grpc("output", outputs, &raw_contents, limit)?, failures })
}

fn pick(port: &Port, outputs: &[(String, Tensor)]) -> anyhow::Result<Data> {
    let name = port.name();
    let mut named = outputs.iter().filter(|(own, _)| own == name);
    let Some((_, tensor)) = named.next() else {
        let names: Vec<_> = outputs.iter().take(16).map(|(name, _)| name).collect();
        ensure!(port.is_optional(), "the reply has no output {name:?}, but {names:?}");
        return Ok(Data::absent());
    };
    ensure!(named.next().is_none(), "the reply has two outputs {name:?}");
    let fits = port.checked_ty().spec().is_some_and(|spec| spec.admits(tensor));
    ensure!(fits, "output {name:?}: expected {}, got {tensor}", port.ty());
    Ok(tensor.clone().into())
}
