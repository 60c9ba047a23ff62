//! A plan's idle execution states, and the list of its runs. `tests/loom` checks this file, which is why it is generic.
//!
//! Starting a run and closing the pool take the same lock. So a run that races with an unloading is either refused, or
//! holds the kernels that the unloading waits for. States are only ever dropped outside the lock, since that runs
//! kernels' destructors and can come back here to evict.

use std::mem;

use slab::Slab;

use super::sync::Mutex;

pub(super) trait PooledState {
    type Runtime: PartialEq;
    /// What a new state is made from.
    type Kernels: Clone;
    /// Why a pool is closed.
    type Closed: Copy;
    type Run;

    fn runtime(&self) -> Self::Runtime;

    /// Asked under the pool's lock. So a state that is marked before [`StatePool::evict`] is called is never kept.
    fn is_reusable(&self) -> bool;
}

/// A cache, never a limit.
// Aligned, since every run writes it.
#[repr(align(128))]
pub(super) struct StatePool<S: PooledState>(Mutex<Inner<S>>);

struct Inner<S: PooledState> {
    open: Result<S::Kernels, S::Closed>,
    idle: Vec<(S::Runtime, Vec<S>)>,
    /// For each runtime.
    max_idle: usize,
    runs: Slab<S::Run>,
}

impl<S: PooledState> Inner<S> {
    fn idle_on(&mut self, runtime: &S::Runtime) -> Option<&mut Vec<S>> {
        self.idle.iter_mut().find(|(own, _)| own == runtime).map(|(_, states)| states)
    }

    /// Gives the state back if it is not wanted.
    fn keep(&mut self, state: S) -> Option<S> {
        let (runtime, max_idle) = (state.runtime(), self.max_idle);
        if self.open.is_err() || max_idle == 0 || !state.is_reusable() {
            return Some(state);
        }
        match self.idle_on(&runtime) {
            Some(states) if states.len() >= max_idle => return Some(state),
            Some(states) => states.push(state),
            None => self.idle.push((runtime, vec![state])),
        }
        None
    }
}

impl<S: PooledState> StatePool<S> {
    pub(super) fn new(kernels: S::Kernels, max_idle: usize) -> Self {
        Self(Mutex::new(Inner { open: Ok(kernels), idle: Vec::new(), max_idle, runs: Slab::new() }))
    }

    pub(super) fn kernels(&self) -> Result<S::Kernels, S::Closed> {
        self.0.lock().open.clone()
    }

    /// Lists a run, so that it can be reported and cancelled. Returns its key, and an idle state of `runtime` if that
    /// is given and has one. A closed pool has none.
    #[inline]
    pub(super) fn add_run(&self, run: S::Run, runtime: Option<S::Runtime>) -> (usize, Option<S>) {
        let mut inner = self.0.lock();
        (inner.runs.insert(run), runtime.and_then(|runtime| inner.idle_on(&runtime)?.pop()))
    }

    pub(super) fn take_idle(&self, runtime: &S::Runtime) -> Option<S> {
        self.0.lock().idle_on(runtime)?.pop()
    }

    /// Returns the state if it is not kept.
    #[inline]
    pub(super) fn remove_run(&self, key: usize, state: Option<S>) -> Option<S> {
        let mut inner = self.0.lock();
        inner.runs.remove(key);
        inner.keep(state?)
    }

    /// Raises the cap on idle states to `count`, and returns how many `runtime` lacks.
    pub(super) fn make_room(&self, runtime: &S::Runtime, count: usize) -> usize {
        let mut inner = self.0.lock();
        inner.max_idle = inner.max_idle.max(count);
        count.saturating_sub(inner.idle_on(runtime).map_or(0, |states| states.len()))
    }

    pub(super) fn add_idle(&self, state: S) {
        let unwanted = self.0.lock().keep(state);
        drop(unwanted);
    }

    pub(super) fn evict(&self, runtime: &S::Runtime) {
        let evicted: Vec<_> =
            self.0.lock().idle.extract_if(.., |(own, _)| own == runtime).collect();
        drop(evicted);
    }

    /// Refuses new runs and retires the idle states. Those in use retire as they come back.
    pub(super) fn close(&self, reason: S::Closed) {
        let mut inner = self.0.lock();
        let reason = inner.open.as_ref().err().copied().unwrap_or(reason);
        let retired = (mem::replace(&mut inner.open, Err(reason)), mem::take(&mut inner.idle));
        drop(inner);
        drop(retired);
    }

    pub(super) fn runs<T>(&self, visit: impl Fn(&S::Run) -> Option<T>) -> Vec<T> {
        self.0.lock().runs.iter().filter_map(|(_, run)| visit(run)).collect()
    }

    pub(super) fn idle_count(&self) -> usize {
        self.0.lock().idle.iter().map(|(_, states)| states.len()).sum()
    }
}
