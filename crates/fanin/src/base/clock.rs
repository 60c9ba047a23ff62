//! Time as a run's own runtime sees it, from any thread.
//!
//! Tests can pause the clock of a `current_thread` runtime, and only code inside that runtime sees the paused time.

use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::{Instant, Sleep};

use super::{Error, ErrorKind, Result, catch_panic};

/// Such a runtime runs only while a thread drives it, and its clock can be paused.
#[inline]
pub(crate) fn is_single_threaded(runtime: &Handle) -> bool {
    runtime.runtime_flavor() == RuntimeFlavor::CurrentThread
}

#[inline]
pub(crate) fn now_on(runtime: &Handle) -> Instant {
    if !is_single_threaded(runtime) {
        return std::time::Instant::now().into();
    }
    let _inside = runtime.enter();
    Instant::now()
}

/// Fails if the current runtime has no timers. Tokio says so only by a panic, whose message the error repeats.
pub(crate) fn new_timer(deadline: Instant) -> Result<Sleep> {
    catch_panic(|| Ok(tokio::time::sleep_until(deadline))).map_err(|cause| {
        Error::caused_by(ErrorKind::RuntimeUnavailable, "cannot set a timer for a deadline", cause)
    })
}

/// Sleeps for ever if the current runtime has no timers.
pub(crate) async fn sleep_if_possible(time: Duration) {
    match new_timer(Instant::now() + time) {
        Ok(timer) => timer.await,
        Err(_) => std::future::pending().await,
    }
}

/// For whatever outlives its run. It keeps the runtime only if that has a clock of its own.
#[derive(Default)]
pub(crate) struct Clock(Option<Handle>);

impl Clock {
    pub(crate) fn of(runtime: &Handle) -> Self {
        Self(is_single_threaded(runtime).then(|| runtime.clone()))
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(|| std::time::Instant::now().into(), now_on)
    }
}
