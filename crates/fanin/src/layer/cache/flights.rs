//! The calls of a cached node that are in flight, for identical ones to join.
//!
//! As a batch is, a flight is a future that all its waiters hold and any may poll. It ends when it is done, or when
//! the last of them drops it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime;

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
    /// Its runtime, if that may stop being driven.
    only_for: Option<runtime::Id>,
}

/// Under this lock, no flight starts or leaves the list.
pub(super) struct Locked<'a>(MutexGuard<'a, HashMap<Arc<Key>, Listed>>);

/// The deadline for which `call` may be refused early.
pub(super) fn wanted_until(call: &Call) -> Option<tokio::time::Instant> {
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
    /// A call does not join a flight of a lower priority, which could stand far behind its own place in the queue.
    pub(super) fn join(&self, key: &Key, call: &Call) -> Option<Flight> {
        let listed = self.0.get(key).filter(|listed| {
            listed.priority >= call.priority()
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
        self.0.insert(key, Listed { flight, work, priority: call.priority(), only_for });
    }
}
