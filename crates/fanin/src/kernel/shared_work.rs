//! A call that belongs to none of the runs that wait for it, and what is learnt about its result on the way.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Error;

/// Whether one version of a plan has been replaced.
#[derive(Clone, Default)]
pub(crate) struct Replaced(Arc<AtomicBool>);

impl Replaced {
    pub(crate) fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub(crate) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A version of a plan that a result has come from.
#[derive(Clone)]
pub(crate) struct UsedVersion {
    pub(crate) is_replaced: Replaced,
    /// The engine's `PlanVersion`.
    pub(crate) plan: Weak<dyn Any + Send + Sync>,
}

pub(crate) struct SharedWork {
    /// Whether the call sees the context of the run that started it.
    pub(super) has_context: bool,
    /// The deadline of that run. It ends nothing, but nodes inside give up by it.
    pub(super) first_deadline: Option<Instant>,
    /// The latest deadline of those who wait. `None` once one of them must not be refused early.
    wanted_until: Mutex<Option<Instant>>,
    findings: Mutex<Findings>,
}

#[derive(Clone, Default)]
pub(crate) struct Findings {
    /// What has failed inside the call without failing it.
    pub(crate) failures: Vec<Error>,
    /// Whether any run inside it has gone on without a node, even if the call has not passed that on.
    pub(crate) is_degraded: bool,
    /// The versions of plans that it has run.
    pub(crate) versions: Vec<UsedVersion>,
}

impl SharedWork {
    pub(crate) fn new(
        has_context: bool,
        first_deadline: Option<Instant>,
        wanted_until: Option<Instant>,
    ) -> Arc<Self> {
        Arc::new(Self {
            has_context,
            first_deadline,
            wanted_until: wanted_until.into(),
            findings: Mutex::default(),
        })
    }

    pub(crate) fn add_waiter(&self, wanted_until: Option<Instant>) {
        let mut latest = self.wanted_until.lock();
        *latest = latest.zip(wanted_until).map(|(a, b)| a.max(b));
    }

    pub(super) fn wanted_until(&self) -> Option<Instant> {
        *self.wanted_until.lock()
    }

    pub(super) fn add_failure(&self, error: Error) {
        let mut findings = self.findings.lock();
        findings.failures.push(error);
        findings.is_degraded = true;
    }

    pub(crate) fn set_degraded(&self) {
        self.findings.lock().is_degraded = true;
    }

    pub(crate) fn add_version(&self, version: &UsedVersion) {
        let versions = &mut self.findings.lock().versions;
        if !versions.iter().any(|known| known.plan.ptr_eq(&version.plan)) {
            versions.push(version.clone());
        }
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.findings.lock().versions.iter().any(|it| it.is_replaced.get())
    }

    pub(crate) fn findings(&self) -> Findings {
        self.findings.lock().clone()
    }
}
