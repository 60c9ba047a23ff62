//! Carries values to the nodes that wait for them, and wakes those that are complete.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::RunState;
use super::race::BranchEnd;
use super::run_state::RunGuard;
use crate::base::{InputList, NodeId, Replied, ValueId};
use crate::compile::Route;
use crate::{Data, Error, Reply};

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

    /// Sends a node's outputs on.
    pub(super) fn send_reply(&mut self, node: NodeId, reply: Reply) {
        let wiring = &self.run.plan.compiled.wiring[node];
        let mut values = wiring.outputs.iter().copied();
        match reply.0 {
            Replied::One(data) => self.send_output(values.next().flatten(), data),
            Replied::Other(list) => {
                values.zip(list).for_each(|(value, data)| self.send_output(value, data))
            }
        }
        if wiring.done.is_some() {
            self.send_output(wiring.done, Data::new(()));
        }
    }

    /// For a node that is skipped, or is optional and has failed.
    pub(super) fn send_absent(&mut self, node: NodeId, failure: Option<Error>) {
        let absent = Data::absent_because(failure);
        for value in self.run.plan.compiled.wiring[node].results() {
            self.send_output(Some(value), absent.clone());
        }
    }

    /// For a node in a race that has failed.
    pub(super) fn fail_branches(&mut self, node: NodeId, error: &Error) {
        for (race, index) in self.run.cut_off_after(node) {
            self.end_branch(race, index, BranchEnd::Failed(error.clone()));
        }
    }

    #[inline(always)]
    pub(super) fn send_output(&mut self, value: Option<ValueId>, data: Data) {
        if let Some(value) = value.filter(|&value| !self.run.schedule().is_supplied(value)) {
            self.run.weigh_value(value, &data);
            self.send(value, data);
        }
    }

    /// Sends `data` along each route of `value`.
    #[inline(always)]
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
            Route::Branch { race, index } => self.end_branch(race, index, BranchEnd::Value(data)),
        }
    }

    #[cold]
    fn end_branch(&mut self, race: usize, index: usize, end: BranchEnd) {
        if let Some(result) = self.run.end_branch(race, index, end) {
            self.arrive(self.run.schedule().races[race].0, |inputs| inputs.put(0, 1, result));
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
