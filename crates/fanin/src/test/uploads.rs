use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::async_trait;
use crate::queue::{Batch, QueueFactory, QueueOptions, Upload, Uploader};

/// A queue factory whose uploads end when a test says so. Clones share the uploads.
#[derive(Clone, Debug, Default)]
pub struct MockUploads(Arc<Mutex<Uploads>>);

#[derive(Debug, Default)]
struct Uploads {
    pending: VecDeque<(Batch, Upload)>,
    shutdowns: usize,
}

impl MockUploads {
    /// A factory with no uploads.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many uploads have started and not ended.
    pub fn pending(&self) -> usize {
        self.0.lock().pending.len()
    }

    /// Ends the pending upload at `index`, oldest first: copies its batch, releases the producer's
    /// buffers, and hands over the copy.
    ///
    /// # Panics
    /// If there is no such upload.
    #[track_caller]
    pub fn finish(&self, index: usize) {
        let (batch, upload) = self.take(index);
        let copy = batch.into_iter().map(|tensor| Ok(tensor.to_mut()?.freeze())).collect();
        upload.finish(copy);
    }

    /// As [`MockUploads::finish`], with an error in place of the copy.
    ///
    /// # Panics
    /// If there is no such upload.
    #[track_caller]
    pub fn fail(&self, index: usize, message: impl Into<String>) {
        let (batch, upload) = self.take(index);
        drop(batch);
        upload.finish(Err(anyhow::Error::msg(message.into())));
    }

    /// How often a manager has shut this factory down.
    pub fn shutdowns(&self) -> usize {
        self.0.lock().shutdowns
    }

    #[track_caller]
    fn take(&self, index: usize) -> (Batch, Upload) {
        self.0.lock().pending.remove(index).expect("there is no such upload")
    }
}

#[async_trait]
impl QueueFactory for MockUploads {
    fn create(&self, _: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        Ok(Some(Box::new(self.clone())))
    }

    async fn stop(&self) {
        self.0.lock().shutdowns += 1;
    }
}

impl Uploader for MockUploads {
    fn start(&self, batch: Batch, upload: Upload) {
        self.0.lock().pending.push_back((batch, upload));
    }
}
