//! What runs count into. A meter is found by name, so all versions of a plan share it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::facade::Facade;
use super::histogram::Counts;
use super::sharded::Sharded;
use super::{Histogram, series};
use crate::ErrorKind;

/// All plans whose first graph has one name, for as long as one of them exists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanMetrics {
    /// That name.
    pub name: String,
    /// Runs that gave their outputs.
    pub succeeded: u64,
    /// The others, refused ones included.
    pub failed: Vec<(ErrorKind, u64)>,
    /// Admitted runs whose work has not ended.
    pub running: usize,
    /// Runs that wait for admission.
    pub queued: usize,
    /// Seconds from the start of a successful run to its answer.
    pub time: Histogram,
    /// Seconds that runs waited for admission.
    pub admission: Histogram,
    /// By name.
    pub nodes: Vec<NodeMetrics>,
}

/// One node of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeMetrics {
    /// Its name.
    pub name: String,
    /// Seconds that runs waited for its device.
    pub waiting: Histogram,
    /// Seconds for each call. A batch is one.
    pub computing: Histogram,
    /// How many runs shared each call.
    pub batch_size: Histogram,
    /// Runs that failed here.
    pub failures: u64,
    /// Calls that several runs shared, and that failed. The halves of one count again if they fail too.
    pub failed_batches: u64,
}

/// The meters of those plans that exist.
#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<Arc<str>, Weak<PlanMeter>>>);

/// The meters of one version of a plan.
pub(super) struct Meters {
    pub(super) plan: Arc<PlanMeter>,
    pub(super) nodes: Vec<Arc<NodeMeter>>,
}

pub(super) struct PlanMeter {
    pub(super) name: Arc<str>,
    runs: Sharded<Runs>,
    failed: Mutex<Vec<(ErrorKind, u64, Facade)>>,
    succeeded: Facade,
    time: Facade,
    admission: Facade,
    nodes: Mutex<BTreeMap<Arc<str>, Weak<NodeMeter>>>,
}

#[derive(Default)]
struct Runs {
    time: Counts,
    admission: Counts,
}

#[derive(Default)]
struct Calls {
    waiting: Counts,
    computing: Counts,
    /// Only of calls that several runs shared. The rest follows from `computing`.
    batches: Counts,
    failures: u64,
    failed_batches: u64,
}

pub(super) struct NodeMeter {
    calls: Sharded<Calls>,
    waiting: Facade,
    computing: Facade,
    batch_size: Facade,
    failures: Facade,
    failed_batches: Facade,
}

impl Registry {
    pub(super) fn meters(&self, name: &Arc<str>, nodes: &[Arc<str>]) -> Meters {
        let mut plans = self.0.lock();
        plans.retain(|_, meter| meter.strong_count() > 0);
        let plan = find(&mut plans, name, || PlanMeter::new(name));
        let mut known = plan.nodes.lock();
        known.retain(|_, meter| meter.strong_count() > 0);
        let meter = |node| find(&mut known, node, || NodeMeter::new(name, node));
        let nodes = nodes.iter().map(meter).collect();
        drop(known);
        Meters { plan, nodes }
    }

    pub(crate) fn read(&self) -> Vec<PlanMetrics> {
        self.0.lock().values().filter_map(Weak::upgrade).map(|meter| meter.read()).collect()
    }
}

fn find<T>(
    known: &mut BTreeMap<Arc<str>, Weak<T>>,
    name: &Arc<str>,
    make: impl FnOnce() -> T,
) -> Arc<T> {
    let meter = known.get(name).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(make()));
    known.insert(name.clone(), Arc::downgrade(&meter));
    meter
}

fn outcome_facade(plan: &str, error: Option<ErrorKind>) -> Facade {
    Facade::new(&series::RUNS, &[("plan", plan), ("outcome", &series::outcome(error))])
}

