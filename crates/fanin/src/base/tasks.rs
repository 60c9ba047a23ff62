//! Spawning tasks that shutdown waits for, and turning panics into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::task::JoinError;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Error, Result, is_single_threaded};

/// Runs code that users wrote. A panic in it becomes a [`Panicked`](crate::ErrorKind::Panicked) error.
#[inline]
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}

/// Drops what may hold users' values or kernels, on a thread that their panics must not end.
pub(crate) fn drop_and_log_panic<T>(value: T) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(value))) {
        tracing::error!("a destructor {}", Error::from_panic(&*payload));
    }
}

/// Everything that an executor's shutdown waits for: its tasks, its loads, and its plans' kernels.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tasks {
    pub(crate) tracker: TaskTracker,
}

impl Tasks {
    /// Spawns a task that nobody awaits. If it panics, that is logged.
    pub(crate) fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        let reported = AssertUnwindSafe(task).catch_unwind().map(|result| {
            if let Err(payload) = result {
                tracing::error!("a task of the executor {}", Error::from_panic(&*payload));
            }
        });
        self.tracker.spawn_on(reported, runtime);
    }

    /// Runs `work` on one of Tokio's blocking threads, unless the future is dropped before it starts.
    pub(crate) fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let job = AbortOnDropHandle::new(self.tracker.spawn_blocking(work));
        job.map(|joined| joined.map_err(Error::from_join))
    }
}

/// Counts tasks so that one can wait for those that are sure to be polled. Another thread's `current_thread` runtime
/// may not be driven for a long time.
#[derive(Default)]
pub(crate) struct TrackerPerRuntime(Mutex<Vec<(Option<runtime::Id>, TaskTracker)>>);

impl TrackerPerRuntime {
    pub(crate) fn token(&self, runtime: &Handle) -> TaskTrackerToken {
        let key = is_single_threaded(runtime).then(|| runtime.id());
        let mut trackers = self.0.lock();
        trackers.retain(|(_, tracker)| !tracker.is_empty());
        let (_, tracker) = match trackers.iter().position(|(known, _)| *known == key) {
            Some(index) => &trackers[index],
            None => trackers.push_mut((key, TaskTracker::new())),
        };
        tracker.close();
        tracker.token()
    }

    /// Waits for the tasks on this runtime, and on those that have threads of their own.
    pub(crate) async fn wait(&self) {
        let (trackers, here) =
            (self.0.lock().clone(), Handle::try_current().ok().map(|it| it.id()));
        for (_, tracker) in trackers.iter().filter(|(key, _)| key.is_none() || *key == here) {
            tracker.wait().await;
        }
    }
}

impl Error {
    /// For a task that is never aborted while it is awaited, so that only a stopping runtime cancels it.
    pub(crate) fn from_join(error: JoinError) -> Self {
        error.try_into_panic().map_or_else(|_| Self::runtime_stopped(), |it| Self::from_panic(&*it))
    }
}
