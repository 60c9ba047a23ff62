//! Bounded, named queues that loaders fill ahead of a graph, so that loading overlaps computing.
//!
//! ```
//! use fanin::Spec;
//! use fanin::queue::{QueueManager, QueueOptions};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let queues = QueueManager::new();
//! let queue = queues.create("pairs", QueueOptions::new().tensor("x", Spec::f32().dim(2)))?;
//!
//! let producer = queue.producer("loader")?;
//! std::thread::spawn(move || producer.blocking_push(fanin::Tensor::from([1.0_f32, 2.0])));
//!
//! let consumer = queue.consumer();
//! while let Some(batch) = consumer.recv().await? {
//!     assert_eq!(batch[0].shape(), [2]);
//! }
//! # Ok(()) }
//! ```
//!
//! # Fairness
//! Waiting pushes and receives are served in arrival order. A [`Producer`] used as a `Sink`, or a
//! [`Consumer`] used as a `Stream`, alternates with those calls and holds no position among them.
//! So abandoning one in a `select!` delays no other caller.
//!
//! # Buffers
//! A host buffer is released when its last tensor is dropped: by the consumer, by its upload, by
//! [`Queue::clear`], or with the queue. To recycle buffers, allocate them from a
//! [`BufferPool`](crate::BufferPool), or give `Tensor::from_owner` an owner with a destructor.

mod channel;
mod consumer;
mod factory;
mod handle;
mod manager;
mod options;
mod producer;
mod source;
mod state;
mod unanswered;
mod waiters;

pub use consumer::{Consumer, Front};
pub use factory::{QueueFactory, Upload, Uploader};
pub use handle::Queue;
pub use manager::QueueManager;
pub use options::QueueOptions;
pub use producer::Producer;
pub use unanswered::Unanswered;

pub use crate::base::{Batch, PushError};