impl PlanMeter {
    fn new(name: &Arc<str>) -> Self {
        let facade = |series| Facade::new(series, &[("plan", name)]);
        Self {
            name: name.clone(),
            runs: Sharded::default(),
            failed: Mutex::default(),
            succeeded: outcome_facade(name, None),
            time: facade(&series::RUN_TIME),
            admission: facade(&series::ADMISSION),
            nodes: Mutex::default(),
        }
    }

    /// `admission` is how long the run waited for that, unless it was refused at once.
    pub(super) fn record_run(
        &self,
        error: Option<ErrorKind>,
        time: Duration,
        admission: Option<Duration>,
    ) {
        if let Some(admission) = admission {
            self.runs.local().admission.record_time(admission);
            self.admission.record(admission.as_secs_f64());
        }
        let Some(kind) = error else {
            self.runs.local().time.record_time(time);
            self.time.record(time.as_secs_f64());
            return self.succeeded.record(1.0);
        };
        let mut failed = self.failed.lock();
        let (_, count, facade) = match failed.iter().position(|(known, ..)| *known == kind) {
            Some(index) => &mut failed[index],
            None => failed.push_mut((kind, 0, outcome_facade(&self.name, error))),
        };
        *count += 1;
        facade.record(1.0);
    }

    fn read(&self) -> PlanMetrics {
        let mut sum = Runs::default();
        for shard in self.runs.all() {
            sum.time.add(&shard.time);
            sum.admission.add(&shard.admission);
        }
        let time = Histogram::of_times(sum.time);
        PlanMetrics {
            name: self.name.to_string(),
            succeeded: time.count(),
            failed: self.failed.lock().iter().map(|&(kind, count, _)| (kind, count)).collect(),
            running: 0,
            queued: 0,
            time,
            admission: Histogram::of_times(sum.admission),
            nodes: self
                .nodes
                .lock()
                .iter()
                .filter_map(|(name, it)| Some(it.upgrade()?.read(name)))
                .collect(),
        }
    }
}

impl NodeMeter {
    fn new(plan: &str, node: &str) -> Self {
        let facade = |series| Facade::new(series, &[("plan", plan), ("node", node)]);
        Self {
            calls: Sharded::default(),
            waiting: facade(&series::WAITING),
            computing: facade(&series::COMPUTING),
            batch_size: facade(&series::BATCH_SIZE),
            failures: facade(&series::FAILURES),
            failed_batches: facade(&series::FAILED_BATCHES),
        }
    }

    pub(super) fn record_wait(&self, time: Duration) {
        self.calls.local().waiting.record_time(time);
        self.waiting.record(time.as_secs_f64());
    }

    #[inline]
    pub(super) fn record_call(&self, members: usize, time: Duration) {
        let mut calls = self.calls.local();
        calls.computing.record_time(time);
        if members > 1 {
            calls.batches.record(members as u64, 1);
        }
        drop(calls);
        self.computing.record(time.as_secs_f64());
        self.batch_size.record(members as f64);
    }

    pub(super) fn count_failure(&self) {
        self.calls.local().failures += 1;
        self.failures.record(1.0);
    }

    pub(super) fn count_failed_batch(&self) {
        self.calls.local().failed_batches += 1;
        self.failed_batches.record(1.0);
    }

    fn read(&self, name: &str) -> NodeMetrics {
        let mut sum = Calls::default();
        for shard in self.calls.all() {
            sum.waiting.add(&shard.waiting);
            sum.computing.add(&shard.computing);
            sum.batches.add(&shard.batches);
            sum.failures += shard.failures;
            sum.failed_batches += shard.failed_batches;
        }
        sum.batches.record(1, sum.computing.count() - sum.batches.count());
        NodeMetrics {
            name: name.into(),
            waiting: Histogram::of_times(sum.waiting),
            computing: Histogram::of_times(sum.computing),
            batch_size: Histogram::of_sizes(sum.batches),
            failures: sum.failures,
            failed_batches: sum.failed_batches,
        }
    }
}
