//! What applications hold: an executor, its plans, their sequences and streams.

mod builder;
mod executor;
mod nested;
mod plan;
mod report;
mod sequence;
mod stream;
#[cfg(feature = "tower")]
mod tower;
mod versions;

pub use builder::ExecutorBuilder;
pub use executor::Executor;
pub use plan::Plan;
pub use report::{DeviceStatus, Gauges, Stuck, StuckRun};
pub use sequence::Sequence;
pub use stream::{IntoRequest, Runs};
pub use versions::Retired;
