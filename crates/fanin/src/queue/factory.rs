//! Where a queue's batches wait.

use std::fmt;
use std::sync::Arc;

use anyhow::{anyhow, ensure};

use super::channel::Channel;
use super::state::{Content, Serial};
use super::{Batch, QueueOptions};
use crate::{Error, ErrorKind, Spec, async_trait};

/// A device's way of staging batches, [registered](super::QueueManager::register) under its name.
#[async_trait]
pub trait QueueFactory: Send + Sync + 'static {
    /// Prepares for a new queue. `None` leaves its batches where their producers made them.
    ///
    /// # Errors
    /// If the device cannot stage such batches, or has no room for them.
    fn create(&self, options: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>>;

    /// Called by [`QueueManager::shutdown_timeout`](super::QueueManager::shutdown_timeout), after the last upload of
    /// the manager's queues. It is called once, and not by a manager that is only dropped.
    async fn stop(&self) {}
}

#[async_trait]
impl<F: QueueFactory + ?Sized> QueueFactory for Box<F> {
    fn create(&self, options: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        (**self).create(options)
    }

    async fn stop(&self) {
        (**self).stop().await;
    }
}

/// Moves one queue's batches to a device. It is dropped with the queue's last handle, producer or
/// consumer.
pub trait Uploader: Send + Sync + 'static {
    /// Starts to copy `batch`, and returns at once: this runs in the producer's `push`.
    ///
    /// Whatever copies must own `batch`, drop it as soon as it has been read, which releases the
    /// producer's buffers, and then finish `upload`. Uploads may finish in any order.
    fn start(&self, batch: Batch, upload: Upload);
}

/// The factory that every manager has, as `"host"`. Consumers get the producer's own buffers.
pub(super) struct HostFactory;

impl QueueFactory for HostFactory {
    fn create(&self, _: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        Ok(None)
    }
}

/// A batch's place in its queue while it is copied. Dropping it unfinished fails that batch.
#[must_use = "dropping an upload fails its batch"]
pub struct Upload {
    /// `None` once it is finished.
    channel: Option<Arc<Channel>>,
    serial: Serial,
    shapes: Vec<Spec>,
}

impl Upload {
    pub(super) fn new(channel: &Arc<Channel>, serial: Serial, shapes: Vec<Spec>) -> Self {
        Self { channel: Some(channel.clone()), serial, shapes }
    }

    /// Hands over the staged batch, from any thread. On an error the consumer gets
    /// [`UploadFailed`](ErrorKind::UploadFailed) in place of this batch, and the queue goes on.
    pub fn finish(mut self, staged: anyhow::Result<Batch>) {
        let checked = staged.and_then(|batch| {
            let is_same = batch.iter().map(Spec::from).eq(self.shapes.iter().cloned());
            ensure!(is_same, "the uploader returned other types or shapes: {batch:?}");
            Ok(batch)
        });
        self.settle(|| checked);
    }

    fn settle(&mut self, staged: impl FnOnce() -> anyhow::Result<Batch>) {
        let Some(channel) = self.channel.take() else { return };
        let failed = |cause| {
            let message = format!("queue {:?} could not upload a batch", channel.name);
            Content::Failed(
                self.shapes.clone(),
                Error::caused_by(ErrorKind::UploadFailed, message, cause),
            )
        };
        let mut content = staged().map_or_else(failed, Content::Ready);
        channel.change(|state| {
            state.uploads -= 1;
            // It is not there if the queue has been cleared.
            if let Ok(at) = state.entries.binary_search_by_key(&self.serial, |entry| entry.serial) {
                std::mem::swap(&mut state.entries[at].content, &mut content);
            }
        });
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.settle(|| Err(anyhow!("the uploader dropped it unfinished")));
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("shapes", &self.shapes).finish_non_exhaustive()
    }
}
