use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{Device, Workers};

/// A device, with what its executor keeps for it.
pub(crate) struct Attached {
    pub(crate) name: Arc<str>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) threads: NonZeroUsize,
    /// The one queue before the device, if it limits its calls.
    pub(crate) queue: Option<Arc<Semaphore>>,
    slots: Option<NonZeroUsize>,
    workers: Mutex<Option<Workers>>,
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
        let workers = use_spawn_blocking.then(|| Workers::on_tokio(slots.unwrap_or(threads)));
        Self { name, device, threads, queue, slots, workers: workers.into() }
    }

    pub(crate) fn workers(&self) -> io::Result<Workers> {
        let mut workers = self.workers.lock();
        if let Some(started) = &*workers {
            return Ok(started.clone());
        }
        let name = format!("fanin-{}", self.name);
        Ok(workers.insert(Workers::start(&name, self.slots.unwrap_or(self.threads))?).clone())
    }

    pub(super) async fn stop_workers(&self) {
        let workers = self.workers.lock().clone();
        if let Some(workers) = workers {
            workers.stop().await;
        }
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
