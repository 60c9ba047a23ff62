//! Times one run, for its traces and its plan's metrics. A run that has neither has no probe.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::Loaded;
use crate::graph::NodeId;
use crate::metrics::PlanMeter;
use crate::trace::{Event, Phase, Trace};
use crate::{ErrorKind, Request, RunId};

pub(crate) struct Probe {
    pub(super) traces: Vec<Trace>,
    meter: Option<Arc<PlanMeter>>,
    /// The run's own event, from which the others are made.
    run: Event,
    clock: Option<Handle>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_left_the_line: bool,
    waits: HashMap<NodeId, Wait>,
}

/// A node that is ready and in no device.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub(super) since: Instant,
    /// Otherwise it follows a call, and is a wait only if another call comes.
    pub(super) is_first: bool,
}

impl Probe {
    #[inline]
    pub(super) fn start(plan: &Loaded, id: RunId, request: &Request) -> Option<Arc<Self>> {
        let is_observed = !request.traces.is_empty()
            || plan.meters.is_some()
            || plan.executor.periods.is_any_open();
        is_observed.then(|| Self::new(plan, id, request))
    }

    #[cold]
    fn new(plan: &Loaded, run_id: RunId, request: &Request) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let mut traces = Vec::<Trace>::new();
        for trace in request.traces.iter().cloned().chain(plan.executor.periods.traces()) {
            if !traces.iter().any(|known| known.is(&trace)) {
                traces.push(trace);
            }
        }
        let clock = plan.executor.runtime.clone().or_else(|| Handle::try_current().ok());
        let graph = &plan.graph.names().graph;
        let run = Event {
            phase: Phase::Run,
            name: graph.clone(),
            graph: graph.clone(),
            run_id,
            node: None,
            place: None,
            start: now(clock.as_ref()),
            duration: Default::default(),
            members: 1,
            error: None,
            is_skipped: false,
            serial: SERIALS.fetch_add(1, Relaxed),
            parents: Vec::new(),
        };
        let meter = plan.meters.as_ref().map(|meters| meters.plan.clone());
        Arc::new(Self { traces, meter, run, clock, state: Mutex::default() })
    }

    pub(super) fn now(&self) -> Instant {
        now(self.clock.as_ref())
    }

    /// Ends the wait for admission, once.
    #[cold]
    pub(super) fn leave_the_line(&self) {
        if !std::mem::replace(&mut self.state.lock().has_left_the_line, true) {
            let duration = self.now() - self.run.start;
            self.meter.iter().for_each(|meter| meter.admission.record_time(duration));
            self.record(&Event { phase: Phase::Admission, duration, ..self.run.clone() });
        }
    }

    /// Called once, before the caller hears.
    #[cold]
    pub(super) fn answer(&self, error: Option<ErrorKind>) {
        let duration = self.now() - self.run.start;
        self.meter.iter().for_each(|meter| meter.count(error, duration));
        self.record(&Event { duration, error, ..self.run.clone() });
    }

    /// An event of this run that starts now.
    pub(super) fn event(&self, phase: Phase) -> Event {
        Event { phase, start: self.now(), ..self.run.clone() }
    }

    pub(super) fn record(&self, event: &Event) {
        self.takers(event.phase).for_each(|trace| trace.push(self.claim(event)));
    }

    pub(super) fn takers(&self, phase: Phase) -> impl Iterator<Item = &Trace> {
        self.traces.iter().filter(move |trace| trace.takes(phase))
    }

    /// `event`, as this run's.
    pub(super) fn claim(&self, event: &Event) -> Event {
        Event { run_id: self.run.run_id, serial: self.run.serial, ..event.clone() }
    }

    pub(super) fn begin_wait(&self, node: NodeId, wait: Wait) {
        self.state.lock().waits.insert(node, wait);
    }

    pub(super) fn end_wait(&self, node: NodeId) -> Option<Wait> {
        self.state.lock().waits.remove(&node)
    }
}

/// On the runtime's clock, which may be paused, from any thread.
fn now(clock: Option<&Handle>) -> Instant {
    let _entered = clock.map(Handle::enter);
    Instant::now()
}
