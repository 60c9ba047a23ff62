//! What a run has ahead of it, by what its nodes have cost lately.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{CompiledPlan, Schedule};
use crate::Result;
use crate::base::{NodeId, now_on};
use crate::device::DeviceBinding;
use crate::kernel::RunParams;

impl CompiledPlan {
    /// Refuses a run if some node that it is sure to reach has too long a queue on each
    /// of its devices. What a node's own work will take is known only when its inputs are.
    #[inline]
    pub(crate) fn check_queues(&self, schedule: &Schedule, run: &RunParams) -> Result<()> {
        let RunParams { deadline, may_be_refused, .. } = *run;
        let Some(deadline) = deadline.filter(|_| may_be_refused && !self.refusing_nodes.is_empty())
        else {
            return Ok(());
        };
        let now = now_on(&run.runtime);
        let left = deadline.saturating_duration_since(now);
        for &node in self
            .refusing_nodes
            .iter()
            .filter(|&&node| schedule.is_sure_to_run(node) && !left.is_zero())
        {
            let refusals = self.likely_bindings(node).map(|it| it.check_run(run, left, now).err());
            if let Some(refusal) = refusals.reduce(|first, next| next.and(first)).flatten() {
                return Err(refusal.at_node(&self.nodes[node].name));
            }
        }
        Ok(())
    }

    /// For each node, what the nodes after it are likely to take at least. Those that the run can do without do not count.
    pub(crate) fn times_after(
        &self,
        schedule: &Schedule,
        size: usize,
        now: Instant,
    ) -> Box<[Duration]> {
        let mut times = vec![Duration::ZERO; self.nodes.len()];
        for node in schedule.needed().rev() {
            let is_sure = schedule.is_sure_to_run(node) && !self.wiring[node].may_skip;
            let bindings = self.likely_bindings(node).filter(|_| is_sure);
            let cost = bindings
                .map(|binding| binding.at_least_in_run(size, now))
                .min()
                .unwrap_or_default();
            for parent in self.parents(schedule, node) {
                times[parent] = times[parent].max(times[node] + cost);
            }
        }
        times.into()
    }

    fn likely_bindings(&self, node: NodeId) -> impl Iterator<Item = &Arc<DeviceBinding>> {
        let healthy = self.bindings[node].iter().filter(|binding| binding.is_healthy());
        let falls_back = healthy.clone().all(|binding| binding.is_fallback);
        healthy.filter(move |binding| binding.is_fallback == falls_back)
    }
}
