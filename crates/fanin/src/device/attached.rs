use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use fanin_pool::{Pool, SpinPolicy};
use futures::FutureExt;
use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::bookings::{Backlog, Bookings};
use super::{Device, Health, Workers, host};
use crate::admission::{Bounds, Turnstile};
use crate::error::error;
use crate::{MemoryBudget, Priority, Result};

/// A device, with what its executor keeps for it.
pub(crate) struct Attached {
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
    /// The one queue before the device, if it limits its calls.
    pub(super) queue: Option<Turnstile>,
    pub(super) bookings: Mutex<Bookings>,
    pub(super) load: Load,
    slots: Option<NonZeroUsize>,
    memory_used: AtomicU64,
    /// The application's pool, which the executor uses in place of its own and does not stop.
    given_pool: Option<Pool>,
    own_pool: OnceLock<Pool>,
    /// Keeps two first callers from each starting a pool.
    starting: Mutex<()>,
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
pub(crate) struct Allotment {
    pub(crate) group: Arc<str>,
    pub(crate) name: Arc<str>,
    pub(crate) threads: NonZeroUsize,
    pub(crate) slots: Option<NonZeroUsize>,
    pub(crate) memory: Option<u64>,
    pub(crate) budget: MemoryBudget,
    pub(crate) pool: Option<Pool>,
    pub(crate) use_spawn_blocking: bool,
    pub(crate) clock: Arc<AtomicU64>,
}

impl Attached {
    pub(crate) fn new(device: Arc<dyn Device>, allotment: Allotment) -> Self {
        let Allotment {
            group,
            name,
            threads,
            slots,
            memory,
            budget,
            pool,
            use_spawn_blocking,
            clock,
        } = allotment;
        Self {
            health: Health::new(name.clone()),
            group,
            name,
            device,
            threads,
            memory_limit: memory,
            budget,
            queue: slots.map(|slots| Turnstile::new(Bounds { running: slots.get(), queued: 0 })),
            bookings: Mutex::default(),
            load: Load { clock, ..Load::default() },
            slots,
            memory_used: 0.into(),
            given_pool: pool,
            own_pool: OnceLock::new(),
            starting: Mutex::default(),
            on_tokio: use_spawn_blocking.then(|| Workers::on_tokio(slots.unwrap_or(threads))),
            stopped: OnceCell::new(),
        }
    }

    pub(crate) fn workers(&self) -> io::Result<Workers> {
        self.on_tokio.clone().map_or_else(|| self.pool().cloned().map(Workers::on_pool), Ok)
    }

    /// Starts the threads if nobody has yet.
    pub(crate) fn pool(&self) -> io::Result<&Pool> {
        if let Some(pool) = self.given_pool.as_ref().or(self.own_pool.get()) {
            return Ok(pool);
        }
        let _starting = self.starting.lock();
        if let Some(pool) = self.own_pool.get() {
            return Ok(pool);
        }
        // Other devices' workers mostly wait for something, and spinning would take its cores.
        let spin =
            if *self.name == *host::BLOCKING { SpinPolicy::default() } else { SpinPolicy::NEVER };
        let threads = self.slots.unwrap_or(self.threads).get();
        let pool = Pool::builder()
            .name(format!("fanin-{}", self.name))
            .threads(threads)
            .spin(spin)
            .build()?;
        Ok(self.own_pool.get_or_init(|| pool))
    }

    pub(crate) fn started_pool(&self) -> Option<&Pool> {
        self.own_pool.get()
    }

    pub(crate) fn busy_slots(&self) -> usize {
        self.queue.as_ref().map_or(0, Turnstile::running)
    }

    pub(super) fn backlog(&self, lane: usize, priority: Priority, now: Instant) -> Backlog {
        let Some(slots) = self.slots else { return Backlog::default() };
        self.bookings.lock().ahead_of(lane, priority, slots.get(), now)
    }

    /// Calls that wait for the device or are in it.
    pub(crate) fn outstanding(&self) -> usize {
        self.load.outstanding.load(Relaxed)
    }

    pub(crate) fn calls(&self) -> u64 {
        self.load.calls.load(Relaxed)
    }

    pub(crate) fn last_used(&self) -> u64 {
        self.load.last_used.load(Relaxed)
    }

    pub(crate) fn memory_used(&self) -> u64 {
        self.memory_used.load(Relaxed)
    }

    /// The work is polled first, so that a device's own error for a call is the one reported.
    pub(crate) async fn unless_lost<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        match select(pin!(work), pin!(self.health.lost())).await {
            Either::Left((output, _)) => Ok(output),
            Either::Right((fault, _)) => Err(fault),
        }
    }

    /// Stops the device, unless an earlier call has. Its panic must not keep others from stopping.
    pub(crate) async fn stop(&self) {
        let stop = async || _ = AssertUnwindSafe(self.device.stop()).catch_unwind().await;
        self.stopped.get_or_init(stop).await;
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.initialized()
    }
}

/// A kernel's share of its device's memory.
#[derive(Debug)]
pub(crate) struct Reservation {
    device: Arc<Attached>,
    bytes: u64,
}

impl Reservation {
    pub(super) fn new(device: &Arc<Attached>) -> Self {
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

impl Drop for Reservation {
    fn drop(&mut self) {
        self.device.memory_used.fetch_sub(self.bytes, Relaxed);
    }
}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&self.name)
            .field("threads", &self.threads)
            .field("slots", &self.slots)
            .finish()
    }
}
