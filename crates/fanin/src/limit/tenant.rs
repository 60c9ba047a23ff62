//! A tenant as limiters see it.

use std::sync::Arc;

use super::Bounds;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// Divided by a tenant's weight, this is how far apart its turns are.
const ROUND: u64 = 1 << 32;

/// Whose turn a waiter takes in a queue, and how often that tenant's turn comes.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) tenant: u64,
    pub(super) stride: u64,
}

impl Share {
    /// Runs without a tenant all take turns as one, whose id is 0.
    #[inline]
    pub(crate) fn of(tenant: Option<&Arc<Tenant>>) -> Self {
        tenant.map_or(Self { tenant: 0, stride: ROUND }, |tenant| tenant.share)
    }

    pub(crate) fn weight(self) -> u32 {
        (ROUND / self.stride).try_into().unwrap_or(u32::MAX)
    }
}

/// It exists only while it has runs.
pub(crate) struct Tenant {
    pub(crate) name: Arc<str>,
    pub(super) share: Share,
    pub(super) bounds: Bounds,
    running: AtomicUsize,
    /// Its waiters at admission that count against `bounds`. It changes only under the limiter's lock.
    pub(super) queued: AtomicUsize,
    /// Takes the tenant out of its executor's list when it is dropped.
    _listing: Box<dyn Send + Sync>,
}

impl Tenant {
    pub(super) fn new(
        name: Arc<str>,
        id: u64,
        weight: u32,
        bounds: Bounds,
        listing: Box<dyn Send + Sync>,
    ) -> Self {
        let share = Share { tenant: id, stride: ROUND / u64::from(weight) };
        let (running, queued) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { name, share, bounds, running, queued, _listing: listing }
    }

    pub(super) fn running(&self) -> usize {
        self.running.load(Acquire)
    }

    pub(super) fn is_limited(&self) -> bool {
        self.bounds.running < usize::MAX
    }

    pub(super) fn has_room(&self) -> bool {
        self.running() < self.bounds.running
    }

    pub(super) fn try_acquire(&self) -> bool {
        let one_more = |running| (running < self.bounds.running).then_some(running + 1);
        self.running.fetch_update(AcqRel, Acquire, one_more).is_ok()
    }

    pub(super) fn force_acquire(&self) {
        self.running.fetch_add(1, AcqRel);
    }

    pub(super) fn release(&self) {
        self.running.fetch_sub(1, Release);
    }
}
