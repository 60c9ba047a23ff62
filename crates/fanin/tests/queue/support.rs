use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use fanin::queue::{Batch, Consumer, Queue, QueueOptions};
use fanin::{Error, ErrorKind, Spec, Tensor};
use parking_lot::Mutex;

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

pub fn options() -> QueueOptions {
    QueueOptions::new().tensor("x", Spec::f32().dim(1))
}

pub fn queue(capacity: usize) -> Queue {
    Queue::new("q", options().capacity(capacity)).unwrap()
}

pub fn batch(number: u32) -> Batch {
    Tensor::from([number as f32]).into()
}

pub fn number(batch: &Batch) -> u32 {
    batch[0].as_slice::<f32>().unwrap()[0] as u32
}

pub async fn next(consumer: &Consumer) -> u32 {
    number(&consumer.recv().await.unwrap().unwrap())
}

#[track_caller]
pub fn assert_error(result: Result<impl Debug, impl Into<Error>>, kind: ErrorKind, message: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (kind, message));
}

/// Under a paused clock, returns once every task has done all that it can.
pub async fn settle() {
    tokio::time::sleep(MS).await;
}

/// Makes batches that report the release of their buffers.
#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Vec<u32>>>);

struct Buffer([f32; 1], Buffers);

impl AsRef<[f32]> for Buffer {
    fn as_ref(&self) -> &[f32] {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.1.0.lock().push(self.0[0] as u32);
    }
}

impl Buffers {
    pub fn batch(&self, number: u32) -> Batch {
        Tensor::from_owner([1], Buffer([number as f32], self.clone())).unwrap().into()
    }

    pub fn released(&self) -> Vec<u32> {
        self.0.lock().clone()
    }
}
