//! One plan's share of a limiter, and the rule that says whether there is room for one more.

use super::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use super::sync::atomic::{AtomicU64, AtomicUsize};
use super::{Footprints, Tenant};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) running: usize,
    pub(crate) queued: usize,
    pub(crate) bytes: u64,
}

impl Bounds {
    pub(crate) const NONE: Self = Self { running: usize::MAX, queued: usize::MAX, bytes: u64::MAX };
}

// Aligned, since every run writes it.
#[repr(align(128))]
pub(crate) struct Quota {
    running: AtomicUsize,
    bytes: AtomicU64,
    pub(super) bounds: Bounds,
    /// `None` in a device's queue, which counts no bytes.
    pub(crate) footprints: Option<Box<Footprints>>,
}

impl Quota {
    pub(crate) fn new(bounds: Bounds, footprints: Option<Footprints>) -> Self {
        let (running, bytes) = (AtomicUsize::new(0), AtomicU64::new(0));
        Self { running, bytes, bounds, footprints: footprints.map(Box::new) }
    }

    /// Counts one more run here and for its tenant, if both have room.
    #[inline]
    pub(super) fn try_acquire(&self, tenant: Option<&Tenant>) -> bool {
        let one_more = |running| (running < self.bounds.running).then_some(running + 1);
        if self.running.fetch_update(AcqRel, Acquire, one_more).is_err() {
            return false;
        }
        let has_room = tenant.is_none_or(Tenant::try_acquire);
        if !has_room {
            self.release(None);
        }
        has_room
    }

    pub(super) fn force_acquire(&self, tenant: Option<&Tenant>) {
        self.running.fetch_add(1, AcqRel);
        if let Some(tenant) = tenant {
            tenant.force_acquire();
        }
    }

    #[inline]
    pub(super) fn release(&self, tenant: Option<&Tenant>) {
        self.running.fetch_sub(1, Release);
        if let Some(tenant) = tenant {
            tenant.release();
        }
    }

    pub(super) fn running(&self) -> usize {
        self.running.load(Acquire)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &AtomicU64 {
        &self.bytes
    }
}

/// What a limiter has in use at one moment, beside its limits.
pub(super) struct Usage<'a> {
    pub(super) running: usize,
    /// Read only for a plan that holds some.
    pub(super) bytes: &'a AtomicU64,
    pub(super) bounds: Bounds,
    /// How many of the permits any plan may take.
    pub(super) unreserved: usize,
    /// A plan with fewer permits than this may take the reserved ones too.
    pub(super) guarantee: usize,
}

impl Usage<'_> {
    /// Bytes are looked at before a run is added, so the last run may exceed their limit, and a large one waits no
    /// longer than a small one. A plan that holds no bytes may always start a run, so no other plan can shut it out.
    pub(super) fn has_room(&self, quota: &Quota, tenant: Option<&Tenant>) -> bool {
        // The last eighth of each limit is kept for tenants with few runs. A flood's runs may take long to end, since
        // they all go through the first node before any reaches the last.
        let few = (quota.bounds.running.min(self.bounds.running) / 64).max(1);
        let is_busy = tenant.is_some_and(|tenant| tenant.running() >= few);
        let is_below = |used: u64, limit: u64| used < limit - if is_busy { limit / 8 } else { 0 };

        let (running, bytes) = (quota.running(), quota.bytes.load(Acquire));
        let may_use_reserve = running < self.guarantee && self.running < self.bounds.running;
        tenant.is_none_or(Tenant::has_room)
            && is_below(running as u64, quota.bounds.running as u64)
            && (is_below(self.running as u64, self.unreserved as u64) || may_use_reserve)
            && (bytes == 0
                || is_below(bytes, quota.bounds.bytes)
                    && is_below(self.bytes.load(Acquire), self.bounds.bytes))
    }
}
