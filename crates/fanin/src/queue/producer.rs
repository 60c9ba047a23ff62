use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::Sink;

use super::channel::Link;
use super::state::{Content, State, Want};
use super::waiters::Ticket;
use super::{Batch, Upload};
use crate::base::{PushError, error};
use crate::{Error, ErrorKind, Result, Spec};

/// Fills a queue, from [`Queue::producer`](super::Queue::producer). Pushes are served in order of
/// arrival.
///
/// Dropping it says that it has finished, and is its answer to a [close](super::Queue::close). If it
/// is dropped by a panic, it [fails](Producer::fail) instead.
pub struct Producer {
    channel: Link,
    name: Arc<str>,
    /// Its key among the open producers. `None` once it is closed as a sink.
    key: Option<usize>,
    sink_ticket: Option<Ticket>,
    has_reserved: bool,
}

/// A batch on its way in. It stays in one place until the queue takes it, as moving it is most of
/// the cost of a push.
struct Offer<'a> {
    producer: &'a Producer,
    /// `None` once it is in the queue.
    batch: Option<Batch>,
    /// To be started outside the lock.
    upload: Option<Upload>,
}

impl<'a> Offer<'a> {
    #[inline]
    fn new(producer: &'a Producer, batch: impl Into<Batch>) -> Self {
        Self { producer, batch: Some(batch.into()), upload: None }
    }

    #[inline]
    fn check(&mut self) -> Result<(), PushError> {
        let Producer { channel, key, .. } = self.producer;
        let error = match channel.options.check(self.batch.as_deref().unwrap_or_default()) {
            Ok(()) if key.is_some() => return Ok(()),
            Ok(()) => self.producer.finished(),
            Err(wrong) => error!(InvalidInput, "queue {:?}: {wrong}", channel.name),
        };
        self.conclude(Err(error))
    }

    /// Call it only if there is room or the queue has stopped.
    #[inline]
    fn make(&mut self, state: &mut State) -> Poll<Result<()>> {
        if let Some(cause) = &state.stop {
            return Poll::Ready(Err(cause.clone()));
        }
        match self.producer.channel.uploader {
            Some(_) => self.prepare_upload(state),
            None => _ = self.batch.take().map(|batch| state.accept(Content::Ready(batch))),
        }
        Poll::Ready(Ok(()))
    }

    fn prepare_upload(&mut self, state: &mut State) {
        let tensors = self.batch.as_deref().unwrap_or_default();
        let shapes: Vec<_> = tensors.iter().map(Spec::from).collect();
        let serial = state.accept(Content::Uploading(shapes.clone()));
        state.uploads += 1;
        self.upload = Some(Upload::new(&self.producer.channel.shared, serial, shapes));
    }

    #[inline]
    fn conclude(&mut self, answer: Result<()>) -> Result<(), PushError> {
        answer.map_err(|error| PushError { error, batch: self.batch.take() })?;
        if let Some(uploader) = &self.producer.channel.uploader
            && let Some((batch, upload)) = self.batch.take().zip(self.upload.take())
        {
            uploader.start(batch, upload);
        }
        Ok(())
    }
}

impl Producer {
    pub(super) fn open(channel: &Link, name: Arc<str>) -> Result<Self> {
        let key = channel.change(|state| match &state.stop {
            Some(cause) => Err(cause.clone()),
            None if state.has_ended => Err(error!(
                EndOfData,
                "producer {name:?} comes too late: the data of queue {:?} has ended", channel.name
            )),
            None => {
                state.is_started = true;
                Ok(state.producers.insert(name.clone()))
            }
        })?;
        let channel = channel.clone();
        Ok(Self { channel, name, key: Some(key), sink_ticket: None, has_reserved: false })
    }

    /// Waits for room, and adds `batch`. It does not wait for the upload.
    ///
    /// # Errors
    /// With the batch, if it does not fit the queue's tensors
    /// ([`InvalidInput`](ErrorKind::InvalidInput)), the queue is closed
    /// ([`QueueClosed`](ErrorKind::QueueClosed)), or a producer or consumer has failed.
    ///
    /// # Cancel safety
    /// If the future is dropped, the batch was not added, and is dropped too. To keep it, use
    /// [`Producer::push_timeout`] or push a clone, which copies no elements.
    pub async fn push(&self, batch: impl Into<Batch>) -> Result<(), PushError> {
        let mut offer = Offer::new(self, batch);
        offer.check()?;
        let offered = self.channel.wait(Want::Room, |state| offer.make(state)).await;
        offer.conclude(offered)
    }

    /// Adds `batch` if there is room now.
    ///
    /// # Errors
    /// [`QueueFull`](ErrorKind::QueueFull), or as [`Producer::push`].
    pub fn try_push(&self, batch: impl Into<Batch>) -> Result<(), PushError> {
        let mut offer = Offer::new(self, batch);
        offer.check()?;
        let offered = self.channel.change(|state| {
            if state.waiters(Want::Room).ahead_of(None) < state.available(Want::Room) {
                offer.make(state)
            } else {
                Poll::Pending
            }
        });
        offer.conclude(self.or_full(offered))
    }

