//! Runs inside runs, and the steps of a sequence.

use std::cell::Cell;
use std::sync::Arc;

use super::lobby::Pin;
use super::{Lease, Loaded, Schedule};
use crate::device::Attached;
use crate::error::error;
use crate::{CancellationToken, Data, Priority, Request, Result};

/// Recursion without end becomes an error, not exhausted memory.
const DEEPEST: usize = 32;

/// What a nested run takes over.
pub(crate) struct Parent<'a> {
    pub(crate) lease: &'a Arc<Lease>,
    pub(crate) token: &'a CancellationToken,
    pub(crate) deadline: Option<tokio::time::Instant>,
    pub(crate) priority: Priority,
    pub(crate) context: &'a [Data],
    /// The device on which the parent has a slot that others wait for.
    pub(crate) holds: Option<Arc<Attached>>,
    /// A sequence is admitted once, so nothing that works for it is refused.
    pub(crate) serves_a_sequence: bool,
}

/// A nested run's link to its parent, which it keeps from ending.
pub(super) struct Lineage {
    pub(super) parent: Arc<Lease>,
    holds: Option<Arc<Attached>>,
    pub(super) serves_a_sequence: bool,
}

impl Parent<'_> {
    /// Adds the parent's terms to the request's own.
    pub(super) fn bequeath(self, request: &mut Request) -> Box<Lineage> {
        request.id.get_or_insert(self.lease.id);
        request.priority.get_or_insert(self.priority);
        request.tokens.insert(0, self.token.clone());
        request.context.splice(..0, self.context.iter().cloned());
        request.traces.extend(self.lease.probe.iter().flat_map(|probe| probe.traces.clone()));
        request.deadline = request.deadline.into_iter().chain(self.deadline).min();
        let Self { lease, holds, serves_a_sequence, .. } = self;
        Box::new(Lineage { parent: lease.clone(), holds, serves_a_sequence })
    }
}

impl Lineage {
    /// This link, its parent's, and so on.
    fn links(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |link| link.parent.lineage.as_deref())
    }

    pub(super) fn is_admitted_by(&self, plan: &Loaded) -> bool {
        self.links().any(|link| Arc::ptr_eq(&link.parent.plan.executor, &plan.executor))
    }

    /// The version of `plan` that the sequence above keeps to, if there is one.
    pub(super) fn pin(&self, plan: &Arc<Loaded>) -> Option<Pin> {
        let sequence = self.links().find(|link| link.parent.is_sequence())?;
        let mut pins = sequence.parent.lobby.as_ref()?.pins.lock();
        let known = pins.iter().find(|pin| Arc::ptr_eq(&pin.plan.family, &plan.family)).cloned();
        known.or_else(|| Some(pins.push_mut(Pin::new(plan).ok()?).clone()))
    }

    /// Refuses a run that could wait for something that one of its ancestors holds.
    pub(super) fn check(&self, plan: &Arc<Loaded>, schedule: &Schedule) -> Result<()> {
        let graph = plan.graph.name();
        if self.links().count() > DEEPEST {
            return Err(error!(InvalidGraph, "runs are nested over {DEEPEST} deep, in {graph:?}"));
        }
        let deadlock = |what: String| {
            error!(InvalidGraph, "a nested run of graph {graph:?} could deadlock: it needs {what}")
        };
        for Self { parent, holds, .. } in self.links() {
            let mut desks = schedule.needed().flat_map(|node| &plan.desks[node]);
            if let Some(held) = holds
                && desks.any(|desk| Arc::ptr_eq(&desk.device, held))
            {
                let device = &held.name;
                return Err(deadlock(format!(
                    "a slot of device {device:?}, and the node that waits for it holds one"
                )));
            }
            let is_parents = |node: &&Arc<str>| {
                parent.schedule.in_order.iter().any(|&it| parent.plan.graph.node(it).name == **node)
            };
            let mut ordered = schedule.in_order.iter().map(|&node| &plan.graph.node(node).name);
            if Arc::ptr_eq(&parent.plan.family, &plan.family)
                && !parent.is_sequence()
                && let Some(node) = ordered.find(is_parents)
            {
                return Err(deadlock(format!("a turn at node {node:?}, after its own parent's")));
            }
        }
        Ok(())
    }
}

thread_local! {
    static INSIDE: Cell<usize> = const { Cell::new(0) };
}

/// Marks this thread as inside a kernel, so that a run which it starts does not queue behind its own.
pub(crate) struct InsideNode {
    outer: usize,
}

impl InsideNode {
    #[inline]
    pub(crate) fn of(executor: usize) -> Self {
        Self { outer: INSIDE.replace(executor) }
    }

    pub(super) fn is(executor: usize) -> bool {
        INSIDE.get() == executor
    }
}

impl Drop for InsideNode {
    #[inline]
    fn drop(&mut self) {
        INSIDE.set(self.outer);
    }
}
