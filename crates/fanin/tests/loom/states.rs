//! The pool of execution states.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::{JoinHandle, spawn};

use crate::model;
use crate::state_pool::{PooledState, StatePool};

struct State {
    _kernels: Arc<()>,
    has_lost_a_task: Arc<AtomicBool>,
    /// Loom fails the model if two runs touch it without an ordering between them.
    mailboxes: UnsafeCell<()>,
}

impl PooledState for State {
    type Runtime = ();
    type Kernels = Arc<()>;
    type Closed = &'static str;
    type Run = ();

    fn runtime(&self) {}

    fn is_reusable(&self) -> bool {
        !self.has_lost_a_task.load(Relaxed)
    }
}

#[derive(Clone)]
struct Plan {
    pool: Arc<StatePool<State>>,
    has_lost_a_task: Arc<AtomicBool>,
}

impl Plan {
    /// With one idle state, which is also its cap.
    fn new(kernels: Arc<()>) -> Self {
        let plan = Self {
            pool: StatePool::new(kernels, 1).into(),
            has_lost_a_task: AtomicBool::new(false).into(),
        };
        plan.run().unwrap();
        plan
    }

    fn run(&self) -> Result<(), &'static str> {
        let (key, idle) = self.pool.add_run((), Some(()));
        let fresh = |_kernels| State {
            _kernels,
            has_lost_a_task: self.has_lost_a_task.clone(),
            mailboxes: UnsafeCell::new(()),
        };
        let state = idle.map_or_else(|| self.pool.kernels().map(fresh), Ok);
        let result =
            state.as_ref().map(|state| state.mailboxes.with_mut(|_| {})).map_err(|closed| *closed);
        self.pool.remove_run(key, state.ok());
        result
    }

    fn spawn_run(&self) -> JoinHandle<Result<(), &'static str>> {
        let plan = self.clone();
        spawn(move || plan.run())
    }
}

#[test]
fn no_two_runs_share_a_state_and_no_more_than_the_cap_are_kept() {
    model(|| {
        let plan = Plan::new(Arc::default());
        let others = [plan.spawn_run(), plan.spawn_run()];
        plan.run().unwrap();
        others.into_iter().for_each(|run| run.join().unwrap().unwrap());
        assert_eq!((plan.pool.idle_count(), plan.pool.runs(|()| Some(())).len()), (1, 0));
    });
}

#[test]
fn a_run_that_races_an_unloading_is_refused_or_waited_for_and_leaves_no_kernels() {
    model(|| {
        let kernels = Arc::new(());
        let (unloaded, plan) = (Arc::downgrade(&kernels), Plan::new(kernels));
        let runs = [plan.spawn_run(), plan.spawn_run()];
        plan.pool.close("unloaded");
        plan.pool.close("shutting down");
        assert_eq!(plan.run(), Err("unloaded"));
        assert!(
            runs.into_iter().all(|run| matches!(run.join().unwrap(), Ok(()) | Err("unloaded")))
        );
        assert_eq!(unloaded.strong_count(), 0);
    });
}

#[test]
fn a_state_that_is_in_use_when_its_runtime_stops_is_not_kept() {
    model(|| {
        let plan = Plan::new(Arc::default());
        let run = plan.spawn_run();
        plan.has_lost_a_task.store(true, Relaxed);
        plan.pool.evict(&());
        run.join().unwrap().unwrap();
        assert_eq!(plan.pool.idle_count(), 0);
    });
}
