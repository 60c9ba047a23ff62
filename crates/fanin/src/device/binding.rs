//! One node on one device, and what is known of its calls' cost there.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::AttachedDevice;
use super::bookings::{Backlog, Line};
use super::costs::{Costs, Overruns, SHELF_LIFE};
use super::queue::DeviceQueue;
use crate::base::error;
use crate::kernel::{RunParams, WorkSize};
use crate::limit::{Bounds, Quota};
use crate::{Call, Error, Priority, Result};

/// Timing an async closure that is quicker than this would cost more than it could tell.
const WORTH_TIMING: Duration = Duration::from_micros(50);

/// The first and the longest pause after a late load has failed.
const LOAD_PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(300)];

pub(crate) struct DeviceBinding {
    pub(crate) device: Arc<AttachedDevice>,
    /// The plan's share of the device's queue.
    pub(super) quota: Arc<Quota>,
    /// Made on first use.
    partial_batches: OnceLock<Box<[PartialBatches; 3]>>,
    pub(crate) is_fallback: bool,
    // These two flags are hints, so they need no ordering.
    is_timed: AtomicBool,
    refuses: AtomicBool,
    measured: Mutex<Measured>,
    inner_plans: Mutex<Vec<Weak<dyn InnerPlan>>>,
    /// The error of the latest late load, when it came, and how long it stands.
    failed_load: Mutex<Option<(Error, Instant, Duration)>>,
}

/// Where calls wait that would go in as a batch that is not full.
type PartialBatches = (DeviceQueue, Arc<Quota>);

/// What is done with the time that calls take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CostMode {
    Ignore,
    Measure,
    Refuse,
}

/// A plan that a kernel keeps in order to run it.
pub(crate) trait InnerPlan: Send + Sync {
    /// Why it cannot serve a run, if it cannot.
    fn fault(&self) -> Option<Error>;

    /// Whether it is the plan at this address, or has that inside. A plan inside itself would never be dropped.
    fn reaches(&self, plan: usize) -> bool;
}

#[derive(Default)]
struct Measured {
    by_call: Costs,
    /// By the size of the run's inputs, which is all that is known before the node is ready.
    by_run: Costs,
    /// One member's part of a call that others shared or could have, by the member's size.
    by_member: Costs,
    overruns: Overruns,
    running: usize,
    /// Its calls that are booked in the device's queue, waiting or running.
    booked: usize,
    last_end: Option<Instant>,
}

/// The sizes that a call's time is recorded under.
#[derive(Clone, Copy)]
pub(super) struct CallSizes {
    call: WorkSize,
    run: usize,
    /// Of its first member, and of all of them, before padding.
    member: (usize, usize),
    /// Whether it is a batch, or other calls waited that did not join it.
    could_be_shared: bool,
}

/// The time that a call has, and the least that it needs.
#[derive(Clone, Copy)]
pub(super) struct TimeBudget {
    pub(super) left: Duration,
    pub(super) cost: Duration,
    line: Line,
    now: Instant,
}

impl DeviceBinding {
    pub(crate) fn new(
        device: Arc<AttachedDevice>,
        quota: Arc<Quota>,
        is_fallback: bool,
        mode: CostMode,
    ) -> Self {
        Self {
            partial_batches: OnceLock::new(),
            device,
            quota,
            is_fallback,
            is_timed: (mode != CostMode::Ignore).into(),
            refuses: (mode == CostMode::Refuse).into(),
            measured: Mutex::default(),
            inner_plans: Mutex::default(),
            failed_load: Mutex::default(),
        }
    }

    /// `None` unless its device limits them. Each priority has its own, so that no call waits for one of a lower.
    pub(super) fn partial_batches(&self, priority: Priority) -> Option<&PartialBatches> {
        let (name, most) = (&self.device.name, self.device.partial_batches?);
        let make = |_| (DeviceQueue::new(name, most), Quota::new(Bounds::NONE, None).into());
        Some(
            &self.partial_batches.get_or_init(|| std::array::from_fn(make).into())
                [priority as usize],
        )
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.device.health.fault().is_none()
    }

    /// Why it cannot take calls: its device is lost, or has just failed to load the node.
    pub(crate) fn fault(&self) -> Option<Error> {
        let failed_load =
            || self.failed_load.lock().clone().filter(|(_, at, pause)| at.elapsed() < *pause);
        self.device.health.fault().or_else(|| Some(failed_load()?.0))
    }

