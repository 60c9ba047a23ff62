//! Keeps the calls of a node in the order in which their runs were admitted.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::base::NodeId;
use crate::compile::{CompiledPlan, Schedule};
use crate::kernel::{Barrier, TurnGuard};
use crate::limit::Resource;

/// A queue for each node that goes in order, by its name, so that it holds across a plan's versions.
#[derive(Clone, Default)]
pub(super) struct TurnQueues(Arc<Mutex<HashMap<Arc<str>, TurnQueue>>>);

#[derive(Clone)]
struct TurnQueue {
    /// Tokio's mutex is fair.
    lock: Arc<tokio::sync::Mutex<()>>,
    resource: Arc<Resource>,
}

/// One run's turns, in the order of their nodes.
pub(super) struct RunTurns {
    queues: TurnQueues,
    turns: Vec<(NodeId, TurnQueue, Mutex<Turn>)>,
    /// `None` unless several source nodes read in step.
    pub(super) source_barrier: Option<Barrier>,
}

enum Turn {
    /// It has no place in the queue, or none any more.
    Absent,
    Queued(Place),
    Taken(Weak<OwnedMutexGuard<()>>),
}

/// Dropping it, or what it resolves to, lets the next run in.
pub(super) type Place = BoxFuture<'static, OwnedMutexGuard<()>>;

impl RunTurns {
    #[cold]
    pub(super) fn new(queues: &TurnQueues, plan: &CompiledPlan, schedule: &Schedule) -> Arc<Self> {
        let mut known = queues.0.lock();
        let turn = |&node: &NodeId| {
            let (name, graph) = (&plan.nodes[node].name, plan.graph.name());
            let queue = known.entry(name.clone()).or_insert_with(|| TurnQueue {
                lock: Arc::default(),
                resource: Resource::new(format!("a turn at node {name:?} of graph {graph:?}"), 1),
            });
            (node, queue.clone(), Mutex::new(Turn::Absent))
        };
        Arc::new(Self {
            turns: schedule.in_order.iter().map(turn).collect(),
            queues: queues.clone(),
            source_barrier: (schedule.in_step.len() > 1)
                .then(|| Barrier::new(schedule.in_step.len())),
        })
    }

    /// Takes a place in each queue. One lock over them all keeps their orders alike.
    pub(super) fn enqueue(&self) {
        let _in_one_step = self.queues.0.lock();
        for (_, queue, turn) in &self.turns {
            // The first poll takes the place, so it must not be put off for want of budget.
            let mut place =
                tokio::task::coop::unconstrained(queue.lock.clone().lock_owned()).boxed();
            *turn.lock() = Turn::Queued(
                (&mut place).now_or_never().map_or(place, |guard| ready(guard).boxed()),
            );
        }
    }

    /// Leaves the queues of those nodes that have not started, and that `will_not_run`.
    pub(super) fn give_up(&self, will_not_run: impl Fn(NodeId) -> bool) {
        for &(node, ..) in self.turns.iter().filter(|(node, ..)| will_not_run(*node)) {
            drop(self.take_place(node));
        }
    }

    pub(super) fn take_place(&self, node: NodeId) -> Option<Place> {
        let mut turn = self.at(node)?.lock();
        match std::mem::replace(&mut *turn, Turn::Absent) {
            Turn::Queued(place) => Some(place),
            other => {
                *turn = other;
                None
            }
        }
    }

    pub(super) async fn wait(&self, node: NodeId, place: Place) -> TurnGuard {
        let guard = Arc::new(place.await);
        if let Some(turn) = self.at(node) {
            *turn.lock() = Turn::Taken(Arc::downgrade(&guard));
        }
        guard
    }

    /// The turn that the node has now, for its call's slot to share.
    pub(super) fn taken(&self, node: NodeId) -> Option<TurnGuard> {
        if let Turn::Taken(guard) = &*self.at(node)?.lock() { guard.upgrade() } else { None }
    }

    pub(super) fn resources(&self) -> impl Iterator<Item = (NodeId, &Arc<Resource>)> {
        self.turns.iter().map(|(node, queue, _)| (*node, &queue.resource))
    }

    fn at(&self, node: NodeId) -> Option<&Mutex<Turn>> {
        self.turns
            .binary_search_by_key(&node, |(own, ..)| *own)
            .ok()
            .map(|index| &self.turns[index].2)
    }
}
