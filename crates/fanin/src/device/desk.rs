//! Where one node's calls come to one device, and what is known of their cost there.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::Attached;
use super::bookings::Backlog;
use super::costs::{Costs, Overruns, SHELF_LIFE};
use crate::admission::Lane;
use crate::error::error;
use crate::{Call, Error, Priority, Result};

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
    /// One member's part of a call that several shared, by the member's size.
    by_member: Costs,
    overruns: Overruns,
    running: usize,
    last_end: Option<Instant>,
}

/// How much work a call is, as `Call::size` counts it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub(crate) call: usize,
    run: usize,
    /// Of its first member, and of all of them, before padding.
    member: (usize, usize),
}

impl Size {
    pub(crate) fn of(call: &Call) -> Self {
        let members = call.members().iter().map(Call::size);
        let member = (call.members()[0].size(), members.sum());
        Self { call: call.size(), run: call.run_size(), member }
    }
}

/// The least that a call takes, and the time that it has.
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    pub(crate) cost: Duration,
    pub(crate) left: Duration,
    pub(crate) priority: Priority,
    pub(crate) now: Instant,
}

/// When a run's outlook is checked. The first check is the stricter, so that runs which are slow to
/// reach the device do not always find its last place taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Start,
    Device,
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

    /// A device that has stood idle may have recovered, and only a call can tell.
    fn measured(&self, now: Instant) -> MutexGuard<'_, Measured> {
        let mut measured = self.measured.lock();
        let is_old = |end| now.saturating_duration_since(end) > SHELF_LIFE;
        if measured.running == 0 && measured.last_end.is_some_and(is_old) {
            *measured = Measured::default();
        }
        measured
    }

    /// To be followed by one `record`.
    pub(super) fn note_start(&self, now: Instant) {
        self.measured(now).running += 1;
    }

    /// A call that failed or was given up shows only that the work takes at least this long.
    pub(super) fn record(&self, size: Size, started: Instant, has_succeeded: bool) {
        let now = Instant::now();
        let took = now.saturating_duration_since(started);
        let mut measured = self.measured.lock();
        measured.running -= 1;
        measured.last_end = Some(now);
        let usual = measured.by_call.typical(size.call, now);
        if has_succeeded || usual.is_none_or(|usual| took >= usual) {
            measured.by_call.record(size.call, took, now);
            measured.by_run.record(size.run, took, now);
            let (member, all) = size.member;
            let part = took.mul_f64((member as f64 + 1.0) / (all as f64 + 1.0));
            measured.by_member.record(member, part, now);
        }
    }

    pub(super) fn record_wait(&self, due: Instant, now: Instant) {
        self.measured.lock().overruns.record(now.saturating_duration_since(due), now);
    }

    pub(crate) fn at_most(&self, call_size: usize) -> Option<Duration> {
        let now = Instant::now();
        self.measured(now).by_call.at_most(call_size, now)
    }

    pub(crate) fn at_least(&self, call_size: usize, now: Instant) -> Duration {
        self.measured(now).by_call.at_least(call_size, now)
    }

    pub(crate) fn at_least_in_run(&self, run_size: usize, now: Instant) -> Duration {
        self.measured(now).by_run.at_least(run_size, now)
    }

    pub(super) fn typical(&self, call_size: usize, may_share: bool) -> Duration {
        let now = Instant::now();
        let measured = self.measured(now);
        let costs = if may_share { &measured.by_member } else { &measured.by_call };
        costs.typical(call_size, now).unwrap_or_default()
    }

    pub(super) fn lane_id(&self) -> usize {
        Arc::as_ptr(&self.lane).addr()
    }

    /// Whether a call that joins the queue now can end in time. If there is a line, returns when its
    /// turn should come.
    pub(crate) fn check_in_time(&self, outlook: Outlook, stage: Stage) -> Result<Option<Instant>> {
        let Outlook { cost, left, priority, now } = outlook;
        if self.foresight != Foresight::Refuses {
            return Ok(None);
        }
        if cost >= left {
            return Err(error!(
                DeadlineExceeded,
                "refused early: it takes about {cost:.1?}, and the deadline leaves it {left:.1?}"
            ));
        }
        let Backlog { wait, has_line } = self.device.backlog(self.lane_id(), priority, now);
        let mut needed = cost;
        if has_line {
            let measured = self.measured.lock();
            // Small calls must leave as much room as large ones need. Otherwise they would keep the
            // line so long that no large call ever fits.
            needed = needed.max(measured.by_call.slowest(now).min(left / 4));
            if stage == Stage::Start {
                needed += measured.overruns.likely(now).min(wait);
            }
        }
        if wait + needed >= left {
            return Err(self.too_busy(left));
        }
        Ok(has_line.then(|| now + wait))
    }

    #[cold]
    pub(crate) fn too_busy(&self, left: Duration) -> Error {
        let device = &self.device.name;
        error!(Overloaded, "refused early: device {device:?} is too busy to finish in {left:.1?}")
    }
}