    pub(super) fn note_failed_load(&self, error: Error) {
        let ([first, longest], mut failed) = (LOAD_PAUSES, self.failed_load.lock());
        let pause = failed.as_ref().map_or(first, |(.., pause)| longest.min(*pause * 2));
        *failed = Some((error, Instant::now(), pause));
    }

    /// Whether its calls run in their node's task at once, without a slot.
    pub(crate) fn is_inline(&self) -> bool {
        self.device.is_built_in && self.device.queue.is_none()
    }

    #[inline]
    pub(crate) fn is_timed(&self) -> bool {
        self.is_timed.load(Relaxed)
    }

    pub(crate) fn refuses(&self) -> bool {
        self.refuses.load(Relaxed)
    }

    /// The time of a whole graph includes its queues, so refusing is left to that graph's own nodes.
    pub(crate) fn add_inner_plan(&self, plan: Weak<dyn InnerPlan>) {
        self.refuses.store(false, Relaxed);
        self.inner_plans.lock().push(plan);
    }

    pub(crate) fn inner_plans(&self) -> impl Iterator<Item = Arc<dyn InnerPlan>> {
        let plans = self.inner_plans.lock().clone();
        plans.into_iter().filter_map(|plan| plan.upgrade())
    }

    /// For a call that is not timed and turns out to wait. If the result is dropped late, later calls are timed.
    pub(crate) fn untimed_wait(&self) -> UntimedWait<'_> {
        UntimedWait(self, Instant::now())
    }

    /// A device that has stood idle may have recovered, and only a call can tell.
    fn measured(&self, now: Instant) -> MutexGuard<'_, Measured> {
        let mut measured = self.measured.lock();
        let is_old = |end| now.saturating_duration_since(end) > SHELF_LIFE;
        if measured.running == 0 && measured.last_end.is_some_and(is_old) {
            *measured = Measured { booked: measured.booked, ..Measured::default() };
        }
        measured
    }

    /// What a call that joins the queue is sure to take. To be followed by one `unbook`.
    pub(super) fn book(&self, call: &Call, may_share: bool) -> Duration {
        let now = call.now();
        let mut measured = self.measured(now);
        measured.booked += 1;
        let costs = if may_share { &measured.by_member } else { &measured.by_call };
        costs.to_book(call.size(), now).unwrap_or_default()
    }

    pub(super) fn unbook(&self) {
        let measured = &mut *self.measured.lock();
        measured.booked -= 1;
        if measured.booked == 0 {
            measured.by_call.end_busy_period();
            measured.by_member.end_busy_period();
        }
    }

    /// Returns the call's sizes, and what it is sure to take. To be followed by one `record`.
    pub(super) fn note_start(&self, call: &Call, now: Instant) -> (CallSizes, Duration) {
        let (members, size) = (call.members(), call.work_size());
        let run = members.iter().map(|member| member.params().size).sum();
        let member = (members[0].size(), members.iter().map(Call::size).sum());
        let mut measured = self.measured(now);
        measured.running += 1;
        let could_be_shared = members.len() > 1 || measured.booked > measured.running;
        let cost = measured.by_call.to_book(size.size, now).unwrap_or_default();
        (CallSizes { call: size, run, member, could_be_shared }, cost)
    }

    /// A call that failed or was given up shows only that the work takes at least this long.
    pub(super) fn record(
        &self,
        sizes: CallSizes,
        took: Duration,
        has_succeeded: bool,
        now: Instant,
    ) {
        let CallSizes { call, run, member: (member, all), could_be_shared } = sizes;
        let measured = &mut *self.measured.lock();
        measured.running -= 1;
        measured.last_end = Some(now);
        if has_succeeded
            || measured.by_call.typical(call.size, now).is_none_or(|usual| took >= usual)
        {
            let part = took.mul_f64((member as f64 + 1.0) / (all as f64 + 1.0));
            measured.by_call.record(call, took, now);
            measured.by_run.record(WorkSize { size: run, ..call }, took, now);
            if could_be_shared {
                measured.by_member.record(WorkSize { size: member, ..call }, part, now);
            }
        }
        if has_succeeded && took < WORTH_TIMING && self.is_inline() {
            self.is_timed.store(false, Relaxed);
        }
    }

    pub(super) fn record_wait(&self, due: Instant, now: Instant) {
        self.measured.lock().overruns.record(now.saturating_duration_since(due), now);
    }

    /// Asks the costs, unless they are out of use.
    fn estimate(
        &self,
        now: Instant,
        ask: impl FnOnce(&Measured) -> Option<Duration>,
    ) -> Option<Duration> {
        self.is_timed().then(|| ask(&self.measured(now)))?
    }

    pub(crate) fn at_most(&self, call_size: usize, now: Instant) -> Option<Duration> {
        self.estimate(now, |measured| measured.by_call.at_most(call_size, now))
    }

    pub(crate) fn at_least(&self, call_size: usize, now: Instant) -> Duration {
        self.estimate(now, |measured| measured.by_call.at_least(call_size, now)).unwrap_or_default()
    }

    pub(crate) fn at_least_in_run(&self, run_size: usize, now: Instant) -> Duration {
        self.estimate(now, |measured| measured.by_run.at_least(run_size, now)).unwrap_or_default()
    }

    pub(super) fn line(&self, run: &RunParams, priority: Priority) -> Line {
        Line { plan: Arc::as_ptr(&self.quota).addr(), tenant: run.share().tenant, priority }
    }

    /// `None` unless the call may be refused.
    pub(super) fn time_budget(&self, call: &Call) -> Option<TimeBudget> {
        let may_refuse = self.refuses() && self.is_timed() && call.may_be_refused();
        let (deadline, now) = (may_refuse.then(|| call.wanted_until())??, call.now());
        let cost = self.estimate(now, |measured| measured.by_call.proven(call.work_size(), now));
        let (left, line) = (
            deadline.saturating_duration_since(now),
            self.line(call.params(), call.priority_in_queue()),
        );
        Some(TimeBudget { left, cost: cost.unwrap_or_default(), line, now })
    }

    /// Refuses a call that could not end in time if it joined the queue now. If others wait, returns when its turn
    /// should come.
    pub(super) fn check_call(&self, call: &Call) -> Result<Option<Instant>> {
        match self.time_budget(call) {
            Some(TimeBudget { cost, left, .. }) if !cost.is_zero() && cost >= left => Err(error!(
                DeadlineExceeded,
                "refused early: it takes about {cost:.1?}, and the deadline leaves it {left:.1?}"
            )),
            Some(budget) => self.check_queue(budget, |_| call.time_after().min(budget.left / 4)),
            None => Ok(None),
        }
    }

    /// Refuses a run that has just come, if the queue here is too long for it. The size of its call is only a guess,
    /// so that counts for little. Waits may overrun, and allowing for that now keeps runs that are slow to get here
    /// from always finding the last place taken.
    pub(crate) fn check_run(&self, run: &RunParams, left: Duration, now: Instant) -> Result<()> {
        let (cost, line) =
            (self.at_least_in_run(run.size, now).min(left / 4), self.line(run, run.priority));
        let margin = |wait| self.measured.lock().overruns.likely(now).min(wait);
        self.check_queue(TimeBudget { left, cost, line, now }, margin).map(drop)
    }

    /// `margin` is asked, with the wait, only if others wait.
    fn check_queue(
        &self,
        budget: TimeBudget,
        margin: impl FnOnce(Duration) -> Duration,
    ) -> Result<Option<Instant>> {
        let TimeBudget { left, mut cost, line, now } = budget;
        let Some(queue) = &self.device.queue else { return Ok(None) };
        let Backlog { wait, has_queue } = queue.bookings.lock().ahead_of(line, queue.slots, now);
        if has_queue && !wait.is_zero() {
            // Small calls must leave as much room as large ones need. Otherwise they would keep the queue so long
            // that no large call ever fits.
            let slowest = self.measured.lock().by_call.slowest(now);
            cost = cost.max(slowest.min(left / 4)) + margin(wait);
        }
        if !wait.is_zero() && wait + cost >= left {
            return Err(self.too_busy(left));
        }
        Ok(has_queue.then(|| now + wait))
    }

    #[cold]
    pub(super) fn too_busy(&self, left: Duration) -> Error {
        let device = &self.device.name;
        error!(Overloaded, "refused early: device {device:?} is too busy to finish in {left:.1?}")
    }
}

pub(crate) struct UntimedWait<'a>(&'a DeviceBinding, Instant);

impl Drop for UntimedWait<'_> {
    fn drop(&mut self) {
        if self.1.elapsed() >= WORTH_TIMING {
            self.0.is_timed.store(true, Relaxed);
        }
    }
}
