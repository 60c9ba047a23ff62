//! The timer for a run's deadline.
//!
//! Setting a new timer takes the runtime's one timer lock twice, and wakes a sleeping worker if no other is set. Moving
//! one to a later time does neither. So an execution state keeps its last run's timer, still set, for the next.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, Sleep};

use crate::base::{catch_panic, is_single_threaded, new_timer};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Default)]
pub(super) struct SpareTimer(Arc<Mutex<Option<Pin<Box<Sleep>>>>>);

pub(super) struct Timer {
    sleep: Option<Pin<Box<Sleep>>>,
    /// Where it goes when it is dropped.
    home: Option<SpareTimer>,
}

impl Timer {
    /// It is on the clock of `runtime`, which need not be the caller's.
    pub(super) fn new(
        deadline: Instant,
        runtime: &Handle,
        spare: Option<&SpareTimer>,
    ) -> Result<Self> {
        // A timer that is left set would make a paused clock jump ahead.
        let home = spare.filter(|_| !is_single_threaded(runtime)).cloned();
        let sleep = match home.as_ref().and_then(|home| home.0.lock().take()) {
            Some(mut sleep) => {
                sleep.as_mut().reset(deadline);
                sleep
            }
            None => {
                let _inside = runtime.enter();
                Box::pin(new_timer(deadline)?)
            }
        };
        Ok(Self { sleep: Some(sleep), home })
    }

    /// Tokio panics if the runtime has stopped, and the error then repeats its message.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let polled =
            catch_panic(|| Ok(self.sleep.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx))));
        let unusable =
            |cause| Error::caused_by(ErrorKind::RuntimeUnavailable, "the deadline's timer", cause);
        polled.map_err(unusable)?.map(Ok)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            *home.0.lock() = self.sleep.take();
        }
    }
}
