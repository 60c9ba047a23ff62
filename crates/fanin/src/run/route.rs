//! Carries values to the nodes that wait for them, and wakes those that are complete.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::RunState;
use super::run_state::RunGuard;
use crate::base::{InputList, NodeId, Replied, ValueId};
use crate::compile::Route;
use crate::{Data, Reply};

/// A node that has all that it waits for.
pub(super) enum Ready {
    /// Its task is parked.
    Parked(oneshot::Sender<RunGuard>),
    /// It runs in its parent's task.
    Fused(NodeId),
}

/// It wakes each node that becomes ready but the last. That one is left to its user, who can run it in place or give
/// it their own hold on the run.
pub(super) struct Router<'a> {
    run: &'a Arc<RunState>,
    /// Whether its user is a node's task.
    can_fuse: bool,
    pub(super) last: Option<Ready>,
}

impl<'a> Router<'a> {
    #[inline]
    pub(super) fn from_node(run: &'a Arc<RunState>) -> Self {
        Self { run, can_fuse: true, last: None }
    }

    #[inline]
    pub(super) fn from_caller(run: &'a Arc<RunState>) -> Self {
        Self { run, can_fuse: false, last: None }
    }

    /// Sends a node's outputs on. Those of a skipped node, which has no reply, are absent.
    pub(super) fn send_reply(&mut self, node: NodeId, reply: Option<Reply>) {
        let wiring = &self.run.plan.compiled.wiring[node];
        let (mut values, is_skipped) = (wiring.outputs.iter().copied(), reply.is_none());
        match reply.map(|reply| reply.0) {
            Some(Replied::One(data)) => self.send_output(values.next().flatten(), data),
            Some(Replied::Other(list)) => {
                values.zip(list).for_each(|(value, data)| self.send_output(value, data))
            }
            None => values.for_each(|value| self.send_output(value, Data::absent())),
        }
        if wiring.done.is_some() {
            self.send_output(wiring.done, if is_skipped { Data::absent() } else { Data::new(()) });
        }
    }

    #[inline]
    pub(super) fn send_output(&mut self, value: Option<ValueId>, data: Data) {
        if let Some(value) = value.filter(|&value| !self.run.schedule().is_supplied(value)) {
            self.send(value, data);
        }
    }

    /// Sends `data` along each route of `value`.
    #[inline]
    pub(super) fn send(&mut self, value: ValueId, data: Data) {
        let Some((last, others)) = self.run.schedule().routes(value).split_last() else { return };
        for route in others {
            self.follow(route, data.clone());
        }
        self.follow(last, data);
    }

    #[inline]
    fn follow(&mut self, route: &Route, data: Data) {
        match *route {
            Route::Output { index } => self.run.deliver_output(index, data),
            Route::Input { node, index } => {
                let count = self.run.schedule().steps[node].inputs;
                self.arrive(node, |inputs| inputs.put(index, count, data));
            }
            Route::Order { node } => {
                drop(data);
                self.arrive(node, |_| {});
            }
        }
    }

    pub(super) fn start_root(&mut self, node: NodeId) {
        self.arrive(node, |_| {});
    }

    #[inline]
    fn arrive(&mut self, node: NodeId, put: impl FnOnce(&mut InputList)) {
        let (state, step) = (self.run.state(), &self.run.schedule().steps[node]);
        let is_fused = self.can_fuse && step.fused;
        let ready = match state.nodes[node].mailbox.arrive(step.edges, !is_fused, put) {
            None => return,
            Some(_) if is_fused => Ready::Fused(node),
            Some(sender) => Ready::Parked(sender.unwrap_or_else(|| state.spawn(node))),
        };
        // A fused node is its parent's only child, so it is never the earlier one.
        if let Some(Ready::Parked(earlier)) = self.last.replace(ready) {
            wake(earlier, RunGuard::new(self.run.clone()));
        }
    }
}

/// If the node's task is gone, the guard comes back and fails the run.
#[inline]
pub(super) fn wake(node: oneshot::Sender<RunGuard>, run: RunGuard) {
    _ = node.send(run);
}
