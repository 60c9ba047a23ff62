//! The caller's end of a run that emits.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::FusedStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::mpsc;

use crate::base::{Sink, error};
use crate::graph::{Channel, Key};
use crate::{Call, Data, Outputs, Plan, Request, Result, Run, RunId, Sequence};

/// How many items may wait for the caller before their node does.
const UNREAD: usize = 32;
/// How many items are kept for a caller who waits for an output.
const MOST_KEPT: usize = 1 << 16;

impl Plan {
    /// As [`Plan::run`], and yields the items that the run's nodes emit to `channel`.
    ///
    /// ```
    /// use fanin::{Executor, Graph, Request};
    /// use futures::StreamExt;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let mut graph = Graph::builder("spell");
    /// let (word, letters) = (graph.input_value::<String>("word"), graph.channel::<char>("letters"));
    /// let count = graph.task("spell", (word, letters), async |(word, letters), _| {
    ///     for letter in word.chars() {
    ///         letters.emit(letter).await?;
    ///     }
    ///     Ok(word.len())
    /// });
    /// graph.output("count", count);
    /// let plan = Executor::builder().build()?.load(&graph.build()?).await?;
    ///
    /// let mut stream = plan.run_streaming(Request::new().value(word, "fan".to_owned()), letters);
    /// while let Some(letter) = stream.next().await {
    ///     println!("{}", letter?);
    /// }
    /// assert_eq!(stream.finish().await?.take(count)?, 3);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Plan::run`], as the stream's last item.
    pub fn run_streaming<T: Send + 'static>(
        &self,
        request: Request,
        channel: impl Key<Channel<T>>,
    ) -> RunStream<T> {
        RunStream::start(request, channel, |request| self.run(request))
    }
}

impl Sequence {
    /// As [`Sequence::run`] and [`Plan::run_streaming`].
    pub fn run_streaming<T: Send + 'static>(
        &self,
        request: Request,
        channel: impl Key<Channel<T>>,
    ) -> RunStream<T> {
        RunStream::start(request, channel, |request| self.run(request))
    }
}

impl Call {
    /// As [`Call::run`] and [`Plan::run_streaming`].
    pub fn run_streaming<T: Send + 'static>(
        &self,
        plan: &Plan,
        request: Request,
        channel: impl Key<Channel<T>>,
    ) -> RunStream<T> {
        RunStream::start(request, channel, |request| self.run(plan, request))
    }
}

/// The items that a run emits, from [`Plan::run_streaming`].
///
/// It ends when the run has. If that has failed, the error is the last item, after all that were emitted before it.
/// A node waits while 32 of its items are unread, so a caller who stops reading holds the run up until its deadline.
///
/// # Cancel safety
/// Dropping it cancels the run. Dropping the future of `next` loses nothing.
#[must_use = "dropping the stream cancels its run"]
pub struct RunStream<T> {
    // First, so that the run is cancelled before its nodes find the channel closed.
    run: Run,
    receiver: mpsc::Receiver<T>,
    /// Items that were received while the caller waited for an output.
    received: VecDeque<T>,
    result: Option<Result<Outputs>>,
    is_terminated: bool,
}

impl<T: Send + 'static> RunStream<T> {
    fn start(
        mut request: Request,
        channel: impl Key<Channel<T>>,
        start: impl FnOnce(Request) -> Run,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(UNREAD);
        request.bindings.push((channel.selector().into_owned(), Data::new(Sink::new(sender))));
        request.emit_gate = Some(Arc::default());
        Self {
            run: start(request),
            receiver,
            received: VecDeque::new(),
            result: None,
            is_terminated: false,
        }
    }
}

impl<T> RunStream<T> {
    /// The run's id.
    pub fn id(&self) -> RunId {
        self.run.id()
    }

    /// As [`Run::output`]. Items that are emitted meanwhile are kept for the stream, since the output may come only
    /// after them.
    ///
    /// # Errors
    /// As [`Run::output`], or [`QueueFull`](crate::ErrorKind::QueueFull) once 65,536 items are kept. The run then goes
    /// on and no item is lost, so read some and ask again.
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing.
    pub async fn output<U: Clone + 'static>(&mut self, key: impl Key<U>) -> Result<U> {
        poll_fn(move |cx| {
            if let Some(result) = &self.result {
                return Poll::Ready(result.as_ref().map_err(Clone::clone)?.read(&key).cloned());
            }
            let output = self.run.poll_output(&key, cx);
            while output.is_pending() {
                if self.received.len() == MOST_KEPT {
                    return Poll::Ready(Err(error!(
                        QueueFull,
                        "the run has emitted {MOST_KEPT} items before this output: read them first"
                    )));
                }
                let Poll::Ready(Some(item)) = self.receiver.poll_recv(cx) else { break };
                self.received.push_back(item);
            }
            output
        })
        .await
    }

    /// Waits for the run's result, and drops the items that have not been read.
    ///
    /// # Errors
    /// The run's error, even if the stream has yielded it.
    ///
    /// # Cancel safety
    /// Dropping the future cancels the run.
    pub async fn finish(mut self) -> Result<Outputs> {
        while self.next().await.is_some() {}
        self.result.expect("the stream ends only after its run")
    }
}

// No item is ever pinned.
impl<T> Unpin for RunStream<T> {}

impl<T> Stream for RunStream<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let this = self.get_mut();
        if let Some(item) = this.received.pop_front() {
            return Poll::Ready(Some(Ok(item)));
        }
        while !this.is_terminated {
            match (this.receiver.poll_recv(cx), &this.result) {
                (Poll::Ready(Some(item)), _) => return Poll::Ready(Some(Ok(item))),
                (_, None) => {
                    this.result = Some(ready!(this.run.poll_unpin(cx)));
                    // An emitter may outlive its run.
                    this.receiver.close();
                }
                (Poll::Pending, Some(_)) => return Poll::Pending,
                (Poll::Ready(None), Some(result)) => {
                    this.is_terminated = true;
                    return Poll::Ready(result.as_ref().err().cloned().map(Err));
                }
            }
        }
        Poll::Ready(None)
    }
}

impl<T> FusedStream for RunStream<T> {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

impl<T> fmt::Debug for RunStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunStream").field("id", &self.id()).finish_non_exhaustive()
    }
}
