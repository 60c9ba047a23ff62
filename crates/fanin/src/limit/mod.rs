//! Who runs now, who waits, and who is refused. Admission and devices share one mechanism.

mod deadlock;
mod fair_queue;
mod footprints;
mod limiter;
mod limits;
mod options;
mod quota;
mod tenant;
mod tenants;
mod ticket;
mod wait_queue;

/// What `tests/loom` replaces with loom's.
mod sync {
    pub(super) use std::sync::atomic;

    pub(super) use parking_lot::Mutex;
}

pub(crate) use deadlock::{Hold, NestedWait, Resource};
pub(crate) use footprints::Footprints;
pub(crate) use limiter::{Applicant, Limiter, OnGrant, Permit, Refusal};
pub use limits::Limits;
pub use options::{IfBusy, Priority};
pub(crate) use quota::{Bounds, Quota};
pub(crate) use tenant::{Share, Tenant};
pub use tenants::TenantLimits;
pub(crate) use tenants::Tenants;
pub(crate) use ticket::{Status, Ticket};
