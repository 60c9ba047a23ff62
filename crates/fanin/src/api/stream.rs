use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::{Either, Ready, ready};
use futures::stream::{FusedStream, FuturesOrdered, FuturesUnordered};
use futures::{Stream, StreamExt};

use crate::base::error;
use crate::{Error, ErrorKind, IfBusy, Outputs, Plan, Request, Result, Run};

/// An item that [`Plan::stream`] takes: a [`Request`], or a `Result` of one.
pub trait IntoRequest {
    /// The request, or the error to put in its place among the results.
    ///
    /// # Errors
    /// If the item stands for a request that could not be made.
    fn into_request(self) -> Result<Request>;
}

impl IntoRequest for Request {
    fn into_request(self) -> Result<Request> {
        Ok(self)
    }
}

/// An error is [`InvalidInput`](ErrorKind::InvalidInput), unless it holds an [`Error`] of its own.
impl<E: Into<anyhow::Error>> IntoRequest for Result<Request, E> {
    fn into_request(self) -> Result<Request> {
        self.map_err(|cause| Error::from_cause(ErrorKind::InvalidInput, cause.into()))
    }
}

type Item = Either<Run, Ready<Result<Outputs>>>;

/// The results of a stream of requests, from [`Plan::stream`].
///
/// # Cancel safety
/// Dropping it cancels its runs. Dropping the future of `next` loses nothing.
#[must_use = "a stream starts no run until it is polled"]
pub struct Runs<S> {
    plan: Plan,
    /// `None` once no more are wanted or left.
    requests: Option<Pin<Box<S>>>,
    limit: usize,
    is_ordered: bool,
    ordered: FuturesOrdered<Item>,
    unordered: FuturesUnordered<Item>,
    until_drained: bool,
    /// An error that ends the stream, kept until the runs in flight have been delivered.
    last: Option<Error>,
}

impl<S: Stream<Item: IntoRequest>> Runs<S> {
    pub(crate) fn new(plan: Plan, requests: S, limit: usize) -> Self {
        Self {
            plan,
            requests: (limit > 0).then(|| Box::pin(requests)),
            limit,
            is_ordered: true,
            ordered: FuturesOrdered::new(),
            unordered: FuturesUnordered::new(),
            until_drained: false,
            last: (limit == 0)
                .then(|| error!(InvalidOptions, "a stream needs at least 1 run in flight, not 0")),
        }
    }

    /// Yields results as they finish, so that a slow run holds up no other. Tell them apart by
    /// [`Request::id`].
    pub fn unordered(mut self) -> Self {
        self.is_ordered = false;
        self
    }

    /// For a graph with a [source node](crate::queue::Consumer::into_source), and requests without
    /// end: when a run finds its queue drained, starts no more and yields the earlier runs. If the
    /// queue was closed or has failed, or the plan takes no more runs, that error is the last item.
    pub fn until_drained(mut self) -> Self {
        self.until_drained = true;
        self
    }

    fn in_flight(&self) -> usize {
        self.ordered.len() + self.unordered.len()
    }

    fn fill(&mut self, cx: &mut Context<'_>) {
        while self.in_flight() < self.limit
            && let Some(requests) = &mut self.requests
            && let Poll::Ready(next) = requests.poll_next_unpin(cx)
        {
            let item = match next.map(IntoRequest::into_request) {
                Some(Ok(mut request)) => {
                    // The stream bounds its own runs, so a full queue should only slow it down.
                    request.if_busy.get_or_insert(IfBusy::Wait);
                    Either::Left(self.plan.run(request))
                }
                Some(Err(error)) => Either::Right(ready(Err(error))),
                None => return self.requests = None,
            };
            if self.is_ordered { self.ordered.push_back(item) } else { self.unordered.push(item) }
        }
    }
}

/// Whether every later run would fail too.
fn means_drained(error: &Error) -> bool {
    use ErrorKind::*;
    let has_stopped = matches!(error.kind(), ShuttingDown | Unloaded | RuntimeUnavailable);
    matches!(error.kind(), EndOfData | QueueClosed | ProducerFailed | ConsumerFailed)
        || has_stopped && error.node().is_none()
}

impl<S: Stream<Item: IntoRequest>> Stream for Runs<S> {
    type Item = Result<Outputs>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            this.fill(cx);
            let finished = ready!(match this.ordered.len() {
                0 => this.unordered.poll_next_unpin(cx),
                _ => this.ordered.poll_next_unpin(cx),
            });
            match finished {
                Some(Err(error)) if this.until_drained && means_drained(&error) => {
                    this.requests = None;
                    if error.kind() != ErrorKind::EndOfData {
                        this.last.get_or_insert(error);
                    }
                }
                Some(result) => {
                    // The next run starts now, and works while the caller uses this result.
                    this.fill(cx);
                    return Poll::Ready(Some(result));
                }
                None if this.requests.is_some() => return Poll::Pending,
                None => return Poll::Ready(this.last.take().map(Err)),
            }
        }
    }
}

impl<S: Stream<Item: IntoRequest>> FusedStream for Runs<S> {
    fn is_terminated(&self) -> bool {
        self.requests.is_none() && self.in_flight() == 0 && self.last.is_none()
    }
}

impl<S> fmt::Debug for Runs<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runs").field("plan", &self.plan).finish_non_exhaustive()
    }
}
