//! The bytes that a run's values hold while it goes, from which admission learns what its plan's runs need.
//!
//! A value counts from when its node replies until its last reader has ended. A run that has only small values has no
//! footprint at all.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::RunState;
use crate::Data;
use crate::base::{NodeId, ValueId};
use crate::compile::Route;
use crate::limit::{Footprints, Permit};

#[derive(Default)]
pub(super) struct Footprint(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// The bytes of each value that counts, and how many readers it has left.
    values: HashMap<ValueId, (u64, usize)>,
    /// Those and the bytes of its nested runs.
    held: u64,
    peak: u64,
    /// What admission counts for it beyond its permit.
    charged: u64,
}

impl RunState {
    fn footprints(&self) -> &Footprints {
        self.plan.shared.footprints()
    }

    /// A node has computed `value`.
    #[inline]
    pub(super) fn weigh_value(&self, value: ValueId, data: &Data) {
        let bytes = self.plan.compiled.weigh(value, data);
        if bytes >= self.plan.smallest_tracked {
            self.track(value, bytes);
        }
    }

    #[inline(never)]
    fn track(&self, value: ValueId, bytes: u64) {
        // An output has a reader that never ends.
        let routes = self.schedule().routes(value).iter();
        let readers = routes.filter(|route| !matches!(route, Route::Order { .. })).count();
        if readers > 0 {
            // A batch's run counts for its first member, whose share of it is what any such run is likely to need.
            let bytes = bytes.div_ceil(self.lineage.as_ref().map_or(1, |lineage| lineage.callers));
            // In this order, since the node of a race may end, and untrack a loser's value, at any time.
            self.change_held(|held| held + bytes);
            self.footprint().0.lock().values.insert(value, (bytes, readers));
        }
    }

    /// `node` has ended, and holds its inputs no more.
    #[inline]
    pub(super) fn release_inputs(&self, node: NodeId) {
        if let Some(footprint) = self.on_demand.footprint.get() {
            self.untrack(footprint, node);
        }
    }

    #[inline(never)]
    fn untrack(&self, footprint: &Footprint, node: NodeId) {
        let (mut inner, mut freed) = (footprint.0.lock(), 0);
        for value in &self.plan.compiled.wiring[node].inputs {
            match inner.values.get_mut(value) {
                Some((_, readers @ 2..)) => *readers -= 1,
                Some(_) => freed += inner.values.remove(value).map_or(0, |(bytes, _)| bytes),
                None => {}
            }
        }
        drop(inner);
        if freed > 0 {
            self.change_held(|held| held - freed);
        }
    }

    fn footprint(&self) -> &Footprint {
        self.on_demand.footprint.get_or_init(Box::default)
    }

    /// A run that shares its parent's admission counts there too.
    fn change_held(&self, change: impl Fn(u64) -> u64) {
        for run in std::iter::successors(Some(self), |run| run.admitted_with()) {
            let inner = &mut *run.footprint().0.lock();
            inner.held = change(inner.held);
            if inner.held <= inner.peak {
                continue;
            }
            inner.peak = inner.held;
            if !run.is_sequence() {
                run.footprints().raise(run.input_bytes, inner.peak);
            }
            // It holds more than was expected, so later runs have to wait for that too.
            if let Some(expected) = run.permit.as_ref().and_then(Permit::bytes) {
                let counted = run.footprints().counted(run.input_bytes.saturating_add(inner.peak));
                let more = counted.saturating_sub(expected + inner.charged);
                inner.charged += more;
                run.plan.executor().admission.charge(&run.plan.shared.quota, more);
            }
        }
    }

    /// Any other run has its state before it holds a value.
    fn is_sequence(&self) -> bool {
        self.state.get().is_none()
    }

    /// A sequence may now be idle for long, so it counts with what it holds and not with its peak.
    fn settle_step(&self) {
        let mut inner = self.footprint().0.lock();
        let surplus = inner.charged.saturating_sub(self.footprints().counted(inner.held));
        (inner.peak, inner.charged) = (inner.held, inner.charged - surplus);
        drop(inner);
        if surplus > 0 {
            self.plan.executor().admission.refund_and_serve(&self.plan.shared.quota, surplus);
        }
    }

    fn admitted_with(&self) -> Option<&Self> {
        self.lineage.as_ref().filter(|_| self.permit.is_none()).map(|lineage| &*lineage.parent)
    }

    /// The run's work has ended. To be called before its permit is released.
    #[inline]
    pub(super) fn settle_footprint(&mut self) {
        let mut peak = 0;
        if let Some(footprint) = self.on_demand.footprint.take() {
            let inner = footprint.0.into_inner();
            self.plan.executor().admission.refund(&self.plan.shared.quota, inner.charged);
            if let Some(parent) = self.admitted_with() {
                parent.change_held(|held| held - inner.held);
                if parent.is_sequence() {
                    parent.settle_step();
                }
            }
            peak = inner.peak;
        }
        // One that has failed may not have come to its largest values.
        if !self.has_failed() {
            self.footprints().record(self.input_bytes, peak);
        }
    }
}
