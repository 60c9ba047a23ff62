//! What applications hold: an executor, its plans, their sequences and streams.

mod builder;
mod executor;
mod map;
mod nested;
mod plan;
mod report;
mod sequence;
mod stream;
mod streaming;
#[cfg(feature = "tower")]
mod tower;
mod versions;

pub use builder::ExecutorBuilder;
pub use executor::Executor;
pub use map::{MapBody, MapBuilder};
pub use plan::Plan;
pub use report::{DeviceStatus, Gauges, Stuck, StuckRun};
pub use sequence::Sequence;
pub use stream::{IntoRequest, Runs};
pub use streaming::RunStream;
pub use versions::Retired;
