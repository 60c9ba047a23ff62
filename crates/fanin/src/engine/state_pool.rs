//! A plan's idle states, its runs in flight, and its door.

use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::runtime::{self, Handle};
use tokio_util::task::TaskTracker;

use super::load::{Kernels, Placed};
use super::state::State;
use super::{Lease, Loaded};
use crate::error::error;
use crate::executor::Shared;
use crate::graph::NodeId;
use crate::{Error, Graph, Result};

/// Why a plan takes no more runs.
#[derive(Clone, Copy)]
pub(crate) enum Closed {
    Unloaded,
    ShuttingDown,
}

impl Closed {
    pub(crate) fn error(self, graph: &Graph) -> Error {
        match self {
            Self::Unloaded => error!(Unloaded, "graph {:?} has been unloaded", graph.name()),
            Self::ShuttingDown => error!(ShuttingDown, "the executor is shutting down"),
        }
    }
}

/// A cache, never a limit. States are only ever dropped outside its lock, since that runs
/// kernels' destructors and can come back here to evict.
#[repr(align(128))]
pub(crate) struct StatePool {
    inner: Mutex<Inner>,
    tracker: TaskTracker,
}

struct Inner {
    /// What a new state needs. One lock guards this and the states, so a run is either refused or
    /// waited for.
    open: Result<Arc<Kernels>, Closed>,
    shelves: Vec<Shelf>,
    runs: Slab<Weak<Lease>>,
    max_idle: usize,
}

struct Shelf {
    runtime: runtime::Id,
    #[expect(clippy::vec_box, reason = "a state moves in and out on every run")]
    idle: Vec<Box<State>>,
}

impl Inner {
    fn shelf(&mut self, runtime: runtime::Id) -> Option<&mut Shelf> {
        self.shelves.iter_mut().find(|shelf| shelf.runtime == runtime)
    }

    /// Gives the state back if it is not wanted.
    fn shelve(&mut self, mut state: Box<State>) -> Option<Box<State>> {
        let (runtime, max_idle) = (state.runtime.id(), self.max_idle);
        if self.open.is_err() || max_idle == 0 || !state.is_reusable() {
            return Some(state);
        }
        match self.shelf(runtime) {
            Some(shelf) if shelf.idle.len() >= max_idle => return Some(state),
            Some(shelf) => shelf.idle.push(state),
            None => self.shelves.push(Shelf { runtime, idle: vec![state] }),
        }
        None
    }
}

impl StatePool {
    pub(super) fn new(placed: Vec<Placed>, executor: &Shared) -> Self {
        let (tracker, max_idle) = (TaskTracker::new(), executor.max_idle_states);
        let kernels =
            Arc::new(Kernels { placed, _tracked: [tracker.token(), executor.tracker.token()] });
        let inner = Inner { open: Ok(kernels), shelves: Vec::new(), runs: Slab::new(), max_idle };
        Self { inner: Mutex::new(inner), tracker }
    }

    /// Admits a run: finds it a state, and lists it so that it can be reported and cancelled.
    #[inline]
    pub(super) fn lend(
        &self,
        plan: &Arc<Loaded>,
        runtime: &Handle,
        lease: impl FnOnce(Box<State>, usize) -> Lease,
    ) -> Result<Arc<Lease>> {
        let mut inner = self.inner.lock();
        let state = match inner.shelf(runtime.id()).and_then(|shelf| shelf.idle.pop()) {
            Some(state) => state,
            None => {
                let state = self.make(inner, plan, runtime)?;
                inner = self.inner.lock();
                if let Err(closed) = inner.open {
                    drop(inner);
                    return Err(closed.error(&plan.graph));
                }
                state
            }
        };
        let seat = inner.runs.vacant_entry();
        let lease = Arc::new(lease(state, seat.key()));
        seat.insert(Arc::downgrade(&lease));
        Ok(lease)
    }

    pub(super) fn take_back(&self, state: Option<Box<State>>, seat: usize) {
        let mut inner = self.inner.lock();
        inner.runs.remove(seat);
        let unwanted = state.and_then(|state| inner.shelve(state));
        drop(inner);
        drop(unwanted);
    }

    /// Takes the kernels under the lock, and builds the state outside.
    #[cold]
    fn make(
        &self,
        inner: MutexGuard<'_, Inner>,
        plan: &Arc<Loaded>,
        runtime: &Handle,
    ) -> Result<Box<State>> {
        let kernels = inner.open.clone().map_err(|closed| closed.error(&plan.graph))?;
        drop(inner);
        Ok(State::new(plan, runtime, kernels))
    }

    pub(super) fn warm(
        &self,
        plan: &Arc<Loaded>,
        runtime: &Handle,
        states: usize,
        nodes: &[NodeId],
    ) -> Result<()> {
        let idle = {
            let mut inner = self.inner.lock();
            inner.max_idle = inner.max_idle.max(states);
            inner.shelf(runtime.id()).map_or(0, |shelf| shelf.idle.len())
        };
        for _ in idle..states {
            let state = self.make(self.inner.lock(), plan, runtime)?;
            for &node in nodes {
                state.mailbox(node).inbox.lock().sender = Some(state.spawn(node));
            }
            let unwanted = self.inner.lock().shelve(state);
            drop(unwanted);
        }
        Ok(())
    }

    pub(super) fn evict(&self, runtime: runtime::Id) {
        let mut inner = self.inner.lock();
        let evicted: Vec<_> =
            inner.shelves.extract_if(.., |shelf| shelf.runtime == runtime).collect();
        drop(inner);
        drop(evicted);
    }

    /// Refuses new runs and retires the idle states. Those in use retire as they come back.
    pub(crate) fn close(&self, reason: Closed) {
        let mut inner = self.inner.lock();
        let reason = inner.open.as_ref().err().copied().unwrap_or(reason);
        let retired =
            (std::mem::replace(&mut inner.open, Err(reason)), std::mem::take(&mut inner.shelves));
        drop(inner);
        drop(retired);
        self.tracker.close();
    }

    pub(crate) fn check_open(&self, graph: &Graph) -> Result<()> {
        self.inner.lock().open.as_ref().map(drop).map_err(|closed| closed.error(graph))
    }

    /// Waits until the pool is closed and every state's tasks are joined.
    pub(crate) async fn joined(&self) {
        self.tracker.wait().await;
    }

    pub(crate) fn runs(&self) -> Vec<Arc<Lease>> {
        self.inner.lock().runs.iter().filter_map(|(_, run)| run.upgrade()).collect()
    }

    pub(crate) fn idle(&self) -> usize {
        self.inner.lock().shelves.iter().map(|shelf| shelf.idle.len()).sum()
    }
}
