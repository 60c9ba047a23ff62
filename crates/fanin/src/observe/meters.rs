//! What runs count into. A meter is found by name, so all versions of a plan share it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::custom::{CustomMeter, Reading};
use super::facade::Facade;
use super::histogram::Counts;
use super::sharded::Sharded;
use super::{Counter, Histogram, Series, series};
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
    /// Failures that did not fail their run, as the node is [optional](crate::graph::NodeBuilder::optional) or in a
    /// [race](crate::GraphBuilder::first_ok).
    pub tolerated_failures: u64,
    /// Second attempts that its [hedge](crate::Hedge) has started.
    pub hedges: u64,
    /// Calls that got a result from its cache, or shared a call in flight.
    pub cache_hits: u64,
    /// Calls that passed its cache and went to the kernel.
    pub cache_misses: u64,
    /// Items that it has [emitted](crate::Emitter) to callers.
    pub emitted_items: u64,
    /// Items that it was given, if it is a [map](crate::GraphBuilder::map).
    pub mapped_items: u64,
    pub(crate) custom: Vec<(&'static Series, Reading)>,
}

impl NodeMetrics {
    /// What its kernel has [recorded](crate::Call::record) in the series of this name, if anything.
    pub fn reading(&self, series: &str) -> Option<&Reading> {
        self.custom.iter().find(|(own, _)| own.name == series).map(|(_, reading)| reading)
    }

    pub(crate) fn count(&self, counter: Counter) -> u64 {
        match counter {
            Counter::Failure => self.failures,
            Counter::FailedBatch => self.failed_batches,
            Counter::ToleratedFailure => self.tolerated_failures,
            Counter::Hedge => self.hedges,
            Counter::CacheHit => self.cache_hits,
            Counter::CacheMiss => self.cache_misses,
            Counter::Emitted => self.emitted_items,
            Counter::Mapped => self.mapped_items,
        }
    }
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
    counts: [u64; Counter::ALL.len()],
}

pub(super) struct NodeMeter {
    calls: Sharded<Calls>,
    waiting: Facade,
    computing: Facade,
    batch_size: Facade,
    counters: [OnceLock<Facade>; Counter::ALL.len()],
    custom: Mutex<Vec<CustomMeter>>,
    /// The names of its plan and of the node.
    labels: [Arc<str>; 2],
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

fn node_facade(series: &Series, [plan, node]: &[Arc<str>; 2]) -> Facade {
    Facade::new(series, &[("plan", plan), ("node", node)])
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
    fn new(plan: &Arc<str>, node: &Arc<str>) -> Self {
        let labels = [plan.clone(), node.clone()];
        let counter = |counter: Counter| match counter.is_always_reported() {
            true => node_facade(counter.series(), &labels).into(),
            false => OnceLock::new(),
        };
        Self {
            calls: Sharded::default(),
            waiting: node_facade(&series::WAITING, &labels),
            computing: node_facade(&series::COMPUTING, &labels),
            batch_size: node_facade(&series::BATCH_SIZE, &labels),
            counters: Counter::ALL.map(counter),
            custom: Mutex::default(),
            labels,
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

    pub(super) fn count(&self, counter: Counter, count: u64) {
        self.calls.local().counts[counter as usize] += count;
        let facade = || node_facade(counter.series(), &self.labels);
        self.counters[counter as usize].get_or_init(facade).record(count as f64);
    }

    pub(super) fn record_custom(&self, series: &'static Series, value: u64) {
        let mut all = self.custom.lock();
        match all.iter().position(|meter| meter.series.name == series.name) {
            Some(index) => &mut all[index],
            None => all.push_mut(CustomMeter::new(series, node_facade(series, &self.labels))),
        }
        .record(value);
    }

    fn read(&self, name: &str) -> NodeMetrics {
        let mut sum = Calls::default();
        for shard in self.calls.all() {
            sum.waiting.add(&shard.waiting);
            sum.computing.add(&shard.computing);
            sum.batches.add(&shard.batches);
            sum.counts.iter_mut().zip(shard.counts).for_each(|(sum, count)| *sum += count);
        }
        sum.batches.record(1, sum.computing.count() - sum.batches.count());
        let count = |counter: Counter| sum.counts[counter as usize];
        NodeMetrics {
            name: name.into(),
            waiting: Histogram::of_times(sum.waiting),
            computing: Histogram::of_times(sum.computing),
            batch_size: Histogram::of_sizes(sum.batches),
            failures: count(Counter::Failure),
            failed_batches: count(Counter::FailedBatch),
            tolerated_failures: count(Counter::ToleratedFailure),
            hedges: count(Counter::Hedge),
            cache_hits: count(Counter::CacheHit),
            cache_misses: count(Counter::CacheMiss),
            emitted_items: count(Counter::Emitted),
            mapped_items: count(Counter::Mapped),
            custom: self.custom.lock().iter().map(|it| (it.series, it.read())).collect(),
        }
    }
}
