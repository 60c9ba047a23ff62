//! Who runs now, who waits, and who is refused. Admission and devices share one mechanism.

mod deadlock;
mod limiter;
mod limits;
mod options;
mod ticket;
mod wait_queue;

/// What `tests/loom` replaces with loom's.
mod sync {
    pub(super) use std::sync::atomic;

    pub(super) use parking_lot::Mutex;
}

pub(crate) use deadlock::{Hold, NestedWait, Resource};
pub(crate) use limiter::{Limiter, OnGrant, Permit, Refusal};
pub use limits::Limits;
pub use options::{IfBusy, Priority};
pub(crate) use ticket::{Status, Ticket};
pub(crate) use wait_queue::{Bounds, Quota};
