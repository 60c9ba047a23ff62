//! Keeps the calls of a node in the order in which their runs were admitted.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Schedule;
use crate::Graph;
use crate::graph::NodeId;

/// A run's place in one node's line. It gives the node up when it, or what it resolves to, is dropped.
pub(super) type Turn = BoxFuture<'static, OwnedMutexGuard<()>>;

pub(super) type Turns = Vec<(NodeId, Turn)>;

/// A fair lock for each node that runs in order. One lock over them all keeps their orders alike.
pub(super) struct Lines(Mutex<Vec<Option<Arc<tokio::sync::Mutex<()>>>>>);

impl Lines {
    pub(super) fn new(graph: &Graph) -> Self {
        let lines = graph.nodes().iter().map(|node| node.program.is_in_order().then(Arc::default));
        Self(Mutex::new(lines.collect()))
    }

    #[cold]
    pub(super) fn join(&self, schedule: &Schedule) -> Turns {
        let lines = self.0.lock();
        let take_place = |&node: &NodeId| {
            // The first poll takes the place, so it must not be put off for want of budget.
            let mut turn =
                tokio::task::coop::unconstrained(lines[node].clone()?.lock_owned()).boxed();
            Some((node, (&mut turn).now_or_never().map_or(turn, |guard| ready(guard).boxed())))
        };
        schedule.in_order.iter().filter_map(take_place).collect()
    }
}
