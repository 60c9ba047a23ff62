//! What runs report about themselves: events for traces, and figures for metrics.

mod counter;
mod custom;
mod facade;
mod histogram;
mod meters;
mod probe;
pub(crate) mod series;
mod sharded;
mod span;
pub mod trace;

pub(crate) use counter::Counter;
pub use custom::Reading;
#[cfg(feature = "metrics")]
pub(crate) use facade::Facade;
pub use histogram::Histogram;
pub(crate) use meters::Registry;
pub use meters::{NodeMetrics, PlanMetrics};
pub(crate) use probe::{NodeOutcome, PlanObserver, Probe};
pub use series::Series;
pub(crate) use span::Probes;
