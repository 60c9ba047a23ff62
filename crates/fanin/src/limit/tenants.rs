//! An executor's tenants: their options, and those that have runs now.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Bounds, Tenant};
use crate::Result;
use crate::base::error;

/// A [tenant's](crate::Request::tenant) share of an executor, for
/// [`ExecutorBuilder::tenant`](crate::ExecutorBuilder::tenant). By default it has a weight of 1 and no limits of its own.
///
/// ```
/// # use fanin::{Executor, TenantLimits};
/// let executor = Executor::builder()
///     .tenant("acme", TenantLimits::new().weight(4))
///     .other_tenants(TenantLimits::new().running(8).queued(64))
///     .build()?;
/// # Ok::<(), fanin::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TenantLimits {
    weight: u32,
    running: usize,
    queued: usize,
}

impl TenantLimits {
    /// The defaults.
    pub fn new() -> Self {
        Self { weight: 1, running: usize::MAX, queued: usize::MAX }
    }

    /// While several tenants wait, this one gets `weight` turns for each turn of a tenant with a weight of 1.
    pub fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// At most this many of its runs at once, over all plans, and at least 1.
    pub fn running(self, runs: usize) -> Self {
        Self { running: runs, ..self }
    }

    /// At most this many of its runs wait to start. One more fails with [`Overloaded`](crate::ErrorKind::Overloaded).
    pub fn queued(self, runs: usize) -> Self {
        Self { queued: runs, ..self }
    }

    fn check(self, whose: &str) -> Result<()> {
        match self {
            Self { weight: 0, .. } => {
                Err(error!(InvalidOptions, "the weight of {whose} must be at least 1"))
            }
            Self { running: 0, .. } => Err(error!(
                InvalidOptions,
                "the limit on running runs of {whose} must be at least 1"
            )),
            _ => Ok(()),
        }
    }
}

impl Default for TenantLimits {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Default)]
pub(crate) struct Tenants {
    pub(crate) named: BTreeMap<Arc<str>, TenantLimits>,
    pub(crate) others: TenantLimits,
    active: Arc<Mutex<Active>>,
}

#[derive(Default)]
struct Active {
    tenants: HashMap<Arc<str>, Weak<Tenant>>,
    last_id: u64,
}

impl Tenants {
    pub(crate) fn check(&self) -> Result<()> {
        self.named
            .iter()
            .try_for_each(|(name, limits)| limits.check(&format!("tenant {name:?}")))?;
        self.others.check("other tenants")
    }

    pub(crate) fn get(&self, name: Arc<str>) -> Arc<Tenant> {
        let active = &mut *self.active.lock();
        if let Some(tenant) = active.tenants.get(&name).and_then(Weak::upgrade) {
            return tenant;
        }
        let TenantLimits { weight, running, queued } =
            *self.named.get(&name).unwrap_or(&self.others);
        let bounds = Bounds { running, queued, ..Bounds::NONE };
        let listing = Box::new(Listing { active: self.active.clone(), name: name.clone() });
        active.last_id += 1;
        let tenant = Arc::new(Tenant::new(name.clone(), active.last_id, weight, bounds, listing));
        active.tenants.insert(name, Arc::downgrade(&tenant));
        tenant
    }
}

struct Listing {
    active: Arc<Mutex<Active>>,
    name: Arc<str>,
}

impl Drop for Listing {
    fn drop(&mut self) {
        let tenants = &mut self.active.lock().tenants;
        // A new run may have listed the name again meanwhile.
        if tenants.get(&self.name).is_some_and(|tenant| tenant.strong_count() == 0) {
            tenants.remove(&self.name);
        }
        if tenants.capacity() > 64.max(tenants.len() * 8) {
            tenants.shrink_to(tenants.len() * 2);
        }
    }
}
