//! Where one node's calls come to one device, and what is known of their cost there.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Attached;
use super::bookings::Backlog;
use super::costs::Costs;
use crate::admission::Lane;
use crate::error::error;
use crate::{Error, Priority, Result};

pub(crate) struct Desk {
    pub(crate) device: Arc<Attached>,
    /// The plan's share of the device's queue.
    pub(super) lane: Arc<Lane>,
    pub(crate) is_fallback: bool,
    pub(crate) foresight: Foresight,
    measured: Mutex<Measured>,
}

/// What is done with the time that calls take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Foresight {
    None,
    Measures,
    Refuses,
}

#[derive(Default)]
struct Measured {
    by_call: Costs,
    /// By the size of the run's inputs, which is all that is known before the node is ready.
    by_run: Costs,
}

/// How much work a call is, as `Call::size` counts it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub(crate) call: usize,
    pub(crate) run: usize,
}

impl Desk {
    pub(crate) fn new(
        device: Arc<Attached>,
        lane: Arc<Lane>,
        is_fallback: bool,
        foresight: Foresight,
    ) -> Self {
        Self { device, lane, is_fallback, foresight, measured: Mutex::default() }
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.device.health.fault().is_none()
    }

    /// A call that failed or was given up shows only that the work takes at least this long.
    pub(super) fn record(&self, size: Size, started: Instant, has_succeeded: bool) {
        let now = Instant::now();
        let took = now.saturating_duration_since(started);
        let mut measured = self.measured.lock();
        if has_succeeded || measured.by_call.typical(size.call).is_none_or(|usual| took >= usual) {
            measured.by_call.record(size.call, took, now);
            measured.by_run.record(size.run, took, now);
        }
    }

    pub(crate) fn at_most(&self, call_size: usize) -> Option<Duration> {
        self.measured.lock().by_call.at_most(call_size)
    }

    pub(crate) fn at_least(&self, call_size: usize, now: Instant) -> Duration {
        self.measured.lock().by_call.at_least(call_size, now)
    }

    pub(crate) fn at_least_in_run(&self, run_size: usize, now: Instant) -> Duration {
        self.measured.lock().by_run.at_least(run_size, now)
    }

    pub(super) fn typical(&self, call_size: usize, may_share: bool) -> Duration {
        let costs = &self.measured.lock().by_call;
        let cost = if may_share { costs.in_a_batch(call_size) } else { costs.typical(call_size) };
        cost.unwrap_or_default()
    }

    pub(super) fn lane_id(&self) -> usize {
        Arc::as_ptr(&self.lane).addr()
    }

    /// Whether a call that takes `cost` and joins the queue now can end within `left`.
    pub(crate) fn check_in_time(
        &self,
        cost: Duration,
        left: Duration,
        priority: Priority,
        now: Instant,
    ) -> Result<()> {
        if self.foresight != Foresight::Refuses {
            return Ok(());
        }
        if cost >= left {
            return Err(error!(
                DeadlineExceeded,
                "refused early: it takes about {cost:.1?}, and the deadline leaves it {left:.1?}"
            ));
        }
        let Backlog { wait, has_line } = self.device.backlog(self.lane_id(), priority, now);
        // Behind a line, small calls must leave as much room as large ones need. Otherwise they would
        // keep the line so long that no large call ever fits.
        let room = has_line.then(|| self.measured.lock().by_call.slowest(now).min(left / 4));
        if wait + cost.max(room.unwrap_or_default()) >= left {
            return Err(self.too_busy(left));
        }
        Ok(())
    }

    #[cold]
    pub(crate) fn too_busy(&self, left: Duration) -> Error {
        let device = &self.device.name;
        error!(Overloaded, "refused early: device {device:?} is too busy to finish in {left:.1?}")
    }
}
