//! How a plan runs. `docs/architecture.md` follows one run through these modules.
//!
//! Invariants that the comments below cite:
//!
//! 1. A run is one `Arc<Lease>`. Only work holds it: a wake-up in flight, a node that is running,
//!    a `Call` and a nested run. So the last drop is the moment at which the run's work has really ended.
//! 2. A `Lease` owns its `State`, and a parked task holds neither. Nothing forms a cycle at rest.
//! 3. A node's task is never aborted. It ends when its sender is dropped, so a task that is dropped
//!    any other way means that its runtime has stopped.
//! 4. A plan's `Kernels` hold its tracker tokens. An open pool holds them, as do a run without a
//!    state and each state until its tasks are joined, so an empty tracker means that all are gone.

mod bind;
mod dispatch;
mod forecast;
mod guard;
mod lease;
mod load;
mod lobby;
mod mailbox;
mod nesting;
mod node;
mod place;
mod probe;
mod readers;
mod results;
mod route;
mod schedule;
mod span;
mod start;
mod state;
mod state_pool;
mod step;
mod transfer;
mod turn;
mod wait;
mod wire;

pub(crate) use dispatch::{Choice, Replicas};
pub(crate) use lease::{Interruption, Lease};
pub(crate) use load::{Family, Loaded, Loader};
pub(crate) use mailbox::{Activity, Mailbox};
pub(crate) use nesting::{InsideNode, Parent};
pub(crate) use schedule::Schedule;
pub use span::Span;
pub(crate) use start::{start, start_sequence, warm};
pub(crate) use state_pool::Closed;
pub(crate) use step::fail as fail_node;
