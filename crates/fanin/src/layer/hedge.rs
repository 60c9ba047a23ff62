use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::ensure;
use futures::future::{Either, select};

use super::{Layer, Site};
use crate::observe::Counter;
use crate::{Call, Kernel, KernelInfo, Reply, async_trait};

/// One hedge, in the units of a budget.
const HEDGE: u32 = 1_000_000;
/// How many hedges a budget starts with, and the most that it saves up.
const MOST_SAVED: u32 = 10 * HEDGE;

/// When a node starts a second attempt beside a slow one, for [`NodeBuilder::hedge`](crate::graph::NodeBuilder::hedge).
///
/// The second attempt goes to another replica or a fallback if there is one, and otherwise to the same device. The
/// first to succeed is the node's result, and the other is cancelled. If both fail, the later error counts. Once
/// one has emitted an item, only that one's result counts.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Hedge {
    pub(super) delay: Duration,
    budget: f64,
}

impl Hedge {
    /// Hedges a call that has not replied after `delay`, its wait for the device included. A good delay is one that
    /// 95% of calls stay under.
    pub fn after(delay: Duration) -> Self {
        Self { delay, budget: 0.1 }
    }

    /// Hedges at most this share of the node's calls, above 0 and up to 1, so that hedges do not double the load when every
    /// call is slow. The default is 0.1. Up to 10 hedges that were not needed are saved for a burst.
    pub fn budget(self, share: f64) -> Self {
        Self { budget: share, ..self }
    }
}

impl From<Duration> for Hedge {
    fn from(delay: Duration) -> Self {
        Self::after(delay)
    }
}

impl Layer for Hedge {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        let Self { delay, budget } = *self;
        ensure!(
            budget > 0.0 && budget <= 1.0,
            "the budget of its hedge must be above 0 and at most 1, not {budget}"
        );
        let income = (budget * f64::from(HEDGE)).round() as u32;
        Ok(Arc::new(Hedged { inner, site: site.clone(), delay, income, saved: MOST_SAVED.into() }))
    }
}

struct Hedged {
    inner: Arc<dyn Kernel>,
    site: Site,
    delay: Duration,
    /// What each call adds to `saved`.
    income: u32,
    saved: AtomicU32,
}

impl Hedged {
    /// Pays for the hedge if it is worth making.
    fn may_hedge(&self, call: &Call) -> bool {
        let is_late =
            call.time_left().is_some_and(|left| self.site.least_cost(call.size()) >= left);
        let pay = |saved: u32| saved.checked_sub(HEDGE);
        !is_late && !call.has_emitted() && self.saved.fetch_update(Relaxed, Relaxed, pay).is_ok()
    }
}

#[async_trait]
impl Kernel for Hedged {
    fn info(&self) -> &KernelInfo {
        self.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let earn = |saved: u32| (saved < MOST_SAVED).then(|| MOST_SAVED.min(saved + self.income));
        _ = self.saved.fetch_update(Relaxed, Relaxed, earn);

        let attempt = || {
            let fork = call.fork();
            (fork.emit_gate().cloned(), self.inner.call(fork))
        };
        let (first_gate, mut first) = attempt();
        if let Ok(reply) = tokio::time::timeout(self.delay, &mut first).await {
            return reply;
        }
        if !self.may_hedge(&call) {
            return first.await;
        }
        call.avoid_last_device();
        call.count(Counter::Hedge, 1);
        let (second_gate, second) = attempt();
        let ((result, other), gates) = match select(first, second).await {
            Either::Left(ended) => (ended, [first_gate, second_gate]),
            Either::Right(ended) => (ended, [second_gate, first_gate]),
        };
        let [is_shut_out, other_is_shut_out] =
            gates.map(|gate| gate.is_some_and(|gate| gate.is_shut_out()));
        if !is_shut_out && (result.is_ok() || other_is_shut_out) { result } else { other.await }
    }
}
