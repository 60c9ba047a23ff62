//! Traces that follow every run of an executor.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use super::Trace;

#[derive(Debug, Default)]
pub(crate) struct Periods {
    /// Read by every run, so that none takes the lock while nothing is traced.
    is_any_open: AtomicBool,
    traces: RwLock<Vec<Trace>>,
}

/// From [`Executor::trace`](crate::Executor::trace). Runs that start after it is dropped are not traced,
/// and those that have started are followed to their end.
#[derive(Debug)]
#[must_use = "dropping it ends the period"]
pub struct Period {
    periods: Arc<Periods>,
    trace: Trace,
}

impl Periods {
    pub(crate) fn open(self: &Arc<Self>, trace: &Trace) -> Period {
        let mut traces = self.traces.write();
        traces.push(trace.clone());
        self.is_any_open.store(true, Relaxed);
        Period { periods: self.clone(), trace: trace.clone() }
    }

    #[inline]
    pub(crate) fn is_any_open(&self) -> bool {
        self.is_any_open.load(Relaxed)
    }

    pub(crate) fn traces(&self) -> Vec<Trace> {
        if self.is_any_open() { self.traces.read().clone() } else { Vec::new() }
    }
}

impl Drop for Period {
    fn drop(&mut self) {
        let mut traces = self.periods.traces.write();
        if let Some(index) = traces.iter().position(|trace| trace.is(&self.trace)) {
            traces.remove(index);
        }
        self.periods.is_any_open.store(!traces.is_empty(), Relaxed);
    }
}
