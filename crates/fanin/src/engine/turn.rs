//! Keeps the calls of a node in the order in which their runs started.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Lease;
use crate::Graph;

/// A run's place in one node's line. It gives the node up when it, or what it resolves to, is dropped.
pub(super) type Turn = BoxFuture<'static, OwnedMutexGuard<()>>;

/// A fair lock for each node that runs in order. One lock over them all keeps their orders alike.
pub(super) struct Lines(Mutex<Vec<Option<Arc<tokio::sync::Mutex<()>>>>>);

impl Lines {
    pub(super) fn new(graph: &Graph) -> Self {
        let lines = graph.nodes().iter().map(|node| node.program.is_in_order().then(Arc::default));
        Self(Mutex::new(lines.collect()))
    }

    #[cold]
    pub(super) fn join(&self, lease: &Lease) {
        let lines = self.0.lock();
        for &node in &lease.schedule.in_order {
            let Some(line) = lines[node].clone() else { continue };
            // The first poll takes the place, so it must not be put off for want of budget.
            let mut turn = tokio::task::coop::unconstrained(line.lock_owned()).boxed();
            let turn = (&mut turn).now_or_never().map_or(turn, |guard| ready(guard).boxed());
            lease.state().mailbox(node).inbox.lock().turn = Some(Box::new(turn));
        }
    }
}
