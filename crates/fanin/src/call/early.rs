//! Replying before the work has ended, for devices that order their own work.

use super::Call;
use crate::Error;
use crate::engine::fail_node;

impl Call {
    /// Whether the kernel may reply with tensors on its device that are still being computed, so that
    /// the next node can queue its work behind them. It must then keep this call until the work has
    /// ended, and [fail](Call::fail) it if need be.
    ///
    /// It may not if something depends on the end itself: a layer, early refusal, a merge, a turn in
    /// order, or a node that only waits for this one.
    pub fn may_reply_early(&self) -> bool {
        let plan = &self.claim.lease.plan;
        self.claim.layered.is_none()
            && !plan.executor.refuses_early
            && !plan.readers(self.claim.node).awaits_end
    }

    /// How many nodes of the graph read this one's outputs. The caller counts as one.
    pub fn reader_count(&self) -> usize {
        self.claim.lease.plan.readers(self.claim.node).count as usize
    }

    /// Fails the run at this node, from any thread, for work that goes wrong after its kernel has
    /// replied.
    pub fn fail(self, cause: impl Into<anyhow::Error>) {
        let _clock = self.claim.lease.runtime().enter();
        fail_node(&self.claim.lease, self.claim.node, Error::from(cause.into()));
    }
}
