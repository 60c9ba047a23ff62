use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::sync::{Arc, mpsc};
use std::{fmt, thread};

use crossbeam_deque::Worker;

use crate::placement::Placer;
use crate::pool::Shared;
use crate::spin::Spin;
use crate::worker::{self, Setup};
use crate::{Placement, Pool, SpinPolicy, denormals};

/// More than any machine has cores, so a larger number is a mistake.
const MAX_THREADS: usize = 4096;

/// Options for a [`Pool`].
#[derive(Clone)]
#[must_use]
pub struct PoolBuilder {
    name: String,
    threads: Option<usize>,
    stack_size: Option<usize>,
    spin: SpinPolicy,
    placement: Placement,
    flush_denormals: bool,
    setup: Setup,
}

impl PoolBuilder {
    pub(crate) fn new() -> Self {
        Self {
            name: "fanin".to_owned(),
            threads: None,
            stack_size: None,
            spin: SpinPolicy::default(),
            placement: Placement::Anywhere,
            flush_denormals: false,
            setup: Setup::default(),
        }
    }

    /// Names the threads `name-0`, `name-1` and so on. The default is `fanin`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The number of threads. The default is one for each core of [`Placement::Cores`], and
    /// otherwise what the affinity mask and the cgroup's CPU quota allow.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Each thread's stack, in bytes. The default is that of [`std::thread`].
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = Some(bytes);
        self
    }

    /// Runs on each thread, with its index, before its first job and before `build` returns.
    pub fn on_start(mut self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.setup.on_start = Some(Arc::new(hook));
        self
    }

    /// Runs on each thread that started, with its index, after its last job.
    pub fn on_stop(mut self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.setup.on_stop = Some(Arc::new(hook));
        self
    }

    /// How long idle workers spin. [`Pool::set_spin`] changes it later.
    pub fn spin(mut self, policy: SpinPolicy) -> Self {
        self.spin = policy;
        self
    }

    /// Which cores the threads run on. [`Pool::set_placement`] changes it later.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.placement = placement;
        self
    }

    /// Gives the threads the OS's lowest ordinary priority, so that async workers get a core as soon
    /// as they want one. So do other processes: on a shared machine the pool may starve.
    pub fn low_priority(mut self, low: bool) -> Self {
        self.setup.low_priority = low;
        self
    }

    /// Treats subnormal floats as zero in all of the pool's work, which some CPUs compute tens of
    /// times faster. A thread that helps with its own launch does so too, until the launch returns.
    /// Written for x86-64 and AArch64, and tested on x86-64 only.
    ///
    /// # Safety
    /// Rust assumes the default floating-point mode, and calls running Rust code in any other
    /// undefined behaviour, even if it is restored afterwards: the compiler may fold or move
    /// arithmetic as if subnormals were kept. The caller accepts that for every job, shard and hook
    /// of this pool, and for threads that these start, which
    /// inherit the mode (other pools' excepted). The caller must make sure that none relies on subnormal results for memory safety.
    #[expect(unsafe_code)]
    pub unsafe fn flush_denormals(mut self) -> Self {
        self.flush_denormals = true;
        self
    }

    /// Starts the threads, and waits until each has run its start hook. They inherit the calling
    /// thread's affinity mask and priority.
    ///
    /// # Errors
    /// If the number of threads is not from 1 to 4,096, a core is not allowed, the platform lacks
    /// an option, the OS refuses, or a start hook panics. Threads that had started then exit.
    pub fn build(self) -> io::Result<Pool> {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = match (self.threads, &self.placement) {
            (Some(threads), _) => threads,
            (None, Placement::Cores(listed)) => listed.len().max(1),
            (None, _) => cores,
        };
        if !(1..=MAX_THREADS).contains(&threads) {
            let message =
                format!("a pool must have from 1 to {MAX_THREADS} threads, not {threads}");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        if self.flush_denormals && !denormals::IS_SUPPORTED {
            let message = format!("denormals cannot be flushed on {}", std::env::consts::ARCH);
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        }

        let queues: Vec<_> = (0..threads).map(|_| Worker::new_fifo()).collect();
        let stealers = queues.iter().map(Worker::stealer).collect();
        let placer = Placer::new(threads, &self.placement)?;
        let spin = Spin::new(self.spin, threads, cores);
        let shared = Arc::new(Shared::new(stealers, placer, spin, self.flush_denormals));

        let setup = Arc::new(self.setup);
        let (report, reports) = mpsc::channel();
        let started = queues.into_iter().enumerate().try_for_each(|(index, queue)| {
            let thread =
                thread::Builder::new().name(format!("{}-{index}", self.name.replace('\0', "")));
            let thread = self.stack_size.into_iter().fold(thread, thread::Builder::stack_size);
            let (shared, setup, report) = (shared.clone(), setup.clone(), report.clone());
            thread.spawn(move || worker::live(shared, index, queue, &setup, report)).map(drop)
        });
        drop(report);
        started
            .and_then(|()| reports.iter().collect())
            .inspect_err(|_| shared.sleep.abandon())
            .map(|()| Pool::new(shared))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
