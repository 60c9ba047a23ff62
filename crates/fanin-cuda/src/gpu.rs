//! One open GPU, and how work gets onto its streams.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};

use anyhow::Result;
use fanin::{Health, MemorySpace};
use parking_lot::Mutex;

use crate::CudaBuilder;
use crate::constants::Constants;
use crate::driver::{Driver, Memory};
use crate::memory::Pool;
use crate::stream::{Fence, Job, Stream};
use crate::watcher::Watched;

/// Whatever can submit holds this, and the watcher ends after the last has gone.
pub(crate) struct Gpu {
    pub(crate) shared: Arc<Watched>,
    watcher: Thread,
    watching: Option<JoinHandle<()>>,
    pub(crate) space: MemorySpace,
    pub(crate) options: CudaBuilder,
    pub(crate) peers: Mutex<Vec<MemorySpace>>,
    pub(crate) constants: Constants,
    pub(crate) uploads: AtomicU64,
    pub(crate) downloads: AtomicU64,
    pub(crate) peer_copies: AtomicU64,
}

/// What a [`Cuda`](crate::Cuda) has done so far, and holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaStats {
    /// Tensors copied from the host.
    pub uploads: u64,
    /// Tensors copied to the host.
    pub downloads: u64,
    /// Tensors copied from another GPU.
    pub peer_copies: u64,
    /// Requests for memory that went to the driver, because the pools had no block.
    pub allocations: u64,
    /// Bytes of device memory in use.
    pub device_bytes: usize,
    /// Bytes of pinned memory in use.
    pub pinned_bytes: usize,
    /// Bytes of either that are kept for reuse.
    pub idle_bytes: usize,
}

impl Gpu {
    pub(crate) fn start(driver: Arc<dyn Driver>, options: CudaBuilder) -> Result<Self> {
        let name = format!("GPU {}", driver.info().ordinal);
        let shared = Arc::new(Watched {
            streams: (0..=options.streams).map(|_| Stream::new(&driver)).collect::<Result<_>>()?,
            device_memory: Pool::new(&driver, Memory::Device, options.max_idle_bytes),
            pinned_memory: Pool::new(&driver, Memory::Pinned, options.max_idle_bytes),
            driver,
            fault: OnceLock::new(),
            health: Mutex::default(),
            garbage: Mutex::default(),
            is_closed: false.into(),
        });
        let watched = shared.clone();
        let watcher = thread::Builder::new().name("fanin-cuda".into());
        let watching = watcher.spawn(move || watched.watch())?;
        let watcher = watching.thread().clone();
        for pool in [&shared.device_memory, &shared.pinned_memory] {
            _ = pool.janitor.set(watcher.clone());
        }
        let (peers, constants, uploads, downloads, peer_copies) = Default::default();
        let space = MemorySpace::new(name);
        Ok(Self {
            shared,
            watcher,
            watching: Some(watching),
            space,
            options,
            peers,
            constants,
            uploads,
            downloads,
            peer_copies,
        })
    }

    pub(crate) fn call_streams(&self) -> &[Arc<Stream>] {
        &self.shared.streams[..self.options.streams]
    }

    /// Claims a stream for one job: one that `fences` end on if it can, or else the least busy.
    pub(crate) fn claim<'a>(&self, fences: impl Iterator<Item = &'a Fence>) -> Claim<'_> {
        let streams = self.call_streams();
        for fence in fences.filter(|fence| fence.is_pending()) {
            if let Some(stream) = streams.iter().find(|own| Arc::ptr_eq(own, &fence.stream))
                && fence.claim_next()
            {
                return Claim { gpu: self, stream };
            }
        }
        loop {
            let loads = streams.iter().map(|stream| (stream.load(), stream));
            let (load, stream) = loads.min_by_key(|&(load, _)| load).expect("there is a stream");
            if stream.claim_at(load) {
                if load > 0 {
                    stream.seal();
                }
                return Claim { gpu: self, stream };
            }
        }
    }

    pub(crate) fn claim_for_queue(&self) -> Claim<'_> {
        let stream = &self.shared.streams[self.options.streams];
        stream.claim();
        Claim { gpu: self, stream }
    }

    /// Tells `health` of a fault for as long as the result is kept.
    pub(crate) fn report_to(&self, health: Health) -> Result<Arc<Health>> {
        let health = Arc::new(health);
        let mut all = self.shared.health.lock();
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&health));
        drop(all);
        match self.shared.fault.get() {
            Some(fault) => Err(health.fail(fault.clone()).into()),
            None => Ok(health),
        }
    }

    pub(crate) fn discard(&self, garbage: impl Any + Send) {
        self.shared.garbage.lock().push(Box::new(garbage));
        self.watcher.unpark();
    }

    /// Whether `bytes` more of pinned memory may go to somebody who can keep them.
    pub(crate) fn can_lend_pinned(&self, bytes: usize) -> bool {
        self.shared.pinned_memory.usage().busy.saturating_add(bytes)
            <= self.options.max_pinned_bytes
    }

    pub(crate) fn stats(&self) -> CudaStats {
        let [device, pinned] =
            [&self.shared.device_memory, &self.shared.pinned_memory].map(|pool| pool.usage());
        CudaStats {
            uploads: self.uploads.load(Relaxed),
            downloads: self.downloads.load(Relaxed),
            peer_copies: self.peer_copies.load(Relaxed),
            allocations: device.allocations + pinned.allocations,
            device_bytes: device.busy,
            pinned_bytes: pinned.busy,
            idle_bytes: device.idle + pinned.idle,
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Release);
        self.watcher.unpark();
        // Otherwise the watcher could still be in CUDA's libraries while `exit` takes them down.
        let is_idle = !self.shared.streams.iter().any(|stream| stream.has_jobs());
        if is_idle && thread::current().id() != self.watcher.id() {
            _ = self.watching.take().map(JoinHandle::join);
        }
    }
}

/// The right to enqueue one job's work on a stream.
#[must_use = "a stream looks busy until the job is submitted"]
pub(crate) struct Claim<'a> {
    gpu: &'a Gpu,
    pub(crate) stream: &'a Arc<Stream>,
}

impl Claim<'_> {
    /// `is_awaited` gives the job an event of its own, so that later work delays nobody who waits for it.
    pub(crate) fn submit(self, job: Job, is_awaited: bool) -> Fence {
        let fence = self.stream.submit(job);
        if is_awaited {
            self.stream.seal();
        }
        self.gpu.watcher.unpark();
        fence
    }
}
