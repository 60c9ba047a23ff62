//! What runs count into. A meter is found by name, so all versions of a plan share it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::facade::Facade;
use super::series::{self, Series};
use super::{Histogram, NodeMetrics, PlanMetrics};
use crate::{ErrorKind, Graph};

/// The meters of those plans that exist.
#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<Arc<str>, Weak<PlanMeter>>>);

/// The meters of one version of a plan.
pub(crate) struct Meters {
    pub(crate) plan: Arc<PlanMeter>,
    pub(crate) nodes: Vec<Arc<NodeMeter>>,
}

pub(crate) struct PlanMeter {
    pub(crate) name: Arc<str>,
    outcomes: Mutex<Vec<(Option<ErrorKind>, u64, Facade)>>,
    time: Instrument,
    pub(crate) admission: Instrument,
    nodes: Mutex<BTreeMap<Arc<str>, Weak<NodeMeter>>>,
}

pub(crate) struct NodeMeter {
    pub(crate) waiting: Instrument,
    pub(crate) computing: Instrument,
    pub(crate) batch_size: Instrument,
    failures: (AtomicU64, Facade),
}

pub(crate) struct Instrument(Mutex<Histogram>, Facade);

impl Registry {
    /// A later version counts under the name of the first.
    pub(crate) fn meters(&self, graph: &Graph, previous: Option<&Meters>) -> Meters {
        let name = previous.map_or(&graph.names().graph, |meters| &meters.plan.name);
        let mut plans = self.0.lock();
        plans.retain(|_, meter| meter.strong_count() > 0);
        let plan = find(&mut plans, name, || PlanMeter::new(name));
        let mut known = plan.nodes.lock();
        known.retain(|_, meter| meter.strong_count() > 0);
        let nodes = graph.nodes().iter().map(|node| &node.name);
        let nodes =
            nodes.map(|node| find(&mut known, node, || NodeMeter::new(name, node))).collect();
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

impl PlanMeter {
    fn new(name: &Arc<str>) -> Self {
        let instrument = |series| Instrument::new(series, &[("plan", name)]);
        let meter = Self {
            name: name.clone(),
            outcomes: Mutex::default(),
            time: instrument(&series::RUN_TIME),
            admission: instrument(&series::ADMISSION),
            nodes: Mutex::default(),
        };
        meter.outcomes.lock().push(meter.outcome(None));
        meter
    }

    fn outcome(&self, error: Option<ErrorKind>) -> (Option<ErrorKind>, u64, Facade) {
        let labels = [("plan", &*self.name), ("outcome", &series::outcome(error))];
        (error, 0, Facade::new(&series::RUNS, &labels))
    }

    pub(crate) fn count(&self, error: Option<ErrorKind>, time: Duration) {
        let mut outcomes = self.outcomes.lock();
        let (_, count, facade) = match outcomes.iter().position(|(known, ..)| *known == error) {
            Some(index) => &mut outcomes[index],
            None => outcomes.push_mut(self.outcome(error)),
        };
        *count += 1;
        facade.record(1.0);
        if error.is_none() {
            self.time.record_time(time);
        }
    }

    fn read(&self) -> PlanMetrics {
        let (outcomes, nodes) = (self.outcomes.lock(), self.nodes.lock());
        let nodes = nodes.iter().filter_map(|(name, meter)| Some(meter.upgrade()?.read(name)));
        PlanMetrics {
            name: self.name.to_string(),
            succeeded: outcomes[0].1,
            failed: outcomes
                .iter()
                .filter_map(|&(error, count, _)| Some((error?, count)))
                .collect(),
            running: 0,
            queued: 0,
            time: self.time.read(),
            admission: self.admission.read(),
            nodes: nodes.collect(),
        }
    }
}

impl NodeMeter {
    fn new(plan: &str, node: &str) -> Self {
        let labels = [("plan", plan), ("node", node)];
        Self {
            waiting: Instrument::new(&series::WAITING, &labels),
            computing: Instrument::new(&series::COMPUTING, &labels),
            batch_size: Instrument::new(&series::BATCH_SIZE, &labels),
            failures: (0.into(), Facade::new(&series::FAILURES, &labels)),
        }
    }

    pub(crate) fn count_failure(&self) {
        self.failures.0.fetch_add(1, Relaxed);
        self.failures.1.record(1.0);
    }

    fn read(&self, name: &str) -> NodeMetrics {
        NodeMetrics {
            name: name.into(),
            waiting: self.waiting.read(),
            computing: self.computing.read(),
            batch_size: self.batch_size.read(),
            failures: self.failures.0.load(Relaxed),
        }
    }
}

impl Instrument {
    fn new(series: &Series, labels: &[(&'static str, &str)]) -> Self {
        let per_unit = if series.kind == series::Kind::Seconds { 1e9 } else { 1.0 };
        Self(Histogram::new(per_unit).into(), Facade::new(series, labels))
    }

    pub(crate) fn record(&self, value: u64) {
        let mut histogram = self.0.lock();
        histogram.record(value);
        self.1.record(value as f64 / histogram.per_unit);
    }

    pub(crate) fn record_time(&self, time: Duration) {
        self.record(time.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    fn read(&self) -> Histogram {
        self.0.lock().clone()
    }
}
