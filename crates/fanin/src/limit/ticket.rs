use std::task::{Context, Poll, Waker};

use super::Priority;
use super::sync::Mutex;

/// A place in a wait queue, and what came of it.
pub(crate) struct Ticket {
    pub(super) number: u64,
    pub(super) priority: Priority,
    /// The id of the tenant whose turns it takes.
    pub(super) tenant: u64,
    /// The status changes once, and only under the queue's lock.
    state: Mutex<(Status, Option<Waker>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Waiting,
    /// With the bytes that are counted for it.
    Admitted(u64),
    /// The queue was full, and somebody else had the better claim.
    Displaced,
    Withdrawn,
}

impl Ticket {
    pub(super) fn new(number: u64, priority: Priority, tenant: u64) -> Self {
        Self { number, priority, tenant, state: Mutex::new((Status::Waiting, None)) }
    }

    pub(crate) fn status(&self) -> Status {
        self.state.lock().0
    }

    pub(crate) fn is_admitted(&self) -> bool {
        matches!(self.status(), Status::Admitted(_))
    }

    /// Resolves to any status but `Waiting`.
    pub(crate) async fn decided(&self) -> Status {
        std::future::poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&self, cx: &Context<'_>) -> Poll<Status> {
        let mut state = self.state.lock();
        if state.0 != Status::Waiting {
            return Poll::Ready(state.0);
        }
        state.1 = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Returns whom to wake, once the queue's lock is released.
    pub(super) fn decide(&self, status: Status) -> Option<Waker> {
        std::mem::replace(&mut *self.state.lock(), (status, None)).1
    }
}
