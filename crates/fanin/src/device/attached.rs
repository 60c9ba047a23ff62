//! A device, with what its executor keeps for it.

use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{fmt, io};

use futures::FutureExt;
use futures::future::{Either, select};
use tokio::sync::OnceCell;

use super::queue::DeviceQueue;
use super::shared::SharedValues;
use super::{Device, Health, Workers};
use crate::base::{Tasks, error};
use crate::kernel::LazyPool;
use crate::limit::Resource;
use crate::{Error, MemoryBudget, Result};

pub(crate) struct AttachedDevice {
    /// The name that it was added under, which its replicas share.
    pub(crate) group: Arc<str>,
    /// `group:N` if it has replicas.
    pub(crate) name: Arc<str>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) threads: NonZeroUsize,
    pub(crate) health: Health,
    pub(crate) memory_limit: Option<u64>,
    /// The executor's, through a handle that counts what this device holds.
    pub(crate) budget: MemoryBudget,
    pub(crate) pool: Arc<LazyPool>,
    /// A built-in device is never lost, and has no status that would show its load.
    pub(crate) is_built_in: bool,
    /// `None` if it takes any number of calls at once.
    pub(super) queue: Option<DeviceQueue>,
    /// As [`DeviceInfo::partial_batches`](crate::DeviceInfo::partial_batches), if its slots are more.
    pub(crate) partial_batches: Option<usize>,
    pub(super) load: Load,
    pub(super) shared: SharedValues,
    memory_used: AtomicU64,
    on_tokio: Option<Workers>,
    stopped: OnceCell<()>,
}

/// What replicas are chosen by. None of it publishes memory.
#[derive(Default)]
pub(super) struct Load {
    pub(super) outstanding: AtomicUsize,
    pub(super) calls: AtomicU64,
    pub(super) last_used: AtomicU64,
    /// Counts choices over all the executor's devices, to order their last uses.
    pub(super) clock: Arc<AtomicU64>,
}

/// What the executor's builder has worked out for a device.
pub(crate) struct DeviceConfig {
    pub(crate) group: Arc<str>,
    pub(crate) name: Arc<str>,
    pub(crate) threads: NonZeroUsize,
    pub(crate) slots: Option<NonZeroUsize>,
    pub(crate) partial_batches: Option<usize>,
    pub(crate) memory: Option<u64>,
    pub(crate) budget: MemoryBudget,
    pub(crate) pool: LazyPool,
    pub(crate) is_built_in: bool,
    /// Given if blocking work goes to Tokio's threads.
    pub(crate) blocking_tasks: Option<Tasks>,
    pub(crate) clock: Arc<AtomicU64>,
}

impl AttachedDevice {
    pub(crate) fn new(device: Arc<dyn Device>, config: DeviceConfig) -> Self {
        let workers = config.slots.unwrap_or(config.threads);
        Self {
            health: Health::new(config.name.clone()),
            queue: config.slots.map(|slots| DeviceQueue::new(&config.name, slots.get())),
            partial_batches: (config.partial_batches)
                .filter(|&batches| config.slots.is_none_or(|slots| batches < slots.get())),
            group: config.group,
            name: config.name,
            device,
            threads: config.threads,
            memory_limit: config.memory,
            budget: config.budget,
            pool: config.pool.into(),
            is_built_in: config.is_built_in,
            load: Load { clock: config.clock, ..Load::default() },
            shared: SharedValues::default(),
            memory_used: 0.into(),
            on_tokio: config.blocking_tasks.map(|tasks| Workers::on_tokio(workers, tasks)),
            stopped: OnceCell::new(),
        }
    }

    pub(super) fn workers(&self) -> io::Result<Workers> {
        self.on_tokio.clone().map_or_else(|| self.pool.get().cloned().map(Workers::on_pool), Ok)
    }

    /// Its slots, if it has a limited number.
    pub(crate) fn slots(&self) -> Option<&Arc<Resource>> {
        self.queue.as_ref().map(|queue| &queue.resource)
    }

    pub(crate) fn busy_slots(&self) -> usize {
        self.queue.as_ref().map_or(0, DeviceQueue::busy_slots)
    }

    /// Calls that wait for the device or are in it.
    pub(crate) fn outstanding(&self) -> usize {
        self.load.outstanding.load(Relaxed)
    }

    pub(crate) fn calls(&self) -> u64 {
        self.load.calls.load(Relaxed)
    }

    pub(super) fn last_used(&self) -> u64 {
        self.load.last_used.load(Relaxed)
    }

    pub(crate) fn memory_used(&self) -> u64 {
        self.memory_used.load(Relaxed)
    }

    /// Gives `work` up when `fault` resolves. The work is polled first, so that a device's own error for a call is
    /// the one reported.
    pub(super) async fn unless<T>(
        &self,
        fault: impl Future<Output = Error>,
        work: impl Future<Output = T> + Unpin,
    ) -> Result<T> {
        if self.is_built_in {
            return Ok(work.await);
        }
        match select(work, pin!(fault)).await {
            Either::Left((output, _)) => Ok(output),
            Either::Right((fault, _)) => Err(fault),
        }
    }

    /// Stops the device, unless an earlier call has. Its panic must not keep others from stopping.
    pub(crate) async fn stop(&self) {
        let stop = async || {
            if let Err(payload) = AssertUnwindSafe(self.device.stop()).catch_unwind().await {
                tracing::error!(
                    device = &*self.name,
                    "its `stop` {}",
                    Error::from_panic(&*payload)
                );
            }
        };
        self.stopped.get_or_init(stop).await;
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.initialized()
    }
}

/// A kernel's share of its device's memory.
pub(super) struct DeviceMemory {
    device: Arc<AttachedDevice>,
    bytes: u64,
}

impl DeviceMemory {
    pub(super) fn new(device: &Arc<AttachedDevice>) -> Self {
        Self { device: device.clone(), bytes: 0 }
    }

    pub(super) fn grow(&mut self, bytes: u64) -> Result<()> {
        let (name, limit) = (&self.device.name, self.device.memory_limit.unwrap_or(u64::MAX));
        let fits = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= limit);
        self.device.memory_used.fetch_update(Relaxed, Relaxed, fits).map_err(|used| {
            let free = limit - used;
            error!(
                OutOfMemory,
                "it needs {bytes} bytes, but device {name:?} has {free} of {limit} free"
            )
        })?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.device.memory_used.fetch_sub(self.bytes, Relaxed);
    }
}

impl fmt::Debug for AttachedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&self.name)
            .field("threads", &self.threads)
            .field("slots", &self.queue.as_ref().map(|queue| queue.slots))
            .finish()
    }
}
