//! Keeps the calls of a node in the order in which their runs were admitted.

use std::collections::HashMap;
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

/// A fair lock for each node that runs in order, by its name, so that it holds across a plan's versions.
/// One lock over them all keeps their orders alike.
#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<Arc<str>, Arc<tokio::sync::Mutex<()>>>>);

impl Lines {
    #[cold]
    pub(super) fn join(&self, graph: &Graph, schedule: &Schedule) -> Turns {
        let mut lines = self.0.lock();
        let take_place = |&node: &NodeId| {
            let line = lines.entry(graph.node(node).name.clone()).or_default().clone();
            // The first poll takes the place, so it must not be put off for want of budget.
            let mut turn = tokio::task::coop::unconstrained(line.lock_owned()).boxed();
            (node, (&mut turn).now_or_never().map_or(turn, |guard| ready(guard).boxed()))
        };
        schedule.in_order.iter().map(take_place).collect()
    }
}
