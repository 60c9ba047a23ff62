//! What all plans of an executor share.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use fanin_tensor::BufferPool;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{Closed, PlanVersion, RunState};
use crate::compile::Options;
use crate::device::AttachedDevice;
use crate::kernel::Resources;
use crate::limit::{Limiter, Tenants};
use crate::observe::Registry;
use crate::trace::Periods;
use crate::{Error, ErrorKind, Limits, Result};

pub(crate) struct ExecutorShared {
    pub(crate) admission: Limiter,
    pub(crate) limits: Limits,
    pub(crate) tenants: Tenants,
    pub(crate) devices: Vec<Arc<AttachedDevice>>,
    pub(crate) resources: Resources,
    pub(crate) buffers: BufferPool,
    pub(crate) runtime: Option<Handle>,
    pub(crate) options: Options,
    pub(crate) max_idle_states: usize,
    pub(crate) has_static_assignment: bool,
    pub(crate) counters: Counters,
    pub(crate) periods: Arc<Periods>,
    pub(crate) meters: Option<Registry>,
    pub(crate) plans: Mutex<Plans>,
}

// Aligned, to keep what runs write off the lines that they only read.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(super) next_run_id: AtomicU64,
    pub(crate) output_copies: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Plans {
    versions: Vec<Weak<PlanVersion>>,
    is_shutting_down: bool,
}

impl ExecutorShared {
    /// Where a run that starts on this thread runs.
    #[inline]
    pub(super) fn runtime(&self) -> Result<Handle> {
        self.runtime.clone().or_else(|| Handle::try_current().ok()).ok_or_else(|| {
            let message = "there is no Tokio runtime here: start runs inside one, \
                           or give one to `ExecutorBuilder::runtime`";
            Error::new(ErrorKind::RuntimeUnavailable, message)
        })
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        self.plans.lock().is_shutting_down
    }

    /// Returns `false` if it is too late.
    pub(super) fn add_version(&self, version: &Arc<PlanVersion>) -> bool {
        let mut plans = self.plans.lock();
        plans.versions.retain(|plan| plan.strong_count() > 0);
        plans.versions.push(Arc::downgrade(version));
        !plans.is_shutting_down
    }

    pub(crate) fn versions(&self) -> Vec<Arc<PlanVersion>> {
        self.plans.lock().versions.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn runs(&self) -> Vec<Arc<RunState>> {
        self.versions().iter().flat_map(|plan| plan.states.runs(Weak::upgrade)).collect()
    }

    /// Refuses new runs and loads. Plans stay open for nested runs, until the last admitted run has ended.
    pub(crate) fn close(self: &Arc<Self>) {
        self.plans.lock().is_shutting_down = true;
        let executor = Arc::downgrade(self);
        self.admission.close(move || {
            for version in executor.upgrade().iter().flat_map(|executor| executor.versions()) {
                version.close(Closed::ShuttingDown);
            }
        });
        self.resources.tasks.tracker.close();
    }

    pub(crate) fn cancel_runs(&self) {
        let runs = self.runs();
        let error = Error::new(ErrorKind::Cancelled, "the executor cancelled the run");
        // All are stopped before any is woken, so that none takes a slot that another frees.
        let answers: Vec<_> =
            runs.iter().map(|run| run.lifecycle.transition_to_failed(&error)).collect();
        for (run, answer) in runs.iter().zip(answers) {
            if let Some(answer) = answer {
                run.announce_failure(answer, error.clone());
            }
        }
    }
}
