use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::stream::FusedStream;
use futures::{Stream, TryStreamExt};

use super::Batch;
use super::channel::{Channel, Link};
use super::state::{Serial, State, Want};
use super::waiters::Ticket;
use crate::{Error, ErrorKind, Request, Result, Spec};

/// Empties a queue, from [`Queue::consumer`](super::Queue::consumer). Each batch goes to one
/// consumer, and receives are served in order of arrival.
///
/// If it is dropped by a panic, it [fails](Consumer::fail).
pub struct Consumer {
    pub(super) channel: Link,
    stream_ticket: Option<Ticket>,
    is_terminated: bool,
}

impl Consumer {
    pub(super) fn open(channel: &Link) -> Self {
        channel.change(|state| state.readers += 1);
        Self { channel: channel.clone(), stream_ticket: None, is_terminated: false }
    }

    /// Waits for the next batch and its upload, and takes it. `None` is the end of the data: every
    /// producer has finished.
    ///
    /// # Errors
    /// [`UploadFailed`](ErrorKind::UploadFailed) stands for one batch. The others come only after
    /// every accepted batch, and then on every call: [`QueueClosed`](ErrorKind::QueueClosed),
    /// [`ProducerFailed`](ErrorKind::ProducerFailed) or [`ConsumerFailed`](ErrorKind::ConsumerFailed).
    ///
    /// # Cancel safety
    /// If the future is dropped, no batch was taken.
    pub async fn recv(&self) -> Result<Option<Batch>> {
        // Not through the wait's result, where each layer would move it.
        let mut batch = None;
        self.channel.wait(Want::Batch, |state| state.take_into(&mut batch)).await?;
        Ok(batch)
    }

    /// As [`Consumer::recv`], waiting at most `limit`.
    ///
    /// # Errors
    /// [`DeadlineExceeded`](ErrorKind::DeadlineExceeded), or as [`Consumer::recv`].
    ///
    /// # Panics
    /// Outside a Tokio runtime with timers.
    ///
    /// # Cancel safety
    /// If the future is dropped, no batch was taken.
    pub async fn recv_timeout(&self, limit: Duration) -> Result<Option<Batch>> {
        let received = tokio::time::timeout(limit, self.recv()).await;
        received.unwrap_or_else(|_| Err(self.channel.timed_out("batch", limit)))
    }

    /// As [`Consumer::recv`], for a thread. It blocks, so never call it in async code.
    ///
    /// # Errors
    /// As [`Consumer::recv`].
    pub fn blocking_recv(&self) -> Result<Option<Batch>> {
        self.blocking_recv_timeout(Duration::MAX)
    }

    /// As [`Consumer::recv_timeout`], for a thread, and on the system's clock.
    ///
    /// # Errors
    /// As [`Consumer::recv_timeout`].
    pub fn blocking_recv_timeout(&self, limit: Duration) -> Result<Option<Batch>> {
        let received = self.channel.block(Want::Batch, limit, take);
        received.unwrap_or_else(|| Err(self.channel.timed_out("batch", limit)))
    }

    /// As [`Consumer::recv`], but the batch keeps its place until [`Front::pop`], and goes back if the
    /// `Front` is dropped. Meanwhile other receives get the batches behind it, and wait for it at the
    /// end of the data.
    ///
    /// # Errors
    /// As [`Consumer::recv`].
    ///
    /// # Cancel safety
    /// If the future is dropped, no batch was taken.
    pub async fn front(&self) -> Result<Option<Front<'_>>> {
        let mut batch = None;
        let lend = |state: &mut State| {
            let serial = ready!(state.take_into(&mut batch));
            state.lent += usize::from(batch.is_some());
            Poll::Ready(serial)
        };
        let lent = self.channel.wait(Want::Batch, lend).await?.zip(batch);
        Ok(lent.map(|lent| Front { channel: &self.channel, lent: Some(lent) }))
    }

    /// The types and shapes of the next batch, as soon as it is pushed and without waiting for its
    /// upload. It takes nothing.
    ///
    /// # Errors
    /// If the queue has stopped and is empty. A batch whose upload failed still has its shapes.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn peek_specs(&self) -> Result<Option<Vec<Spec>>> {
        self.channel.wait(Want::Change, State::peek).await
    }

    /// Stops the queue. Producers are refused at once with
    /// [`ConsumerFailed`](ErrorKind::ConsumerFailed) and `cause`. Accepted batches stay.
    pub fn fail(self, cause: impl Into<anyhow::Error>) {
        self.report(cause.into());
    }

    /// A request for each batch, with its tensors as the inputs of the same names. Give it to
    /// [`Plan::stream`](crate::Plan::stream) for results in the queue's order. Its errors and cancel
    /// safety are those of [`Consumer::recv`].
    pub fn into_requests(self) -> impl Stream<Item = Result<Request>> + Send + Unpin + 'static {
        let ports = self.channel.options.tensors.clone();
        self.map_ok(move |batch| {
            let inputs = ports.iter().zip(batch.iter());
            inputs
                .fold(Request::new(), |all, (port, tensor)| all.input(port.name(), tensor.clone()))
        })
    }

    fn report(&self, cause: anyhow::Error) {
        let message = format!("a consumer of queue {:?} failed", self.channel.name);
        self.channel.stop(Error::caused_by(ErrorKind::ConsumerFailed, message, cause));
    }
}

#[inline]
fn take(state: &mut State) -> Poll<Result<Option<Batch>>> {
    let mut batch = None;
    state.take_into(&mut batch).map_ok(|_| batch)
}

/// The results of [`Consumer::recv`]. If the queue stops, the cause is the last item.
impl Stream for Consumer {
    type Item = Result<Batch>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { channel, stream_ticket, is_terminated } = self.get_mut();
        if *is_terminated {
            return Poll::Ready(None);
        }
        let attempt = |state: &mut State| {
            if state.may_cut_in(Want::Batch) { take(state) } else { Poll::Pending }
        };
        let item =
            ready!(channel.poll_in_task(Want::Change, stream_ticket, cx, attempt)).transpose();
        *is_terminated = match &item {
            Some(Ok(_)) => false,
            Some(Err(error)) => error.kind() != ErrorKind::UploadFailed,
            None => true,
        };
        Poll::Ready(item)
    }
}

impl FusedStream for Consumer {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

impl Clone for Consumer {
    fn clone(&self) -> Self {
        Self::open(&self.channel)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report(anyhow::anyhow!("it panicked"));
        }
        self.channel.leave(Want::Change, &mut self.stream_ticket);
        self.channel.drop_reader();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Consumer(of queue {:?})", self.channel.name)
    }
}

/// A batch that still counts as queued, from [`Consumer::front`]. Dropping it puts the batch back.
#[must_use = "dropping it puts the batch back"]
pub struct Front<'a> {
    channel: &'a Channel,
    /// `None` only once it is popped.
    lent: Option<(Serial, Batch)>,
}

impl Front<'_> {
    /// Takes the batch for good, which makes room for another.
    pub fn pop(mut self) -> Batch {
        let (_, batch) = self.lent.take().expect("a front is popped once");
        self.channel.change(|state| state.lent -= 1);
        batch
    }
}

impl Deref for Front<'_> {
    type Target = Batch;

    fn deref(&self) -> &Batch {
        &self.lent.as_ref().expect("popping consumes the front").1
    }
}

impl Drop for Front<'_> {
    fn drop(&mut self) {
        if let Some((serial, batch)) = self.lent.take() {
            drop(self.channel.change(|state| state.put_back(serial, batch)));
        }
    }
}

impl fmt::Debug for Front<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Front").field(&**self).finish()
    }
}
