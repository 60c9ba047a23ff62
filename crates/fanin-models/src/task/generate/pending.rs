//! A call of a generator, before and while it runs.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use fanin::{Call, Plan, Priority, Request, Run, RunStream};
use futures::future::BoxFuture;
use futures::stream::FusedStream;
use futures::{FutureExt, Stream, StreamExt};

use super::{PIECES, PROMPT, Prompt};
use crate::generation::{Completion, GenerationOptions, setters};
use crate::task::ANSWER;
use crate::task::pending::request_setters;

/// A text that is still to be generated. Await it for the whole [`Completion`], or [stream](Self::stream) it.
///
/// It fails as [`Plan::run`] does. A prompt or an option that the model cannot take is `InvalidInput`.
///
/// A prompt is never truncated. If it is too long to allow a reply, the error gives its length and
/// the limit.
#[must_use = "nothing runs until this is awaited or streamed"]
pub struct PendingCompletion {
    plan: Plan,
    request: Request,
    options: GenerationOptions,
}

impl PendingCompletion {
    pub(crate) fn new(plan: &Plan, prompt: Prompt) -> Self {
        let request = Request::new().supply_value(PROMPT, prompt).output(ANSWER);
        Self { plan: plan.clone(), request, options: GenerationOptions::new() }
    }

    request_setters!();
    setters!(.options);

    /// Sets all that `options` set.
    pub fn options(self, options: &GenerationOptions) -> Self {
        Self { options: options.or(&self.options), ..self }
    }

    /// Starts it, and gives its text in pieces as they come.
    pub fn stream(self) -> CompletionStream {
        self.start(|plan, request| CompletionStream(plan.run_streaming(request, PIECES)))
    }

    /// Starts it inside a node's call, as [`Call::run`] does. It then shares that run's admission, deadline,
    /// cancellation, priority and tenant.
    pub fn within(self, call: &Call) -> BoxFuture<'static, fanin::Result<Completion>> {
        completion(self.start(|plan, request| call.run(plan, request)))
    }

    /// As [`within`](Self::within) and [`stream`](Self::stream).
    pub fn stream_within(self, call: &Call) -> CompletionStream {
        self.start(|plan, request| CompletionStream(call.run_streaming(plan, request, PIECES)))
    }

    fn start<T>(self, run: impl FnOnce(&Plan, Request) -> T) -> T {
        let Self { plan, request, options } = self;
        run(&plan, request.context(options))
    }
}

fn completion(run: Run) -> BoxFuture<'static, fanin::Result<Completion>> {
    run.map(|outputs| outputs?.take(ANSWER)).boxed()
}

impl IntoFuture for PendingCompletion {
    type Output = fanin::Result<Completion>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        completion(self.start(Plan::run))
    }
}

impl fmt::Debug for PendingCompletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingCompletion").field("options", &self.options).finish_non_exhaustive()
    }
}

/// The pieces of a text as it is generated. Each has whole characters, and none is empty.
///
/// If the run fails, its error is the last item. A reader that falls behind pauses only its own text.
///
/// # Cancel safety
/// Dropping it ends the text. Dropping the future of `next` loses nothing.
#[derive(Debug)]
#[must_use = "dropping the stream ends its text"]
pub struct CompletionStream(RunStream<String>);

impl CompletionStream {
    /// Waits for the end, and gives the whole text, whether or not its pieces have been read.
    ///
    /// # Errors
    /// The run's error, even if the stream has yielded it.
    ///
    /// # Cancel safety
    /// Dropping the future ends the text.
    pub async fn finish(self) -> fanin::Result<Completion> {
        self.0.finish().await?.take(ANSWER)
    }
}

impl Stream for CompletionStream {
    type Item = fanin::Result<String>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl FusedStream for CompletionStream {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}
