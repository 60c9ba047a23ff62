//! How a plan runs. `docs/architecture.md` follows one run through these files.
//!
//! Invariants that the comments below cite:
//!
//! 1. A run is one `Arc<RunState>`. Only work holds it: a wake-up in flight, a node that is running, a `Call` and a
//!    nested run. So the last drop is the moment at which the run's work has really ended.
//! 2. A task holds its run through a `RunGuard`, which fails the run if the task is dropped. So a run that ends without
//!    having failed has all its outputs.
//! 3. A `RunState` owns its `ExecutionState`, and a parked task holds neither. Nothing forms a cycle at rest.
//! 4. A node's task is never aborted. It ends when its sender is dropped, so a task that is dropped in any other way
//!    means that its runtime has stopped.
//! 5. A version's `Kernels` hold its tracker tokens. Its open pool holds them, as do its states, its queued runs and
//!    the sequences that keep to it. So an empty tracker means that all of those are gone.

mod admission;
mod checks;
mod dispatch;
mod execution_state;
mod executor;
mod footprint;
mod handle;
mod interrupt;
mod lifecycle;
mod mailbox;
mod nesting;
mod node;
mod plan;
mod race;
mod results;
mod route;
mod run_state;
mod start;
mod state_pool;
mod timer;
mod turn;

/// What `tests/loom` replaces with loom's.
mod sync {
    pub(super) use std::sync::atomic;

    pub(super) use parking_lot::Mutex;
}

pub(crate) use executor::ExecutorShared;
pub use handle::Run;
pub(crate) use nesting::{Parent, version_for};
pub(crate) use plan::{Closed, PlanShared, PlanVersion, VersionGuard};
pub(crate) use run_state::RunState;
pub(crate) use start::{start, start_sequence};
