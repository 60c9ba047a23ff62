//! What a device is told and offered when it loads a program.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::attached::DeviceMemory;
use super::shared::SharedValue;
use super::{AttachedDevice, DeviceBinding, Health, Program, Workers};
use crate::{Data, Error, ErrorKind, MemoryBudget, Result};

/// All that it takes to load one node on a device.
pub(crate) struct NodeSpec {
    pub(crate) name: Arc<str>,
    pub(crate) program: Program,
    pub(crate) copies: usize,
    /// For each wired input, its port if it is wired by name, and its value if it is a constant.
    pub(crate) inputs: Vec<(Option<Arc<str>>, Option<Data>)>,
    pub(crate) output_count: usize,
    pub(crate) transfers: Transfers,
    /// The plan that the node is in, for [`LoadContext::load_graph`].
    pub(crate) plan: Arc<dyn Any + Send + Sync>,
    /// Unloading and shutdown wait until these are dropped.
    pub(crate) _tracked: Arc<[TaskTrackerToken]>,
}

/// Which tensors need not pass through the host between two nodes.
#[derive(Clone, Copy)]
pub(crate) struct Transfers {
    pub(crate) keeps_resident: bool,
    pub(crate) copies_peer_to_peer: bool,
}

/// Where a program is being loaded, and what the executor offers its device.
pub struct LoadContext<'a> {
    pub(crate) node: &'a NodeSpec,
    pub(crate) binding: &'a DeviceBinding,
    device: &'a AttachedDevice,
    /// Which of the node's copies is being loaded.
    copy: usize,
    claims: Mutex<Claims>,
}

/// What one kernel has of its device.
pub(super) struct Claims {
    memory: DeviceMemory,
    shared: Vec<Arc<SharedValue>>,
}

impl<'a> LoadContext<'a> {
    pub(super) fn new(node: &'a NodeSpec, binding: &'a DeviceBinding, copy: usize) -> Self {
        let device = &binding.device;
        let claims = Claims { memory: DeviceMemory::new(device), shared: Vec::new() };
        Self { node, binding, device, copy, claims: claims.into() }
    }

    pub(super) fn into_claims(self) -> Claims {
        self.claims.into_inner()
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        &self.node.name
    }

    /// The name under which the executor knows the device.
    pub fn device(&self) -> &str {
        &self.device.name
    }

    /// How many values are wired to the node's inputs.
    pub fn input_count(&self) -> usize {
        self.node.inputs.len()
    }

    /// How many outputs the node names. A kernel without a signature must return that many.
    pub fn output_count(&self) -> usize {
        self.node.output_count
    }

    /// The constant wired to the kernel's input at `index`, or by the name `port`, if it is one.
    ///
    /// A device can upload or pack it now: it is the same on every call.
    pub fn constant(&self, index: usize, port: &str) -> Option<&Data> {
        let inputs = &self.node.inputs;
        let by_position = inputs.get(index).filter(|(name, _)| name.is_none());
        let by_name = || inputs.iter().find(|(name, _)| name.as_deref() == Some(port));
        by_position.or_else(by_name)?.1.as_ref()
    }

    /// Claims `bytes` of the device's [memory](crate::DeviceInfo::memory) until the kernel is dropped
    /// or its load fails. Call it before allocating them.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), with the figures, if they are not free.
    pub fn reserve_memory(&self, bytes: u64) -> Result<()> {
        self.claims.lock().memory.grow(bytes)
    }

    /// Loads something once for all kernels on this device that ask with an equal `key`, in any plan, as for a model's
    /// weights. It is dropped with the last of them. Each of a node's [copies](crate::graph::NodeBuilder::copies) gets
    /// its own.
    ///
    /// The value claims `bytes` of the device's memory, as [`LoadContext::reserve_memory`] would, before `load` is
    /// called. Whoever asks while it loads waits for it.
    ///
    /// # Errors
    /// If the bytes are not free, or what `load` returns. The next to ask then tries again.
    ///
    /// # Cancel safety
    /// If the future is dropped, another that waits takes the loading over.
    pub async fn share<K, T, Fut>(
        &self,
        key: K,
        bytes: u64,
        load: impl FnOnce() -> Fut,
    ) -> anyhow::Result<Arc<T>>
    where
        K: PartialEq + Send + Sync + 'static,
        T: Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let shared = self.device.shared.get((key, self.copy, TypeId::of::<T>()));
        let (value, _) = (shared.loaded)
            .get_or_try_init(|| async {
                let mut memory = DeviceMemory::new(&self.binding.device);
                memory.grow(bytes)?;
                anyhow::Ok((Arc::new(load().await?) as _, memory))
            })
            .await?;
        let value = value.clone().downcast().expect("its type is part of its key");
        self.claims.lock().shared.push(shared);
        Ok(value)
    }

    /// The executor's budget of host memory. [Hold](MemoryBudget::hold) there what the loaded program
    /// really occupies, and keep the reservation in its kernel.
    pub fn memory(&self) -> &MemoryBudget {
        &self.device.budget
    }

    /// The handle on which the device reports a fatal fault.
    pub fn health(&self) -> Health {
        self.device.health.clone()
    }

    /// How many threads the device may compute on: its share of the executor's budget.
    pub fn threads(&self) -> usize {
        self.device.threads.get()
    }

    /// Threads for the device's blocking work, one for each slot, started on first request and
    /// shared by all its kernels. A device without a limit on slots gets [`LoadContext::threads`].
    ///
    /// # Errors
    /// If the OS refuses a thread.
    pub fn workers(&self) -> Result<Workers> {
        let workers = self.device.workers();
        workers
            .map_err(|cause| Error::caused_by(ErrorKind::LoadFailed, "cannot start threads", cause))
    }
}

impl fmt::Debug for LoadContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadContext")
            .field("node", &self.node())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
