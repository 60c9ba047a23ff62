use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Attached, Health, Reservation, Workers};
use crate::engine::{Loaded, Loader};
use crate::graph::{Node, Origin};
use crate::{Data, Error, ErrorKind, Graph, Limits, MemoryBudget, Plan, Result};

/// Where a program is being loaded, and what the executor offers its device.
pub struct LoadContext<'a> {
    loader: &'a Loader<'a>,
    node: &'a Node,
    device: &'a Attached,
    reserved: Mutex<Reservation>,
    inner_plans: Mutex<Vec<Weak<Loaded>>>,
}

impl<'a> LoadContext<'a> {
    pub(crate) fn new(loader: &'a Loader<'a>, node: &'a Node, device: &'a Arc<Attached>) -> Self {
        let reserved = Reservation::new(device).into();
        Self { loader, node, device, reserved, inner_plans: Mutex::default() }
    }

    /// What the device has claimed and loaded.
    pub(crate) fn finish(self) -> (Reservation, Vec<Weak<Loaded>>) {
        (self.reserved.into_inner(), self.inner_plans.into_inner())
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
        self.node.outputs.values().len()
    }

    /// The constant wired to the kernel's input at `index`, or by the name `port`, if it is one.
    ///
    /// A device can upload or pack it now: it is the same on every call.
    pub fn constant(&self, index: usize, port: &str) -> Option<&Data> {
        let inputs = &self.node.inputs;
        let by_position = inputs.get(index).filter(|input| input.port.is_none());
        let input = by_position
            .or_else(|| inputs.iter().find(|input| input.port.as_deref() == Some(port)))?;
        match &self.loader.graph.value(input.value).origin {
            Origin::Constant(data) => Some(data),
            Origin::Input | Origin::Node(_) => None,
        }
    }

    /// Claims `bytes` of the device's [memory](crate::DeviceInfo::memory) until the kernel is dropped
    /// or its load fails. Call it before allocating them.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), with the figures, if they are not free.
    pub fn reserve_memory(&self, bytes: u64) -> Result<()> {
        self.reserved.lock().grow(bytes)
    }

    /// The executor's budget of host memory. [Hold](MemoryBudget::hold) there what the loaded program
    /// really occupies, and keep the reservation in its kernel.
    pub fn memory(&self) -> &MemoryBudget {
        &self.device.budget
    }

    /// Loads another graph on the same executor, for the kernel to keep and run with
    /// [`Call::run`](crate::Call::run). The outer plan is ready only while this one is, and its
    /// unloading waits for this one's tasks.
    ///
    /// # Errors
    /// As [`Executor::load`](crate::Executor::load).
    ///
    /// # Cancel safety
    /// As [`Executor::load`](crate::Executor::load).
    pub async fn load_graph(&self, graph: &Graph) -> Result<Plan> {
        let Loader { executor, family, .. } = self.loader;
        let plan = Plan::load(executor, graph, Limits::new(), &family.trackers).await?;
        self.inner_plans.lock().push(Arc::downgrade(&plan.current()));
        Ok(plan)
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
