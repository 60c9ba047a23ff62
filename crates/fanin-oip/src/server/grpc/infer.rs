//! The messages of one inference, alone or on a stream.

use std::sync::Arc;

use bytes::Bytes;
use fanin::MemoryReservation;
use prost::Message;
use tokio::time::Instant;

use super::framing::Framing;
use crate::server::Server;
use crate::server::caller::Caller;
use crate::server::gate::Held;
use crate::server::inference::{Answer, Inference};
use crate::server::model::Model;
use crate::server::parameters::is_refused;
use crate::server::refusal::Refusal;
use crate::wire::messages::{Choice, InferRequest, InferResponse, Parameter, Parameters};
use crate::wire::{FAILURES, decode_bounded, from_grpc, sized, to_grpc};

const RAW_INPUTS: u32 = 7;

/// What the responses to one request have in common. Its bytes count against the server's limit until this is dropped.
pub(super) struct Responder {
    model_name: String,
    id: String,
    framing: Framing,
    held: Held,
}

/// A request whose tensors are still encoded.
pub(super) struct Received {
    request: InferRequest,
    size: usize,
}

pub(super) fn decode(
    (message, held): (Bytes, Held),
    framing: Framing,
) -> Result<(Received, Responder), Refusal> {
    let size = message.len();
    let request: InferRequest =
        decode_bounded(message, Some(RAW_INPUTS)).map_err(Refusal::invalid)?;
    let responder =
        Responder { model_name: request.model_name.clone(), id: request.id.clone(), framing, held };
    Ok((Received { request, size }, responder))
}

/// Answers `ModelInfer`.
pub(super) async fn unary(
    server: &Server,
    (received, responder): (Received, Responder),
    deadline: Option<Instant>,
    caller: &Caller,
) -> Result<Bytes, Refusal> {
    let (model, inference) = received.read(server, deadline).await?;
    responder.frame(server.infer(&model, inference, caller).await?, |response| response).await
}

impl Received {
    pub(super) async fn read(
        self,
        server: &Server,
        deadline: Option<Instant>,
    ) -> Result<(Arc<Model>, Inference), Refusal> {
        let InferRequest {
            model_name,
            model_version,
            parameters,
            inputs,
            outputs,
            raw_contents,
            ..
        } = self.request;
        let model = server.model(&model_name, &model_version)?;
        let of_tensors =
            inputs.iter().map(|it| &it.parameters).chain(outputs.iter().map(|it| &it.parameters));
        if let Some((name, _)) = of_tensors
            .chain([&parameters])
            .flatten()
            .find(|(name, value)| is_refused(name, is_zero(value)))
        {
            return Err(Refusal::unsupported_parameter(name));
        }

        let limit = server.0.limits.message_bytes;
        let inputs =
            sized(self.size, move || from_grpc("input", inputs, &raw_contents, limit)).await;
        let inference = Inference {
            inputs: inputs.map_err(Refusal::unreadable)?,
            outputs: outputs.into_iter().map(|output| output.name).collect(),
            priority: whole(&parameters, "priority")?,
            timeout_micros: whole(&parameters, "timeout")?,
            deadline,
        };
        Ok((model, inference))
    }
}

impl Responder {
    /// The bytes of `message`, which count against the server's limit until they are sent.
    pub(super) async fn frame_message(
        &self,
        message: impl Message,
        memory: Option<MemoryReservation>,
    ) -> Result<Bytes, Refusal> {
        Ok(self.held.charge(self.framing.frame(message).await?, memory))
    }

    /// A response with nothing in it.
    pub(super) fn empty(&self) -> InferResponse {
        InferResponse {
            model_name: self.model_name.clone(),
            id: self.id.clone(),
            ..InferResponse::default()
        }
    }

    /// The bytes of the message that `wrap` makes of `answer`.
    pub(super) async fn frame<M: Message>(
        &self,
        answer: Answer,
        wrap: impl FnOnce(InferResponse) -> M,
    ) -> Result<Bytes, Refusal> {
        let outputs = answer.outputs.iter().map(|(name, tensor)| (&**name, tensor));
        let (outputs, raw_contents) = to_grpc(outputs).map_err(Refusal::internal)?;
        let failures = answer
            .failures
            .iter()
            .map(|text| Parameter { choice: Some(Choice::Text(text.clone())) });
        let parameters = failures.map(|failures| (FAILURES.into(), failures)).collect();
        let model_version = answer.version.clone();
        let message = wrap(InferResponse {
            model_version,
            parameters,
            outputs,
            raw_contents,
            ..self.empty()
        });
        let memory = answer.hold(message.encoded_len())?;
        self.frame_message(message, memory).await
    }
}

fn is_zero(parameter: &Parameter) -> bool {
    match &parameter.choice {
        Some(Choice::Flag(false) | Choice::Signed(0) | Choice::Unsigned(0)) => true,
        Some(Choice::Text(text)) => text.is_empty(),
        _ => false,
    }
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
