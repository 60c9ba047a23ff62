//! One limit on the host memory of an executor's programs and calls.

mod budget;
mod ledger;
mod process;

pub(crate) use budget::SMALLEST_COUNTED;
pub use budget::{MemoryBudget, MemoryReservation};
pub(crate) use process::default_limit;