    /// As [`Producer::push`], waiting at most `limit` for room.
    ///
    /// # Errors
    /// [`DeadlineExceeded`](ErrorKind::DeadlineExceeded), or as [`Producer::push`].
    ///
    /// # Panics
    /// Outside a Tokio runtime with timers.
    ///
    /// # Cancel safety
    /// If the future is dropped, the batch was not added, and is dropped too.
    pub async fn push_timeout(
        &self,
        batch: impl Into<Batch>,
        limit: Duration,
    ) -> Result<(), PushError> {
        let mut offer = Offer::new(self, batch);
        offer.check()?;
        let offering = self.channel.wait(Want::Room, |state| offer.make(state));
        let offered = tokio::time::timeout(limit, offering).await;
        offer.conclude(offered.unwrap_or_else(|_| Err(self.channel.timed_out("room", limit))))
    }

    /// As [`Producer::push`], for a loader's thread. It blocks, so never call it in async code.
    ///
    /// # Errors
    /// As [`Producer::push`].
    pub fn blocking_push(&self, batch: impl Into<Batch>) -> Result<(), PushError> {
        self.blocking_push_timeout(batch, Duration::MAX)
    }

    /// As [`Producer::push_timeout`], for a loader's thread, and on the system's clock.
    ///
    /// # Errors
    /// As [`Producer::push_timeout`].
    pub fn blocking_push_timeout(
        &self,
        batch: impl Into<Batch>,
        limit: Duration,
    ) -> Result<(), PushError> {
        let mut offer = Offer::new(self, batch);
        offer.check()?;
        let offered = self.channel.block(Want::Room, limit, |state| offer.make(state));
        offer.conclude(offered.unwrap_or_else(|| Err(self.channel.timed_out("room", limit))))
    }

    /// Stops the queue. Other producers are refused at once, and consumers get what was accepted and
    /// then [`ProducerFailed`](ErrorKind::ProducerFailed), with `cause`.
    pub fn fail(self, cause: impl Into<anyhow::Error>) {
        self.report(cause.into());
    }

    /// Waits until the queue takes no more batches, and says why. A producer that spends its time
    /// waiting for something else should watch this, to answer a close promptly.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn stopped(&self) -> Error {
        loop {
            let notified = self.channel.stopped.notified();
            if let Some(cause) = self.channel.read(|state| state.stop.clone()) {
                return cause;
            }
            notified.await;
        }
    }

    /// Whether the queue takes no more batches.
    pub fn is_stopped(&self) -> bool {
        self.channel.read(|state| state.stop.is_some())
    }

    fn or_full(&self, offered: Poll<Result<()>>) -> Result<()> {
        match offered {
            Poll::Ready(offered) => offered,
            Poll::Pending => Err(error!(QueueFull, "queue {:?} is full", self.channel.name)),
        }
    }

    fn finished(&self) -> Error {
        error!(QueueClosed, "producer {:?} of queue {:?} is closed", self.name, self.channel.name)
    }

    fn report(&self, cause: anyhow::Error) {
        let message = format!("producer {:?} of queue {:?} failed", self.name, self.channel.name);
        self.channel.stop(Error::caused_by(ErrorKind::ProducerFailed, message, cause));
    }

    fn release_room(&mut self) {
        if std::mem::take(&mut self.has_reserved) {
            self.channel.change(|state| state.reserved -= 1);
        }
    }

    fn finish(&mut self) {
        self.release_room();
        self.channel.leave(Want::Change, &mut self.sink_ticket);
        self.channel.change(|state| self.key.take().map(|key| state.producers.remove(key)));
    }
}

/// A batch is in the queue as soon as it is sent, so flushing only gives back room that `poll_ready`
/// set aside. Closing the sink finishes this producer, as dropping it does.
impl Sink<Batch> for Producer {
    type Error = PushError;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), PushError>> {
        let Self { channel, sink_ticket, has_reserved, key, .. } = self.get_mut();
        if !*has_reserved && key.is_some() {
            // A stopped queue is ready too, so that `start_send` can give the batch back.
            ready!(channel.poll_in_task(Want::Change, sink_ticket, cx, |state| {
                if !state.may_cut_in(Want::Room) {
                    return Poll::Pending;
                }
                *has_reserved = state.stop.is_none();
                state.reserved += usize::from(*has_reserved);
                Poll::Ready(())
            }));
        }
        Poll::Ready(Ok(()))
    }

    fn start_send(self: Pin<&mut Self>, batch: Batch) -> Result<(), PushError> {
        let this = self.get_mut();
        let reserved = usize::from(std::mem::take(&mut this.has_reserved));
        let release = |state: &mut State| state.reserved -= reserved;
        let mut offer = Offer::new(this, batch);
        offer.check().inspect_err(|_| this.channel.change(release))?;
        let offered = this.channel.change(|state| {
            release(state);
            match state.available(Want::Room) {
                0 => Poll::Pending,
                _ => offer.make(state),
            }
        });
        offer.conclude(this.or_full(offered))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), PushError>> {
        self.get_mut().release_room();
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), PushError>> {
        self.get_mut().finish();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        if std::thread::panicking() && self.key.is_some() {
            self.report(anyhow::anyhow!("it panicked"));
        }
        self.finish();
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Producer({:?} of queue {:?})", self.name, self.channel.name)
    }
}
