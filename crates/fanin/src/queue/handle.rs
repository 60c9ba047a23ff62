use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Link};
use super::factory::HostFactory;
use super::options::HOST;
use super::state::State;
use super::{Consumer, Producer, QueueFactory, QueueOptions, Unanswered};
use crate::base::error;
use crate::{Error, ErrorKind, Result};

/// A bounded queue of batches, on which producers and consumers are opened. Cheap to clone.
///
/// When its last handle and its last consumer are dropped, its batches are released and its
/// producers refused. A manager counts as a handle.
#[derive(Clone)]
pub struct Queue(Arc<Handle>);

struct Handle(Link);

impl Drop for Handle {
    fn drop(&mut self) {
        // No producer can be opened from now on, so consumers must not wait for a first one.
        self.0.change(|state| state.is_started = true);
        self.0.drop_reader();
    }
}

impl Queue {
    /// A queue on the host that belongs to no manager, unless one [adopts](super::QueueManager::adopt)
    /// it.
    ///
    /// # Errors
    /// [`InvalidOptions`](ErrorKind::InvalidOptions) for a capacity of zero, no tensors, or an empty
    /// or repeated name. [`UnknownDevice`](ErrorKind::UnknownDevice) if `options` name a device.
    pub fn new(name: impl Into<Arc<str>>, options: QueueOptions) -> Result<Self> {
        let (name, device) = (name.into(), &options.device);
        if **device != *HOST {
            let remedy = "create it with a manager, or with `Queue::with_factory`";
            return Err(error!(UnknownDevice, "queue {name:?} is on {device:?}: {remedy}"));
        }
        Self::with_factory(name, options, &HostFactory)
    }

    /// As [`Queue::new`], staged by `factory` whatever device `options` name.
    ///
    /// # Errors
    /// [`LoadFailed`](ErrorKind::LoadFailed) if the factory refuses, or as [`Queue::new`].
    pub fn with_factory(
        name: impl Into<Arc<str>>,
        options: QueueOptions,
        factory: &dyn QueueFactory,
    ) -> Result<Self> {
        let name = name.into();
        if name.is_empty() {
            return Err(error!(InvalidOptions, "a queue has an empty name"));
        }
        options.validate().map_err(|wrong| error!(InvalidOptions, "queue {name:?}: {wrong}"))?;
        let uploader = factory.create(&options).map_err(|cause| {
            Error::caused_by(ErrorKind::LoadFailed, format!("cannot create queue {name:?}"), cause)
        })?;
        Ok(Self(Arc::new(Handle(Link::new(Channel::new(name, options), uploader)))))
    }

    /// Opens a producer. Errors and a close call it `name`.
    ///
    /// The data ends when the last producer has finished, so open them all before any can finish.
    ///
    /// # Errors
    /// If the queue has stopped, or a consumer has already been told that the data has ended.
    pub fn producer(&self, name: impl Into<Arc<str>>) -> Result<Producer> {
        Producer::open(self.channel(), name.into())
    }

    /// Opens a consumer.
    pub fn consumer(&self) -> Consumer {
        Consumer::open(self.channel())
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.channel().name
    }

    /// How many batches are in the queue, counting those that are uploading or in a
    /// [`Front`](super::Front).
    pub fn len(&self) -> usize {
        self.channel().read(State::len)
    }

    /// Whether [`Queue::len`] is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many batches it can hold.
    pub fn capacity(&self) -> usize {
        self.channel().options.capacity
    }

    /// Whether it has been closed, or removed from its manager.
    pub fn is_closed(&self) -> bool {
        self.channel().read(|state| state.is_closed)
    }

    /// Releases the batches that wait, wakes producers, and returns how many there were. A batch
    /// that is uploading is released when its upload ends, and one in a `Front` when that is dropped.
    pub fn clear(&self) -> usize {
        self.channel().change(State::clear).len()
    }

    /// Forgets the end of the data or a failure, so that new producers can make another pass.
    /// Batches that wait stay. Call it once every consumer has heard the ending: one that has not goes
    /// on into the next pass. A consumer that has ended as a `Stream` stays ended.
    ///
    /// # Errors
    /// [`QueueClosed`](ErrorKind::QueueClosed) if it is closed, which is final.
    pub fn restart(&self) -> Result<()> {
        let forgotten = self.channel().change(|state| {
            if state.is_closed {
                return Err(self.channel().closed());
            }
            (state.has_ended, state.is_started) = (false, !state.producers.is_empty());
            Ok(state.stop.take())
        });
        forgotten.map(drop)
    }

    /// Refuses further batches, and wakes everyone. Consumers get what was accepted, and then
    /// [`QueueClosed`](ErrorKind::QueueClosed) unless the producers had all finished before.
    pub fn close(&self) {
        self.channel().close();
    }

    /// [Closes](Queue::close) the queue, and waits at most `limit` for every open producer to answer by
    /// being dropped.
    ///
    /// # Errors
    /// The producers that are still open at the limit.
    ///
    /// # Panics
    /// Outside a Tokio runtime with timers.
    ///
    /// # Cancel safety
    /// From its first poll the queue stays closed. Call it again to go on waiting.
    pub async fn close_timeout(&self, limit: Duration) -> Result<(), Unanswered> {
        self.close();
        _ = tokio::time::timeout(limit, self.channel().until(|state| state.producers.is_empty()))
            .await;
        Unanswered::check(limit, [self], Vec::new())
    }

    pub(super) fn channel(&self) -> &Link {
        &self.0.0
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({:?}, {} of {})", self.name(), self.len(), self.capacity())
    }
}
