use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io, thread};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use crate::Job;
use crate::job::Work;

/// Options for a [`Pool`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    name: String,
    threads: Option<NonZeroUsize>,
}

impl PoolBuilder {
    /// Names the threads `name-0`, `name-1` and so on. The default is `fanin`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The number of threads. The default is the number of cores that the process may use.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Starts the threads.
    ///
    /// # Errors
    /// If the OS refuses a thread.
    pub fn build(self) -> io::Result<Pool> {
        let threads = self.threads.or_else(|| thread::available_parallelism().ok());
        let (alive, exited) = watch::channel(());
        let pool = Pool(Arc::new(Owner { queue: Arc::default(), exited }));
        for index in 0..threads.map_or(1, NonZeroUsize::get) {
            let (queue, alive) = (pool.0.queue.clone(), alive.clone());
            let name = format!("{}-{index}", self.name.escape_debug());
            thread::Builder::new().name(name).spawn(move || {
                queue.serve();
                drop(alive);
            })?;
        }
        Ok(pool)
    }
}

/// A fixed set of threads that run blocking jobs. Clones share the threads.
///
/// Dropping the last clone does not block: the threads finish what was accepted, then exit.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner {
    queue: Arc<Queue>,
    /// Closes when the last thread drops its sender.
    exited: watch::Receiver<()>,
}

impl Pool {
    /// Starts from the default options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder { name: "fanin".to_owned(), threads: None }
    }

    /// Runs `job` on one of the threads, inside the caller's `tracing` span.
    pub fn spawn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let (job, work) = Job::new(job);
        let mut state = self.0.queue.state.lock();
        if !state.closed {
            state.jobs.push_back(work);
            self.0.queue.changed.notify_one();
        }
        job
    }

    /// Refuses new jobs, and waits until the accepted ones are done and the threads have stopped.
    ///
    /// # Cancel safety
    /// The pool goes on shutting down if the future is dropped.
    pub async fn shutdown(&self) {
        self.0.queue.close();
        _ = self.0.exited.clone().changed().await;
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.queue.close();
    }
}

#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<Work>,
    closed: bool,
}

impl Queue {
    fn serve(&self) {
        while let Some(work) = self.next() {
            // The job's own panic is its result; this catches one in a destructor.
            _ = catch_unwind(AssertUnwindSafe(work));
        }
    }

    fn next(&self) -> Option<Work> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.jobs.is_empty() && !state.closed);
        state.jobs.pop_front()
    }

    fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }
}
