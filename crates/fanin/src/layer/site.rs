use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, poll_fn};
use tokio::time::Instant;

use crate::base::Weigher;
use crate::device::{Choice, Replicas, SlotHolder};
use crate::kernel::CallToken;
use crate::{Call, Error, Kernel, KernelInfo, Port, Reply, Result};

/// The node that a layer wraps: its wiring, its devices, and what its calls cost. Cheap to clone.
#[derive(Clone)]
pub struct Site(Arc<Inner>);

struct Inner {
    node: Arc<str>,
    inputs: Vec<Option<SiteInput>>,
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    outputs: Vec<Option<SiteOutput>>,
    replicas: Replicas,
}

/// The value that one of a kernel's outputs is in the graph.
pub(crate) type SiteOutput = (Port, Weigher);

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
pub struct ReservedSlot(Choice);

impl Site {
    pub(crate) fn new(
        node: Arc<str>,
        inputs: Vec<Option<SiteInput>>,
        outputs: Vec<Option<SiteOutput>>,
        replicas: Replicas,
    ) -> Self {
        Self(Arc::new(Inner { node, inputs, outputs, replicas }))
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
        self.0.replicas.usable().any(|(index, _)| call.failures_at(index) == 0)
    }

    /// What a call of this [size](Call::size) has lately taken at least, on the fastest device. Zero
    /// if there is no evidence.
    pub fn least_cost(&self, size: usize) -> Duration {
        let now = Instant::now();
        self.0
            .replicas
            .usable()
            .map(|(_, binding)| binding.at_least(size, now))
            .min()
            .unwrap_or_default()
    }

    /// Chooses a device for `call` and waits in its queue, as the call itself would.
    ///
    /// # Errors
    /// If every device is lost, or the call is refused early.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue.
    pub async fn reserve(&self, call: &Call) -> Result<ReservedSlot> {
        self.reserve_for_batch(call, false).await
    }

    /// As [`Site::reserve`], within the device's limit on [partial batches](crate::DeviceInfo::partial_batches).
    pub(super) async fn reserve_for_batch(
        &self,
        call: &Call,
        is_partial: bool,
    ) -> Result<ReservedSlot> {
        self.0.replicas.reserve(call, is_partial).await.map(ReservedSlot)
    }

    /// Whether `call` may use `slot`. It may not where it has failed, or on a fallback device, while
    /// it has a better choice.
    pub fn suits(&self, slot: &ReservedSlot, call: &Call) -> bool {
        self.0.replicas.suits(&slot.0, call)
    }

    /// One for each of the kernel's outputs. One that the graph does not use has nothing.
    #[cfg(feature = "cache")]
    pub(super) fn outputs(&self) -> &[Option<SiteOutput>] {
        &self.0.outputs
    }

    /// The executor's budget, through a handle that counts for no device.
    #[cfg(feature = "cache")]
    pub(super) fn memory(&self) -> crate::MemoryBudget {
        self.0
            .replicas
            .bindings()
            .next()
            .expect("a node with layers has a device")
            .device
            .budget
            .another_handle()
    }

    pub(super) fn has_fallback(&self) -> bool {
        self.0.replicas.bindings().any(|binding| binding.is_fallback)
    }

    /// Whether calls may have to wait for one of its devices.
    pub(super) fn has_queue(&self) -> bool {
        self.limits_partial_batches()
            || self.0.replicas.bindings().any(|binding| binding.device.slots().is_some())
    }

    pub(super) fn limits_partial_batches(&self) -> bool {
        self.0.replicas.bindings().any(|binding| binding.device.partial_batches.is_some())
    }

    /// What the innermost layer wraps.
    pub(super) fn kernel(&self, info: &KernelInfo) -> Arc<dyn Kernel> {
        Arc::new(Dispatch { site: self.clone(), info: info.clone() })
    }
}

impl ReservedSlot {
    /// What most calls of this [size](Call::size) stay under on the slot's device, once it has had one.
    pub fn likely_cost(&self, size: usize) -> Option<Duration> {
        self.0.slot.binding.at_most(size, Instant::now())
    }
}

impl Call {
    /// Sends the call to the device on which `slot` is reserved, without queueing again.
    #[must_use]
    pub fn with_slot(mut self, slot: ReservedSlot) -> Self {
        self.set_reservation(slot.0);
        self
    }
}

/// Cancels a call whose future a layer drops. The run goes on, so the device would not hear of it otherwise.
struct CancelOnDrop(Option<Arc<CallToken>>);

impl CancelOnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(token) = &self.0 {
            token.cancel();
        }
    }
}

struct Dispatch {
    site: Site,
    info: KernelInfo,
}

impl Kernel for Dispatch {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    // Not an `async fn`, so that a closure's call does not make and move the large future of the other way.
    fn call<'a: 'b, 'b>(&'a self, mut call: Call) -> BoxFuture<'b, anyhow::Result<Reply>> {
        let (abandoned, replicas) = (CancelOnDrop(Some(call.own_token())), &self.site.0.replicas);
        let Some((kernel, binding)) = replicas.inline_kernel(&call) else {
            return Box::pin(async move {
                let reply = replicas.call(call, &SlotHolder::default()).await;
                abandoned.disarm();
                reply
            });
        };
        Box::pin(async move {
            call.note_queued_at(0);
            if call.is_cancelled() {
                return Err(Error::cancelled().into());
            }
            let _computing = call.probes().map(|probes| probes.call(&binding.device.name));
            let (mut calling, mut waiting) = (kernel.call(call), None);
            let reply = poll_fn(|cx| {
                let polled = calling.poll_unpin(cx);
                if polled.is_pending() {
                    waiting.get_or_insert_with(|| binding.untimed_wait());
                }
                polled
            });
            let reply = reply.await;
            abandoned.disarm();
            reply
        })
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Site").field("node", &self.node()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ReservedSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReservedSlot").field(&self.0.slot.binding.device.name).finish()
    }
}
