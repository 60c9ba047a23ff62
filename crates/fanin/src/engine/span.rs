//! The stretches of a node's time.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Lease;
use super::probe::{Probe, Wait};
use crate::graph::NodeId;
use crate::metrics::NodeMeter;
use crate::trace::{Event, Phase, Trace};
use crate::{Call, ErrorKind};

/// An event that ends when this is dropped, on any thread. From [`Call::span`].
#[derive(Default)]
#[must_use = "the event ends when this is dropped"]
pub struct Span(Option<Box<Open>>);

struct Open {
    /// One for each member of a batch that has one.
    probes: SmallVec<[Arc<Probe>; 1]>,
    node: NodeId,
    event: Event,
    meter: Option<Arc<NodeMeter>>,
    /// Whether the node's wait for its device starts anew at the end.
    is_download: bool,
}

impl Span {
    /// It counts as cancelled unless it is told how it ends.
    #[inline]
    pub(super) fn node(lease: &Lease, node: NodeId) -> Self {
        Self(lease.probe.as_ref().and_then(|_| Open::node(lease, node)))
    }

    /// A call that reaches `device`, which ends its members' waits. `None` stands for one without a queue.
    #[inline]
    pub(crate) fn call(call: &Call, device: Option<&Arc<str>>) -> Self {
        Self(Open::of(call, Phase::Compute).map(|open| open.reach(device)))
    }

    pub(super) fn download_inputs(call: &Call) -> Self {
        let mut span = Self::named(call, Phase::Copy, "download");
        span.0.iter_mut().for_each(|open| open.is_download = true);
        span
    }

    pub(super) fn download_output(lease: &Lease, producer: Option<NodeId>) -> Self {
        let probes = lease.probe.iter().cloned().collect();
        let mut open = producer.and_then(|node| Open::new(probes, lease, node, Phase::Copy));
        open.iter_mut().for_each(|open| open.event.name = "download".into());
        Self(open)
    }

    /// On the current thread.
    #[inline]
    pub(crate) fn named(call: &Call, phase: Phase, name: &str) -> Self {
        let open = Open::of(call, phase);
        let open =
            open.filter(|open| open.probes.iter().any(|it| it.takers(phase).next().is_some()));
        Self(open.map(|mut open| {
            open.event.name = name.into();
            open.event.place = std::thread::current().name().map(Arc::from);
            open
        }))
    }

    #[inline]
    pub(super) fn end(&mut self, error: Option<ErrorKind>) {
        if let Some(mut open) = self.0.take() {
            open.event.error = error;
            open.close();
        }
    }

    /// It still has an event, through which its children are linked to what they waited for.
    pub(super) fn skip(&mut self) {
        self.0.iter_mut().for_each(|open| open.event.is_skipped = true);
        self.end(None);
    }
}

impl Open {
    #[inline]
    fn of(call: &Call, phase: Phase) -> Option<Box<Self>> {
        let members = call.members();
        let mut probes = members.iter().filter_map(|it| it.lease().probe.clone()).peekable();
        probes.peek()?;
        let mut open = Self::new(probes.collect(), call.lease(), call.node_id(), phase)?;
        open.event.members = members.len();
        Some(open)
    }

    #[cold]
    fn new(
        probes: SmallVec<[Arc<Probe>; 1]>,
        lease: &Lease,
        node: NodeId,
        phase: Phase,
    ) -> Option<Box<Self>> {
        let name = &lease.plan.graph.node(node).name;
        let event =
            Event { name: name.clone(), node: Some(name.clone()), ..probes.first()?.event(phase) };
        let meter = lease.plan.meters.as_ref().map(|meters| meters.nodes[node].clone());
        Some(Box::new(Self { probes, node, event, meter, is_download: false }))
    }

    #[cold]
    fn node(lease: &Lease, node: NodeId) -> Option<Box<Self>> {
        let mut open = Self::new(lease.probe.iter().cloned().collect(), lease, node, Phase::Node)?;
        open.probes[0].begin_wait(node, Wait { since: open.event.start, is_first: true });
        open.event.error = Some(ErrorKind::Cancelled);
        if !open.probes[0].traces.is_empty() {
            let (graph, wiring) = (&lease.plan.graph, &lease.plan.wiring[node]);
            let values = wiring.inputs.iter().chain(&wiring.after);
            let mut parents: Vec<_> =
                values.filter_map(|&it| lease.schedule.producer(graph, it)).collect();
            parents.sort_unstable();
            parents.dedup();
            open.event.parents = parents.iter().map(|&it| graph.node(it).name.clone()).collect();
        }
        Some(open)
    }

    #[cold]
    fn reach(mut self: Box<Self>, device: Option<&Arc<str>>) -> Box<Self> {
        self.event.place =
            Some(device.cloned().unwrap_or_else(|| crate::device::host::ASYNC.into()));
        self.meter.iter().for_each(|meter| meter.batch_size.record(self.event.members as u64));
        for probe in &self.probes {
            if let Some(wait) = probe.end_wait(self.node).filter(|_| device.is_some()) {
                self.record_wait(probe, wait, self.event.start);
            }
        }
        self
    }

    fn record_wait(&self, probe: &Probe, Wait { since, .. }: Wait, end: tokio::time::Instant) {
        let (duration, event) = (end - since, self.event.clone());
        self.meter.iter().for_each(|meter| meter.waiting.record_time(duration));
        probe.record(&Event { phase: Phase::Wait, start: since, duration, members: 1, ..event });
    }

    #[cold]
    fn close(&mut self) {
        let now = self.probes[0].now();
        self.event.duration = now - self.event.start;
        let (phase, error) = (self.event.phase, self.event.error);
        if phase == Phase::Compute || self.is_download {
            let wait = Wait { since: now, is_first: self.is_download };
            self.probes.iter().for_each(|probe| probe.begin_wait(self.node, wait));
        }
        if phase == Phase::Node && error.is_some() {
            let unserved = self.probes[0].end_wait(self.node).filter(|wait| wait.is_first);
            unserved.into_iter().for_each(|wait| self.record_wait(&self.probes[0], wait, now));
        }
        match (&self.meter, phase, error) {
            (Some(meter), Phase::Compute, _) => meter.computing.record_time(self.event.duration),
            (_, _, Some(ErrorKind::Cancelled) | None) | (None, ..) => {}
            (Some(meter), ..) => meter.count_failure(),
        }

        let mut told = SmallVec::<[&Trace; 2]>::new();
        for probe in &self.probes {
            for trace in probe.takers(phase) {
                if !told.iter().any(|known| known.is(trace)) {
                    trace.push(probe.claim(&self.event));
                    told.push(trace);
                }
            }
        }
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|open| open.close());
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.0.as_ref().map(|open| &open.event.name)).finish()
    }
}
