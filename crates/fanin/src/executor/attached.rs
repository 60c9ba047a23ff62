use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use fanin_pool::{Pool, SpinPolicy};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{Device, Workers, host};

/// A device, with what its executor keeps for it.
pub(crate) struct Attached {
    pub(crate) name: Arc<str>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) threads: NonZeroUsize,
    /// The one queue before the device, if it limits its calls.
    pub(crate) queue: Option<Arc<Semaphore>>,
    slots: Option<NonZeroUsize>,
    /// The application's pool, which the executor uses in place of its own and does not stop.
    pub(super) given_pool: Option<Pool>,
    own_pool: OnceLock<Pool>,
    /// Keeps two first callers from each starting a pool.
    starting: Mutex<()>,
    on_tokio: Option<Workers>,
}

impl Attached {
    pub(super) fn new(
        name: Arc<str>,
        device: Arc<dyn Device>,
        threads: NonZeroUsize,
        slots: Option<NonZeroUsize>,
        use_spawn_blocking: bool,
    ) -> Self {
        let queue = slots.map(|slots| Arc::new(Semaphore::new(slots.get())));
        let on_tokio = use_spawn_blocking.then(|| Workers::on_tokio(slots.unwrap_or(threads)));
        Self {
            name,
            device,
            threads,
            queue,
            slots,
            given_pool: None,
            own_pool: OnceLock::new(),
            starting: Mutex::default(),
            on_tokio,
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

    pub(super) fn started_pool(&self) -> Option<&Pool> {
        self.own_pool.get()
    }

    pub(super) fn busy_slots(&self) -> usize {
        let free = self.queue.as_ref().map_or(0, |queue| queue.available_permits());
        self.slots.map_or(0, NonZeroUsize::get) - free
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
