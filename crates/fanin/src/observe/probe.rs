//! Times one run, for its traces and its plan's meters. A run that has neither has no probe.
//!
//! Meters take plain numbers. An [`Event`] is made only if a trace wants it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::meters::{Meters, NodeMeter};
use super::trace::{Event, Phase, Trace};
use super::{Counter, Registry, Series};
use crate::base::{Clock, NodeId};
use crate::{ErrorKind, RunId};

/// The wait for admission of a run that has not left the queue, or was refused before it.
const NOT_ADMITTED: u64 = u64::MAX;

/// The names in one version of a plan, and its meters if the executor measures.
// Aligned, to keep the reference count, which every run writes, off the lines that every node reads.
#[repr(align(128))]
pub(crate) struct PlanObserver {
    graph: Arc<str>,
    nodes: Vec<Arc<str>>,
    meters: Option<Meters>,
}

impl PlanObserver {
    /// A later version counts under the name of the first.
    pub(crate) fn new(
        graph: Arc<str>,
        nodes: Vec<Arc<str>>,
        registry: Option<&Registry>,
        previous: Option<&Self>,
    ) -> Self {
        let name = previous.and_then(Self::meter_name).unwrap_or(&graph);
        Self { meters: registry.map(|registry| registry.meters(name, &nodes)), graph, nodes }
    }

    /// The name that the plan counts under, if it is measured.
    pub(crate) fn meter_name(&self) -> Option<&Arc<str>> {
        self.meters.as_ref().map(|meters| &meters.plan.name)
    }
}

pub(crate) struct Probe {
    plan: Arc<PlanObserver>,
    pub(crate) traces: Vec<Trace>,
    run_id: RunId,
    tenant: Option<Arc<str>>,
    /// Unlike its id, no other traced run has it.
    serial: u64,
    pub(super) clock: Clock,
    pub(crate) started: Instant,
    /// In nanoseconds.
    admission: AtomicU64,
    waits: Mutex<Waits>,
}

/// Mostly only one node waits at a time, which then needs no map.
#[derive(Default)]
struct Waits {
    latest: Option<(NodeId, Wait)>,
    others: BTreeMap<NodeId, Wait>,
}

/// A node that is ready, and in no device.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub(super) since: Instant,
    /// Otherwise it follows a call, and is a wait only if another call comes.
    pub(super) is_first: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum NodeOutcome {
    Replied,
    Skipped,
    Failed(ErrorKind),
    /// It has failed, and its run goes on.
    Tolerated(ErrorKind),
}

