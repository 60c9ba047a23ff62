//! Compute threads that keep blocking work off async workers.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = fanin_pool::Pool::builder().build()?;
//! let sum = pool.spawn(|| (1..=100).sum::<u32>()).await?;
//! assert_eq!(sum, 5050);
//! pool.shutdown().await;
//! # Ok(()) }
//! ```

mod job;
mod pool;
mod span;

pub use job::{Job, JobError};
pub use pool::{Pool, PoolBuilder};
pub use span::CarriedSpan;
