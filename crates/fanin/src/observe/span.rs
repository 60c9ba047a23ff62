//! The stretches of a call's time that may end on any thread, and that the members of a batch share.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::Probe;
use super::probe::Wait;
use super::trace::{Event, Phase, Trace};
use crate::base::NodeId;

/// The probes of the runs that one call serves. There is at least one.
pub(crate) struct Probes {
    pub(crate) probes: SmallVec<[Arc<Probe>; 1]>,
    pub(crate) node: NodeId,
    /// How many runs it serves, with a probe or without.
    pub(crate) members: usize,
}

/// An event that ends when this is dropped, on any thread. From [`Call::span`](crate::Call::span).
#[derive(Default)]
#[must_use = "the event ends when this is dropped"]
pub struct Span(Option<Box<OpenSpan>>);

struct OpenSpan {
    of: Probes,
    phase: Phase,
    /// In place of the node's.
    name: Option<Arc<str>>,
    place: Option<Arc<str>>,
    start: Instant,
    /// If the node's wait for its device starts anew at the end, whether no call has ended it before.
    next_wait_is_first: Option<bool>,
}

impl Probes {
    /// A call that reaches `device`, which ends its members' waits.
    pub(crate) fn call(self, device: &Arc<str>) -> Span {
        let mut open = self.open(Phase::Compute, Some(false));
        let Probes { probes, node, .. } = &open.of;
        for probe in probes {
            if let Some(wait) = probe.end_wait(*node) {
                probe.record_wait(*node, wait, open.start, Some(device));
            }
        }
        open.place = open.of.is_traced(Phase::Compute).then(|| device.clone());
        Span(Some(open))
    }

    /// The download of a call's inputs, which is no part of its wait.
    pub(crate) fn download_inputs(self) -> Span {
        let mut span = self.on_this_thread(Phase::Copy, "download");
        if let Some(open) = &mut span.0 {
            open.next_wait_is_first = Some(true);
        }
        span
    }

    pub(crate) fn download_output(self) -> Span {
        let mut open = self.open(Phase::Copy, None);
        open.name = Some("download".into());
        Span(Some(open))
    }

    pub(crate) fn on_this_thread(self, phase: Phase, name: &str) -> Span {
        Span(self.is_traced(phase).then(|| {
            let mut open = self.open(phase, None);
            (open.name, open.place) =
                (Some(name.into()), std::thread::current().name().map(Arc::from));
            open
        }))
    }

    fn is_traced(&self, phase: Phase) -> bool {
        self.probes.iter().any(|probe| probe.takers(phase).next().is_some())
    }

    fn open(self, phase: Phase, next_wait_is_first: Option<bool>) -> Box<OpenSpan> {
        let start = self.probes[0].clock.now();
        Box::new(OpenSpan { of: self, phase, name: None, place: None, start, next_wait_is_first })
    }
}

impl Drop for OpenSpan {
    fn drop(&mut self) {
        let Self { of: Probes { ref probes, node, members }, phase, start, .. } = *self;
        let now = probes[0].clock.now();
        if let Some(is_first) = self.next_wait_is_first {
            probes.iter().for_each(|probe| probe.begin_wait(node, Wait { since: now, is_first }));
        }
        if let Some(meter) = probes[0].meter(node).filter(|_| phase == Phase::Compute) {
            meter.record_call(members, now - start);
        }
        // A trace that follows several members gets one event, as the first member's.
        let mut told = SmallVec::<[&Trace; 2]>::new();
        for probe in probes {
            for trace in probe.takers(phase) {
                if !told.iter().any(|known| known.is(trace)) {
                    let event = probe.event(phase, Some(node), start);
                    let (name, place) =
                        (self.name.clone().unwrap_or(event.name), self.place.clone());
                    trace.push(Event { name, place, duration: now - start, members, ..event });
                    told.push(trace);
                }
            }
        }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.0.as_ref().and_then(|open| open.name.as_ref())).finish()
    }
}
