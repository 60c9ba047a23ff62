//! `ModelStreamInfer`: many inferences on one call, each of which may send what its run emits.
//!
//! As on Triton, a request that fails gets a response that says so and leaves the call open, and the responses of
//! models that emit nothing keep the order of their requests.

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use fanin::{Outputs, RunStream, Tensor};
use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream, Fuse, FuturesOrdered, SelectAll};
use futures::{FutureExt, StreamExt};
use hyper::body::Body;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::framing::{Framing, Response};
use super::infer::{self, Received, Responder};
use crate::server::Server;
use crate::server::caller::Caller;
use crate::server::gate::{Incoming, Purpose};
use crate::server::inference::{Admitted, Answer};
use crate::server::model::Channel;
use crate::server::refusal::Refusal;
use crate::wire::extensions::StreamResponse;
use crate::wire::messages::{Choice, InferResponse, Parameter};

pub(super) const METHOD: &str = "ModelStreamInfer";
/// With this many unanswered, a call's next request is not read.
const MOST_REQUESTS: usize = 256;
/// The parameter by which Triton's clients know a request's last response.
const IS_FINAL: &str = "triton_final_response";

/// An error ends the call.
type Frame = Result<Bytes, Refusal>;

/// A request that has been read.
enum Started {
    Single(BoxFuture<'static, Frame>),
    Emitting(BoxStream<'static, Frame>),
}

/// What all requests of one call have in common.
pub(super) struct StreamCall {
    pub(super) server: Server,
    pub(super) caller: Caller,
    pub(super) deadline: Option<Instant>,
    pub(super) framing: Framing,
}

impl StreamCall {
    pub(super) fn respond(
        self,
        body: impl Body<Data = Bytes, Error: Display + Send> + Send + 'static,
    ) -> Response {
        let server = self.server.clone();
        let (framing, state) = (self.framing, (self, Incoming::new(Box::pin(body))));
        let requests = stream::try_unfold(state, async |(call, mut incoming)| {
            let has_more = call.server.0.draining.run_until_cancelled(incoming.has_more()).await;
            if !has_more.ok_or_else(Refusal::draining)?? {
                return Ok(None);
            }
            let gate = &call.server.0.gate;
            let framed = gate.receive_from(&mut incoming, Purpose::Stream).await?;
            let message = call.framing.unframe(framed, gate, Purpose::Stream).await?;
            let (received, responder) = infer::decode(message, call.framing)?;
            let started =
                call.start(received, responder.into()).instrument(call.caller.span(METHOD)).await;
            Ok(Some((started, (call, incoming))))
        });
        let (single, emitting, end) = Default::default();
        let responses =
            Responses { server, requests: requests.boxed().fuse(), single, emitting, end };
        framing.respond(stream::unfold(responses, async |mut all| Some((all.next().await?, all))))
    }

    async fn start(&self, received: Received, responder: Arc<Responder>) -> Started {
        let writer = Writer { responder, span: Span::current() };
        let started = async {
            let (model, mut inference) = received.read(&self.server, self.deadline).await?;
            let (channel, wants_outputs) = choose_channel(model.channels(), &mut inference.outputs);
            let (request, admitted) = self.server.admit(&model, inference, &self.caller)?;
            let (plan, writer) = (&model.plan, writer.clone());
            let Some(Channel { name, is_text }) = channel else {
                let run = plan.run(request);
                return Ok(Started::Single(
                    async move { writer.last(run.await, &admitted, true).await }.boxed(),
                ));
            };
            let emitter = Emitter { writer, admitted, wants_outputs, channel: name.clone() };
            Ok(Started::Emitting(match is_text {
                true => emitter
                    .frames(plan.run_streaming(request, name), |text: String| vec![text].into()),
                false => emitter.frames(plan.run_streaming(request, name), |tensor: Tensor| tensor),
            }))
        };
        match started.await {
            Ok(started) => started,
            Err(refusal) => Started::Single(ready(writer.failure(refusal).await).boxed()),
        }
    }
}

/// The channel that a request names among its `outputs`, or the first if it names no output. Also whether it wants any
/// of the graph's outputs.
fn choose_channel(channels: Vec<Channel>, outputs: &mut Vec<String>) -> (Option<Channel>, bool) {
    if outputs.is_empty() {
        return (channels.into_iter().next(), true);
    }
    let chosen = channels.into_iter().find(|channel| outputs.contains(&channel.name));
    outputs.retain(|name| chosen.as_ref().is_none_or(|channel| channel.name != *name));
    (chosen, !outputs.is_empty())
}

struct Responses {
    server: Server,
    requests: Fuse<BoxStream<'static, Result<Started, Refusal>>>,
    single: FuturesOrdered<BoxFuture<'static, Frame>>,
    emitting: SelectAll<BoxStream<'static, Frame>>,
    /// Why no more requests are read. Those before are answered first.
    end: Option<Refusal>,
}

impl Responses {
    async fn next(&mut self) -> Option<Frame> {
        loop {
            // A message that the gate refuses would end the call, so it reads ahead only while there is room to spare.
            let unanswered = self.single.len() + self.emitting.len();
            let has_room = unanswered == 0
                || (unanswered < MOST_REQUESTS && !self.server.0.gate.is_half_full());
            tokio::select! {
                Some(frame) = self.single.next() => return Some(frame),
                Some(frame) = self.emitting.next() => return Some(frame),
                Some(request) = self.requests.next(), if has_room => match request {
                    Ok(Started::Single(frame)) => self.single.push_back(frame),
                    Ok(Started::Emitting(frames)) => self.emitting.push(frames),
                    Err(refusal) => self.end = Some(refusal),
                },
                else => if self.requests.is_done() {
                    return self.end.take().map(Err);
                },
            }
        }
    }
}

/// Makes the responses to one request, whose span lasts as long as this.
#[derive(Clone)]
struct Writer {
    responder: Arc<Responder>,
    span: Span,
}

impl Writer {
    async fn last(
        &self,
        result: fanin::Result<Outputs>,
        admitted: &Admitted,
        wants_outputs: bool,
    ) -> Frame {
        let frame = async {
            let mut answer = admitted.answer(&result?);
            answer.outputs.retain(|_| wants_outputs);
            self.answer(answer, true).await
        };
        match frame.instrument(self.span.clone()).await {
            Err(refusal) => self.failure(refusal).await,
            frame => frame,
        }
    }

    async fn answer(&self, answer: Answer, is_final: bool) -> Result<Bytes, Refusal> {
        self.responder.frame(answer, |response| message(response, is_final, String::new())).await
    }

    async fn failure(&self, refusal: Refusal) -> Frame {
        let message = message(self.responder.empty(), true, refusal.message().into());
        self.responder.frame_message(message, None).await
    }
}

fn message(
    mut infer_response: InferResponse,
    is_final: bool,
    error_message: String,
) -> StreamResponse {
    infer_response
        .parameters
        .insert(IS_FINAL.into(), Parameter { choice: Some(Choice::Flag(is_final)) });
    StreamResponse { error_message, infer_response }
}

/// A request that reads a channel.
struct Emitter {
    writer: Writer,
    admitted: Admitted,
    channel: String,
    wants_outputs: bool,
}

impl Emitter {
    /// A response for each item, and then the last.
    fn frames<T: Send + 'static>(
        self,
        run: RunStream<T>,
        to_tensor: fn(T) -> Tensor,
    ) -> BoxStream<'static, Frame> {
        let frames = stream::unfold(Some((self, run)), move |state| async move {
            let (this, mut run) = state?;
            let Self { writer, admitted, channel, wants_outputs } = &this;
            let Some(Ok(item)) = run.next().await else {
                return Some((
                    writer.last(run.finish().await, admitted, *wants_outputs).await,
                    None,
                ));
            };
            let answer = admitted.partial_answer(vec![(channel.clone(), to_tensor(item))]);
            Some(match writer.answer(answer, false).await {
                Ok(frame) => (Ok(frame), Some((this, run))),
                Err(refusal) => (writer.failure(refusal).await, None),
            })
        });
        frames.boxed()
    }
}
