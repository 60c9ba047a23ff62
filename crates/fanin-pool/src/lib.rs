//! Compute threads that keep blocking work off async workers: spawn a job and await it, or split a
//! loop over all the threads.
//!
//! ```
//! use fanin_pool::{Grain, Pool};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Pool::builder().build()?;
//! let inside = pool.clone();
//! let job = pool.spawn(move || {
//!     let mut roots = vec![0.0; 1_000_000];
//!     inside.parallel_chunks(&mut roots, 1, Grain::nanos_per_item(2.0), |shard, chunk| {
//!         shard.range().zip(chunk).for_each(|(n, root)| *root = (n as f64).sqrt());
//!     });
//!     roots
//! });
//! assert_eq!(job.await?[10_000], 100.0);
//! pool.shutdown().await;
//! # Ok(()) }
//! ```

mod builder;
mod denormals;
mod fork;
mod job;
mod latch;
mod placement;
mod pool;
mod priority;
mod sleep;
mod span;
mod spin;
mod worker;

/// What `sleep` and `latch` are built on. The model test compiles them against loom's versions.
mod sync {
    pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, atomic};
    pub(crate) use std::thread;
}

pub use builder::PoolBuilder;
pub use fork::{Grain, Outcome, Shard};
pub use job::{Job, JobError};
pub use placement::{Pinned, Placement, pin_current_thread};
pub use pool::{Pool, PoolStats};
pub use span::CarriedSpan;
pub use spin::{LowLatency, SpinPolicy};
