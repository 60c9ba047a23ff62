//! Who runs now, who waits, and who is refused. Executors and devices share one mechanism.

mod limits;
mod line;
mod options;
mod ticket;
mod turnstile;

/// What `tests/model.rs` replaces with loom's.
mod sync {
    pub(super) use std::sync::atomic;

    pub(super) use parking_lot::Mutex;
}

pub use limits::Limits;
pub(crate) use line::{Bounds, Lane};
pub use options::{IfBusy, Priority};
pub(crate) use ticket::{Status, Ticket};
pub(crate) use turnstile::{OnGrant, Pass, Refusal, Turnstile};
