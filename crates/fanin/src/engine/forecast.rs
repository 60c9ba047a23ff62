//! What a run has ahead of it, by what its nodes have cost lately.

use std::time::Duration;

use tokio::time::Instant;

use super::bind::Bindings;
use super::{Loaded, Schedule};
use crate::device::{Desk, Outlook, Stage};
use crate::graph::NodeId;
use crate::{Priority, Result};

pub(super) struct Forecast {
    /// Of the run's inputs.
    pub(super) size: usize,
    /// For each node, the least that the nodes after it will take. Empty without a deadline.
    tails: Vec<Duration>,
}

impl Forecast {
    /// Fails if the executor refuses early, and some node cannot finish in time.
    pub(super) fn new(
        plan: &Loaded,
        schedule: &Schedule,
        values: &Bindings,
        time: Option<(Instant, Duration)>,
        priority: Priority,
        may_refuse: bool,
    ) -> Result<Box<Self>> {
        let size = values.iter().map(|(_, data)| data.size()).sum();
        let Some((now, left)) = time.filter(|(_, left)| !left.is_zero()) else {
            return Ok(Box::new(Self { size, tails: Vec::new() }));
        };
        let mut tails = vec![Duration::ZERO; plan.wiring.len()];
        for node in schedule.needed().rev() {
            let wiring = &plan.wiring[node];
            // A node that may be skipped is no ground for refusal before it is reached.
            let desks = likely_desks(plan, node).filter(|_| !wiring.may_skip);
            let left = left.saturating_sub(tails[node]);
            let verdicts = desks.map(|desk| {
                let cost = desk.at_least_in_run(size, now);
                let outlook = Outlook { cost, left, priority, now };
                let refusal = may_refuse.then(|| desk.check_in_time(outlook, Stage::Start));
                (cost, refusal.and_then(Result::err))
            });
            let best = verdicts.min_by_key(|(cost, refusal)| (refusal.is_some(), *cost));
            let (cost, refusal) = best.unwrap_or_default();
            if let Some(refusal) = refusal.filter(|_| plan.graph.node(node).fallbacks.is_empty()) {
                return Err(refusal.at_node(&plan.graph.node(node).name));
            }
            let parents = wiring.inputs.iter().chain(&wiring.after);
            for parent in parents.filter_map(|&value| schedule.producer(&plan.graph, value)) {
                tails[parent] = tails[parent].max(tails[node] + cost);
            }
        }
        Ok(Box::new(Self { size, tails }))
    }

    pub(super) fn tail(&self, node: NodeId) -> Duration {
        self.tails.get(node).copied().unwrap_or_default()
    }
}

fn likely_desks(plan: &Loaded, node: NodeId) -> impl Iterator<Item = &Desk> {
    let healthy = plan.desks[node].iter().map(|desk| &**desk).filter(|desk| desk.is_healthy());
    let falls_back = healthy.clone().all(|desk| desk.is_fallback);
    healthy.filter(move |desk| desk.is_fallback == falls_back)
}
