//! The calls of a cached node that are in flight, for identical ones to join.
//!
//! As a batch is, a flight is a future that all its waiters hold and any may poll. It ends when it is done, or when
//! the last of them drops it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime;
use tokio::time::Instant;

use super::key::Key;
use crate::base::is_single_threaded;
use crate::kernel::{Findings, SharedWork};
use crate::{Call, Priority, Reply, Result};

type Work = BoxFuture<'static, Result<(Reply, Findings)>>;
pub(super) type Flight = Shared<Work>;

#[derive(Clone, Default)]
pub(super) struct Flights(Arc<Mutex<HashMap<Arc<Key>, Listed>>>);

struct Listed {
    flight: WeakShared<Work>,
    work: Arc<SharedWork>,
    priority: Priority,
    started: Instant,
    /// Its runtime, if that may stop being driven.
    only_for: Option<runtime::Id>,
}

/// Under this lock, no flight starts or leaves the list.
pub(super) struct Locked<'a>(MutexGuard<'a, HashMap<Arc<Key>, Listed>>);

/// The deadline for which `call` may be refused early.
pub(super) fn wanted_until(call: &Call) -> Option<Instant> {
    call.wanted_until().filter(|_| call.may_be_refused())
}

impl Flights {
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked(self.0.lock())
    }

    /// For a flight to hold. It must not be dropped under the lock.
    pub(super) fn unlist_on_drop(&self, key: Arc<Key>, work: Arc<SharedWork>) -> impl Drop + use<> {
        struct Unlist(Flights, Arc<Key>, Arc<SharedWork>);
        impl Drop for Unlist {
            fn drop(&mut self) {
                let Self(flights, key, work) = self;
                let mut flights = flights.0.lock();
                if flights.get(key).is_some_and(|listed| Arc::ptr_eq(&listed.work, work)) {
                    flights.remove(key);
                }
            }
        }
        Unlist(self.clone(), key, work)
    }
}

impl Locked<'_> {
    /// A call does not join a flight of a lower priority, which could stand far behind its own place in the queue. Nor
    /// does it join one that has taken longer than it can wait: that may hang, and new waiters would keep it for ever.
    pub(super) fn join(&self, key: &Key, call: &Call) -> Option<Flight> {
        let is_overdue = |listed: &Listed| {
            call.deadline().map(|deadline| (deadline, call.now())).is_some_and(|(deadline, now)| {
                now.duration_since(listed.started) > deadline.duration_since(now)
            })
        };
        let listed = self.0.get(key).filter(|listed| {
            listed.priority >= call.priority()
                && !is_overdue(listed)
                && listed.only_for.is_none_or(|runtime| runtime == call.params().runtime.id())
                && !listed.work.is_outdated()
        })?;
        listed.work.add_waiter(wanted_until(call));
        listed.flight.upgrade()
    }

    pub(super) fn list(
        &mut self,
        key: Arc<Key>,
        flight: &Flight,
        work: Arc<SharedWork>,
        call: &Call,
    ) {
        let runtime = &call.params().runtime;
        let only_for = is_single_threaded(runtime).then(|| runtime.id());
        let flight = flight.downgrade().expect("it has not been polled");
        let (priority, started) = (call.priority(), call.now());
        self.0.insert(key, Listed { flight, work, priority, started, only_for });
    }
}
