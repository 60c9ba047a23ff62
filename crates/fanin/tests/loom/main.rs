//! Checks the source of admission, a run's life cycle, mailboxes and the state pool, under every interleaving and
//! memory ordering that loom can reach.

#![expect(dead_code, reason = "the executor uses more of these files than the models do")]

#[path = "../../src/limit/fair_queue.rs"]
mod fair_queue;
#[path = "../../src/limit/footprints.rs"]
mod footprints;
#[path = "../../src/run/lifecycle.rs"]
mod lifecycle;
#[path = "../../src/limit/limiter.rs"]
mod limiter;
#[path = "../../src/run/mailbox.rs"]
mod mailbox;
#[path = "../../src/limit/options.rs"]
mod options;
#[path = "../../src/limit/quota.rs"]
mod quota;
#[path = "../../src/run/state_pool.rs"]
mod state_pool;
#[path = "../../src/limit/tenant.rs"]
mod tenant;
#[path = "../../src/limit/ticket.rs"]
mod ticket;
#[path = "../../src/limit/wait_queue.rs"]
mod wait_queue;

mod admission;
mod runs;
mod states;

use footprints::Footprints;
use limiter::{Applicant, OnGrant};
use options::{IfBusy, Priority};
use quota::{Bounds, Quota};
use tenant::{Share, Tenant};
use ticket::{Status, Ticket};

mod sync {
    pub(crate) use loom::sync::atomic;

    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

fn model(scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(scenario);
}
