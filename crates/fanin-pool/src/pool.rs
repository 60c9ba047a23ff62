use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crossbeam_deque::{Injector, Stealer};
use crossbeam_utils::CachePadded;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::SetOnce;

use crate::fork::Board;
use crate::job::{self, Work};
use crate::placement::Placer;
use crate::sleep::Sleep;
use crate::spin::Spin;
use crate::{Job, JobError, LowLatency, Placement, PoolBuilder, SpinPolicy, worker};

/// A fixed set of threads for blocking work. Clones share the threads.
///
/// Dropping the last clone does not block: the threads finish what was accepted, then exit.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

/// What only handles hold, so that dropping the last one closes the pool.
struct Owner(Arc<Shared>);

pub(crate) struct Shared {
    /// Jobs from outside. Those from a worker go to its own queue, where others may steal them.
    pub(crate) injector: Injector<Work>,
    pub(crate) stealers: Box<[Stealer<Work>]>,
    pub(crate) board: Board,
    pub(crate) sleep: CachePadded<Sleep>,
    pub(crate) spin: Spin,
    pub(crate) placer: Placer,
    pub(crate) flushes_denormals: bool,
    /// Read-locked around each push from outside, so that none lands after the pool has closed.
    is_closed: CachePadded<RwLock<bool>>,
    living: Mutex<usize>,
    none_living: Condvar,
    stopped: SetOnce<()>,
}

/// A snapshot from [`Pool::stats`], for metrics. It is out of date as soon as it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Jobs that have not started.
    pub queued: usize,
    /// Threads that neither work nor spin.
    pub sleeping: usize,
}

impl Pool {
    /// Starts from the default options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::new()
    }

    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Owner(shared)))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Runs `job` on one of the threads, never on the caller, inside the caller's `tracing` span.
    /// Jobs from outside the pool start in order, and the queue has no limit.
    ///
    /// # Errors
    /// The future fails if the job panics, or if the pool is shutting down and the caller is not one
    /// of its threads.
    pub fn spawn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let (job, work) =
            Job::new(job, self.shared().spin.is_on() && !self.shared().placer.shares_cores());
        // Refused work is dropped, which its future reports.
        _ = self.shared().push(work);
        job
    }

    /// As [`Pool::spawn`], for a job that nobody awaits. Once accepted it always runs. If it panics,
    /// that is logged through `tracing`.
    ///
    /// # Errors
    /// If the pool is shutting down and the caller is not one of its threads.
    pub fn spawn_detached(&self, job: impl FnOnce() + Send + 'static) -> Result<(), JobError> {
        self.shared().push(job::in_current_span(job))
    }

    /// The number of threads.
    pub fn threads(&self) -> usize {
        self.shared().stealers.len()
    }

    /// The index of the calling thread, below [`Pool::threads`], if it is one of this pool's.
    pub fn current_worker(&self) -> Option<usize> {
        worker::with_current(self.shared(), |local| local.index)
    }

    /// How busy the pool is.
    pub fn stats(&self) -> PoolStats {
        let shared = self.shared();
        let queued =
            shared.injector.len() + shared.stealers.iter().map(Stealer::len).sum::<usize>();
        PoolStats { queued, sleeping: shared.sleep.sleepers() }
    }

    /// Changes how long idle workers spin, including those that are spinning now.
    pub fn set_spin(&self, policy: SpinPolicy) {
        // Under the lock, so that nothing keeps a closed pool's workers from their exit.
        let is_closed = self.shared().is_closed.read();
        if !*is_closed {
            self.shared().spin.set(policy);
        }
    }

    /// Wakes every sleeping worker, to spin for work that is about to come.
    pub fn warm(&self) {
        self.shared().sleep.offer(self.threads());
    }

    /// Warms the pool, and applies the longer limit of its [`SpinPolicy`] while any guard exists.
    pub fn low_latency(&self) -> LowLatency {
        let guard = LowLatency::new(self.clone());
        self.warm();
        guard
    }

    /// Moves the threads, busy or not. The cores allowed are those of the thread that built the pool.
    ///
    /// # Errors
    /// If a core is not allowed or the platform cannot pin, and then nothing has moved; or if the OS
    /// refuses.
    pub fn set_placement(&self, placement: &Placement) -> io::Result<()> {
        self.shared().placer.place(placement)
    }

    /// Refuses new jobs from outside, and waits until the threads have finished every accepted job,
    /// and those that these spawn, and have run their stop hooks. So no job may wait for this.
    ///
    /// # Cancel safety
    /// From its first poll the pool goes on shutting down, even if the future is dropped.
    pub async fn shutdown(&self) {
        self.shared().close();
        self.shared().stopped.wait().await;
    }

    /// As [`Pool::shutdown`], blocking for at most `limit`. Returns whether the threads have stopped,
    /// which on one of them is `false` at once.
    #[must_use]
    pub fn blocking_shutdown_timeout(&self, limit: Duration) -> bool {
        let shared = self.shared();
        shared.close();
        if self.current_worker().is_some() {
            return false;
        }
        let mut living = shared.living.lock();
        shared.none_living.wait_while_for(&mut living, |living| *living > 0, limit);
        *living == 0
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Shared {
    pub(crate) fn new(
        stealers: Box<[Stealer<Work>]>,
        placer: Placer,
        spin: Spin,
        flushes_denormals: bool,
    ) -> Self {
        Self {
            injector: Injector::new(),
            board: Board::default(),
            sleep: Sleep::new(stealers.len()).into(),
            spin,
            placer,
            flushes_denormals,
            is_closed: CachePadded::default(),
            living: stealers.len().into(),
            none_living: Condvar::new(),
            stopped: SetOnce::new(),
            stealers,
        }
    }

    #[inline]
    fn push(&self, work: Work) -> Result<(), JobError> {
        let mut work = Some(work);
        worker::with_current(self, |local| work.take().map(|work| local.queue.push(work)));
        if let Some(work) = work {
            let is_closed = self.is_closed.read();
            if *is_closed {
                return Err(JobError::refused());
            }
            self.injector.push(work);
        }
        self.sleep.offer(1);
        Ok(())
    }

    pub(crate) fn spinner(&self) -> impl FnMut() -> bool {
        self.spin.spinner(self.placer.shares_cores())
    }

    pub(crate) fn has_work(&self) -> bool {
        self.board.has_seats()
            || !self.injector.is_empty()
            || self.stealers.iter().any(|stealer| !stealer.is_empty())
    }

    fn close(&self) {
        *self.is_closed.write() = true;
        self.spin.set(SpinPolicy::NEVER);
        self.sleep.close();
    }

    pub(crate) fn worker_exited(&self) {
        let mut living = self.living.lock();
        *living -= 1;
        if *living == 0 {
            self.none_living.notify_all();
            _ = self.stopped.set(());
        }
    }
}
