//! A plan's idle states, its runs in flight, and its door.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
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

    #[inline]
    fn take_idle(&mut self, runtime: &Handle) -> Option<Box<State>> {
        self.shelf(runtime.id())?.idle.pop()
    }

    #[inline]
    fn list(&mut self, lease: impl FnOnce(usize) -> Lease) -> Arc<Lease> {
        let seat = self.runs.vacant_entry();
        let lease = Arc::new(lease(seat.key()));
        seat.insert(Arc::downgrade(&lease));
        lease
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
    pub(super) fn new(placed: Vec<Placed>, executor: &Shared, outer: &[TaskTracker]) -> Self {
        let (tracker, max_idle) = (TaskTracker::new(), executor.max_idle_states);
        let trackers = outer.iter().chain([&tracker, &executor.tracker]);
        let _tracked = trackers.map(TaskTracker::token).collect();
        let kernels = Arc::new(Kernels { placed, executor: executor.id(), _tracked });
        tracker.close();
        let inner = Inner { open: Ok(kernels), shelves: Vec::new(), runs: Slab::new(), max_idle };
        Self { inner: Mutex::new(inner), tracker }
    }

    /// Finds a run a state, and lists it so that it can be reported and cancelled. With `pinned`
    /// kernels it does so even if the pool is closed.
    #[inline]
    pub(super) fn lend(
        &self,
        plan: &Arc<Loaded>,
        runtime: &Handle,
        pinned: Option<Arc<Kernels>>,
        lease: impl FnOnce(Box<State>, usize) -> Lease,
    ) -> Result<Arc<Lease>> {
        let mut inner = self.inner.lock();
        let state = match inner.take_idle(runtime) {
            Some(state) => state,
            None => {
                drop(inner);
                let kernels = pinned.map_or_else(|| self.kernels(&plan.graph), Ok)?;
                let state = State::new(plan, runtime, kernels);
                inner = self.inner.lock();
                state
            }
        };
        Ok(inner.list(|seat| lease(state, seat)))
    }

    /// The second half of `lend`, for a run that needs no state yet.
    pub(super) fn list(&self, lease: impl FnOnce(usize) -> Lease) -> Arc<Lease> {
        self.inner.lock().list(lease)
    }

    /// The first half of `lend`, for a run that is listed already.
    pub(super) fn find(
        &self,
        plan: &Arc<Loaded>,
        runtime: &Handle,
        kernels: &Arc<Kernels>,
    ) -> Box<State> {
        let idle = self.inner.lock().take_idle(runtime);
        idle.unwrap_or_else(|| State::new(plan, runtime, kernels.clone()))
    }

    /// Whoever holds these is waited for by an unloading.
    pub(super) fn kernels(&self, graph: &Graph) -> Result<Arc<Kernels>> {
        self.inner.lock().open.clone().map_err(|closed| closed.error(graph))
    }

    pub(super) fn take_back(&self, state: Option<Box<State>>, seat: usize) {
        let mut inner = self.inner.lock();
        inner.runs.remove(seat);
        let unwanted = state.and_then(|state| inner.shelve(state));
        drop(inner);
        drop(unwanted);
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
            let state = State::new(plan, runtime, self.kernels(&plan.graph)?);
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
    }

    pub(crate) fn check_open(&self, graph: &Graph) -> Result<()> {
        self.inner.lock().open.as_ref().map(drop).map_err(|closed| closed.error(graph))
    }

    /// Its `wait` resolves once the pool is closed or dropped, and every state's tasks are joined.
    pub(crate) fn tracker(&self) -> &TaskTracker {
        &self.tracker
    }

    pub(crate) fn runs(&self) -> Vec<Arc<Lease>> {
        self.inner.lock().runs.iter().filter_map(|(_, run)| run.upgrade()).collect()
    }

    pub(crate) fn idle(&self) -> usize {
        self.inner.lock().shelves.iter().map(|shelf| shelf.idle.len()).sum()
    }
}
