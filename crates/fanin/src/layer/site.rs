use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::engine::{Choice, Replicas};
use crate::{Call, Kernel, KernelInfo, Port, Reply, Result, async_trait};

/// The node that a layer wraps: its wiring, its devices, and what its calls cost. Cheap to clone.
#[derive(Clone)]
pub struct Site(Arc<Inner>);

struct Inner {
    node: Arc<str>,
    inputs: Vec<Option<SiteInput>>,
    replicas: Replicas,
}

/// The value that is wired to one of a kernel's inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SiteInput {
    /// Its name and type in the graph.
    pub port: Port,
    /// Whether it is the same in every run.
    pub is_constant: bool,
}

/// Room for one call on one of a node's devices, from [`Site::reserve`]. Give it to a call with
/// [`Call::with_slot`], or drop it to free it.
#[must_use = "dropping it frees the slot"]
pub struct ReservedSlot(pub(crate) Choice);

impl Site {
    pub(crate) fn new(node: Arc<str>, inputs: Vec<Option<SiteInput>>, replicas: Replicas) -> Self {
        Self(Arc::new(Inner { node, inputs, replicas }))
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.0.node
    }

    /// What is wired to each of the kernel's inputs. An optional one may have nothing.
    pub fn inputs(&self) -> &[Option<SiteInput>] {
        &self.0.inputs
    }

    /// Whether some device that is not lost has yet to [fail](Call::avoid_last_device) `call`.
    pub fn has_untried_device(&self, call: &Call) -> bool {
        let mut desks = self.0.replicas.desks().enumerate();
        desks.any(|(index, desk)| desk.is_healthy() && call.failures_at(index) == 0)
    }

    /// What a call of this [size](Call::size) has lately taken at least, on the fastest device. Zero
    /// if there is no evidence.
    pub fn least_cost(&self, size: usize) -> Duration {
        let healthy = self.0.replicas.desks().filter(|desk| desk.is_healthy());
        healthy.map(|desk| desk.at_least(size, Instant::now())).min().unwrap_or_default()
    }

    /// Chooses a device for `call` and waits in its queue, as the call itself would.
    ///
    /// # Errors
    /// If every device is lost, or the call is refused early.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue.
    pub async fn reserve(&self, call: &Call) -> Result<ReservedSlot> {
        self.0.replicas.reserve(call).await.map(ReservedSlot)
    }

    /// Whether `call` may use `slot`. It may not where it has failed, or on a fallback device, while
    /// it has a better choice.
    pub fn suits(&self, slot: &ReservedSlot, call: &Call) -> bool {
        self.0.replicas.suits(&slot.0, call)
    }

    pub(super) fn has_fallback(&self) -> bool {
        self.0.replicas.desks().any(|desk| desk.is_fallback)
    }

    /// What the innermost layer wraps.
    pub(super) fn kernel(&self, info: &KernelInfo) -> Arc<dyn Kernel> {
        Arc::new(Dispatch { site: self.clone(), info: info.clone() })
    }
}

impl ReservedSlot {
    /// What most calls of this [size](Call::size) stay under on the slot's device, once it has had one.
    pub fn likely_cost(&self, size: usize) -> Option<Duration> {
        self.0.desk().at_most(size)
    }
}

struct Dispatch {
    site: Site,
    info: KernelInfo,
}

#[async_trait]
impl Kernel for Dispatch {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        // The run goes on when a layer drops this future, so the device must hear of it otherwise.
        let abandoned = call.own_token().drop_guard();
        let reply = self.site.0.replicas.call(call, &mut None).await;
        abandoned.disarm();
        reply
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Site").field("node", &self.node()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ReservedSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReservedSlot").field(&self.0.desk().device.name).finish()
    }
}