impl Probe {
    pub(crate) fn start(
        plan: &Arc<PlanObserver>,
        run_id: RunId,
        tenant: Option<&Arc<str>>,
        given: Vec<Trace>,
        clock: Clock,
    ) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let mut traces = Vec::<Trace>::new();
        for trace in given {
            if !traces.iter().any(|known| known.is(&trace)) {
                traces.push(trace);
            }
        }
        Arc::new(Self {
            plan: plan.clone(),
            serial: if traces.is_empty() { 0 } else { SERIALS.fetch_add(1, Relaxed) },
            tenant: tenant.filter(|_| !traces.is_empty()).cloned(),
            traces,
            run_id,
            started: clock.now(),
            clock,
            admission: NOT_ADMITTED.into(),
            waits: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn admitted_at_once(&self) {
        self.admission.store(0, Relaxed);
        self.record(Phase::Admission, None, self.started, |_| {});
    }

    /// Ends the wait for admission, if it has not ended.
    pub(crate) fn left_queue(&self) {
        let waited = self.clock.now() - self.started;
        let nanos = waited.as_nanos() as u64;
        if self.admission.compare_exchange(NOT_ADMITTED, nanos, Relaxed, Relaxed).is_ok() {
            self.record(Phase::Admission, None, self.started, |event| event.duration = waited);
        }
    }

    /// Called once, before the caller hears.
    pub(crate) fn answered(&self, error: Option<ErrorKind>, now: Option<Instant>) {
        let time = now.unwrap_or_else(|| self.clock.now()) - self.started;
        if let Some(meters) = &self.plan.meters {
            let admission = Some(self.admission.load(Relaxed)).filter(|&it| it != NOT_ADMITTED);
            meters.plan.record_run(error, time, admission.map(Duration::from_nanos));
        }
        self.record(Phase::Run, None, self.started, |event| {
            (event.duration, event.error) = (time, error)
        });
    }

    /// The node's next call goes through a device's queue.
    pub(crate) fn node_waits(&self, node: NodeId, since: Instant) {
        self.begin_wait(node, Wait { since, is_first: true });
    }

    /// A call that ran in its node's own task, on the device called `place`, has ended.
    #[inline]
    pub(crate) fn inline_call_ended(&self, node: NodeId, place: &str, start: Instant) {
        let time = self.clock.now() - start;
        if let Some(meter) = self.meter(node) {
            meter.record_call(1, time);
        }
        self.record(Phase::Compute, Some(node), start, |event| {
            (event.duration, event.place) = (time, Some(place.into()))
        });
    }

    /// `parents` are the nodes that it waited for. A skipped node has an event too, which links its children to them.
    #[inline]
    pub(crate) fn node_ended(
        &self,
        node: NodeId,
        start: Instant,
        outcome: NodeOutcome,
        parents: impl FnOnce() -> Vec<NodeId>,
    ) {
        let mut error = None;
        if let NodeOutcome::Failed(kind) | NodeOutcome::Tolerated(kind) = outcome {
            error = Some(kind);
            if let Some(wait) = self.end_wait(node).filter(|wait| wait.is_first) {
                self.record_wait(node, wait, self.clock.now(), None);
            }
            match outcome {
                NodeOutcome::Tolerated(_) => self.count(node, Counter::ToleratedFailure, 1),
                _ if kind == ErrorKind::Cancelled => {}
                _ => self.count(node, Counter::Failure, 1),
            }
        }
        self.record(Phase::Node, Some(node), start, |event| {
            (event.duration, event.error) = (self.clock.now() - start, error);
            event.is_skipped = matches!(outcome, NodeOutcome::Skipped);
            let mut parents = parents();
            parents.sort_unstable();
            parents.dedup();
            event.parents = parents.into_iter().map(|it| self.plan.nodes[it].clone()).collect();
        });
    }

    /// The wait that began when the node's last call ended is none, since no other call comes.
    pub(crate) fn node_replied(&self, node: NodeId) {
        self.end_wait(node);
    }

    pub(crate) fn count(&self, node: NodeId, counter: Counter, count: u64) {
        if let Some(meter) = self.meter(node) {
            meter.count(counter, count);
        }
        if let Some(mark) = counter.mark().filter(|_| !self.traces.is_empty()) {
            self.record(Phase::Mark, Some(node), self.clock.now(), |event| {
                event.name = mark.into()
            });
        }
    }

    pub(crate) fn record_custom(&self, node: NodeId, series: &'static Series, value: u64) {
        if let Some(meter) = self.meter(node) {
            meter.record_custom(series, value);
        }
    }

    #[inline]
    pub(super) fn meter(&self, node: NodeId) -> Option<&NodeMeter> {
        self.plan.meters.as_ref().map(|meters| &*meters.nodes[node])
    }

    pub(super) fn begin_wait(&self, node: NodeId, wait: Wait) {
        let waits = &mut *self.waits.lock();
        waits.others.remove(&node);
        waits.others.extend(waits.latest.replace((node, wait)).filter(|&(other, _)| other != node));
    }

    pub(super) fn end_wait(&self, node: NodeId) -> Option<Wait> {
        let waits = &mut *self.waits.lock();
        waits
            .latest
            .take_if(|(latest, _)| *latest == node)
            .map(|(_, wait)| wait)
            .or_else(|| waits.others.remove(&node))
    }

    pub(super) fn record_wait(
        &self,
        node: NodeId,
        wait: Wait,
        end: Instant,
        device: Option<&Arc<str>>,
    ) {
        let time = end - wait.since;
        if let Some(meter) = self.meter(node) {
            meter.record_wait(time);
        }
        self.record(Phase::Wait, Some(node), wait.since, |event| {
            (event.duration, event.place) = (time, device.cloned());
        });
    }

    /// The traces that take events of `phase`.
    #[inline]
    pub(super) fn takers(&self, phase: Phase) -> impl Iterator<Item = &Trace> {
        self.traces.iter().filter(move |trace| trace.takes(phase))
    }

    /// Gives an event, which `complete` fills in, to the traces that take it.
    #[inline]
    fn record(
        &self,
        phase: Phase,
        node: Option<NodeId>,
        start: Instant,
        complete: impl FnOnce(&mut Event),
    ) {
        if self.takers(phase).next().is_some() {
            let mut event = self.event(phase, node, start);
            complete(&mut event);
            self.takers(phase).for_each(|trace| trace.push(event.clone()));
        }
    }

    /// An event of no duration.
    #[cold]
    pub(super) fn event(&self, phase: Phase, node: Option<NodeId>, start: Instant) -> Event {
        let node = node.map(|node| self.plan.nodes[node].clone());
        Event {
            phase,
            name: node.clone().unwrap_or_else(|| self.plan.graph.clone()),
            graph: self.plan.graph.clone(),
            run_id: self.run_id,
            tenant: self.tenant.clone(),
            node,
            place: None,
            start,
            duration: Duration::ZERO,
            members: 1,
            error: None,
            is_skipped: false,
            serial: self.serial,
            parents: Vec::new(),
        }
    }
}
