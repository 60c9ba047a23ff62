use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use fanin_pool::{Pool, SpinPolicy};
use fanin_tensor::BufferPool;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::Executor;
use crate::base::{Tasks, error};
use crate::compile::Options;
use crate::device::{AttachedDevice, CpuClaim, DeviceConfig, Transfers, host};
use crate::kernel::{LazyPool, Resources};
use crate::limit::{Limiter, Tenants};
use crate::run::ExecutorShared;
use crate::{Device, DeviceInfo, Host, Limits, MemoryBudget, Result, TenantLimits, memory};

/// The position of the last built-in device. The application's follow.
const BLOCKING_DEVICE: usize = 1;

/// Options for an [`Executor`].
#[must_use]
pub struct ExecutorBuilder {
    devices: Vec<(Arc<str>, Arc<dyn Device>)>,
    threads: Option<usize>,
    memory: Option<MemoryBudget>,
    pool: Option<Pool>,
    runtime: Option<Handle>,
    max_idle_states: usize,
    max_idle_bytes: Option<usize>,
    options: Options,
    use_spawn_blocking: bool,
    has_static_assignment: bool,
    limits: Limits,
    tenants: Tenants,
    measures: bool,
}

impl ExecutorBuilder {
    pub(super) fn new() -> Self {
        Self {
            devices: Vec::new(),
            threads: None,
            memory: None,
            pool: None,
            runtime: None,
            max_idle_states: 128,
            max_idle_bytes: None,
            options: Options {
                fuses_chains: false,
                refuses_early: false,
                transfers: Transfers { keeps_resident: true, copies_peer_to_peer: true },
            },
            use_spawn_blocking: false,
            limits: Limits::new(),
            tenants: Tenants::default(),
            measures: false,
            has_static_assignment: false,
        }
    }

    /// Adds a device, which nodes choose with [`NodeBuilder::on`](crate::graph::NodeBuilder::on).
    ///
    /// Several devices under one name are replicas: a node is loaded on them all, and each call goes
    /// to one. Alone they are called `name:0`, `name:1` and so on.
    pub fn device(mut self, name: impl Into<Arc<str>>, device: impl Device) -> Self {
        self.devices.push((name.into(), Arc::new(device)));
        self
    }

    /// Limits the runs of all plans together.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Sets the weight and the limits of the [tenant](crate::Request::tenant) called `name`.
    pub fn tenant(mut self, name: impl Into<Arc<str>>, limits: TenantLimits) -> Self {
        self.tenants.named.insert(name.into(), limits);
        self
    }

    /// Sets the weight and the limits that each other tenant has. Runs without a tenant have a weight of 1, and no limits
    /// but the executor's and their plan's.
    pub fn other_tenants(mut self, limits: TenantLimits) -> Self {
        self.tenants.others = limits;
        self
    }

    /// Times every call, and rejects a run once those times show that it would miss its deadline,
    /// so that devices work only for runs that can still be answered. Off by default. Runs without
    /// a deadline and the steps of a [sequence](crate::Sequence) are never rejected early.
    ///
    /// The error is [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded) if a call's work alone
    /// takes too long. That needs all of this evidence:
    ///
    /// - The call's size reflects its work. That holds for tensors, but not if the call has a Rust
    ///   value, a context or a single integer, unless the node reports a
    ///   [`work_size`](crate::graph::NodeBuilder::work_size).
    /// - At least two recent calls were no larger.
    /// - No recent call of that size or more was fast enough.
    ///
    /// The error is [`Overloaded`](crate::ErrorKind::Overloaded) if the wait for a device is too
    /// long. The estimated wait counts the running calls, and the waiting calls of the same plan
    /// and tenant that have at least the same priority.
    ///
    /// A call that would queue behind such waiting calls needs two safety margins. It is assumed to
    /// take as long as the node's slowest recent calls, since small calls would otherwise keep the
    /// queue too long for any large call to be accepted. It must also leave time for the nodes
    /// after it. Each margin is capped at a quarter of the time left.
    ///
    /// A node that has been idle for a second forgets its times, so a device that has recovered is
    /// tried again.
    pub fn refuse_early(mut self, refuses: bool) -> Self {
        self.options.refuses_early = refuses;
        self
    }

    /// Counts and times every run and node for [`Executor::metrics`]. Off by default, as it reads the
    /// clock for each node.
    pub fn measure(mut self, measures: bool) -> Self {
        self.measures = measures;
        self
    }

    /// The thread budget: CPU engines divide it among them, and as many blocking closures may run
    /// at once. The default is the number of cores that the process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Sets the [memory budget](MemoryBudget): how many bytes loaded programs, running calls and
    /// large buffers may use together. A call waits for memory that other calls hold. A call that
    /// can never fit fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory), without affecting
    /// the others.
    ///
    /// On Linux the default is 80% of what the process can still get when the executor is built.
    /// That is the least of these, each minus what the process already uses:
    ///
    /// - the machine's memory;
    /// - the limits of the process's control group and that group's parents;
    /// - `RLIMIT_AS` and `RLIMIT_DATA`, also minus what the executor's threads will map.
    ///
    /// On macOS and Windows the default is 80% of the machine's memory.
    ///
    /// Each executor has a separate budget, so let them [share one](Self::share_memory) if a
    /// process has several.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(MemoryBudget::new(bytes));
        self
    }

    /// Draws on [another executor's budget](Executor::memory), in place of one of its own.
    pub fn share_memory(mut self, budget: &MemoryBudget) -> Self {
        self.memory = Some(budget.another_handle());
        self
    }

    /// Runs blocking closures on this pool, one for each of its threads, in place of a pool of the
    /// executor's own. Use it to choose cores, priority or spinning, or to share threads with other
    /// work. Shutting the executor down leaves the pool running.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Runs every node on this runtime, in place of the one that starts each run.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// How many execution states each plan keeps for reuse on each runtime. It does not limit how
    /// many runs may be in flight. The default is 128.
    pub fn max_idle_states(mut self, states: usize) -> Self {
        self.max_idle_states = states;
        self
    }

    /// How many bytes of tensor buffers are kept for reuse. The default is 256 MiB, or a sixteenth of the
    /// [memory budget](Self::memory) if that is less.
    pub fn max_idle_bytes(mut self, bytes: usize) -> Self {
        self.max_idle_bytes = Some(bytes);
        self
    }

    /// Runs a node in its parent's task where each is the other's only neighbour, which saves a
    /// wake-up for each node of a straight chain. Off by default.
    pub fn fuse_chains(mut self, fuse: bool) -> Self {
        self.options.fuses_chains = fuse;
        self
    }

    /// Deals runs over replicas in turn, and keeps each on its set: the Nth replica of every node,
    /// or another if that one is lost. Off by default, when each call goes where it is served best.
    pub fn static_assignment(mut self, is_static: bool) -> Self {
        self.has_static_assignment = is_static;
        self
    }

    /// Whether a tensor stays on its device for the next node there. On by default. Off,
    /// it passes through the host between nodes of one device.
    pub fn keep_resident(mut self, keep: bool) -> Self {
        self.options.transfers.keeps_resident = keep;
        self
    }

    /// Whether a tensor goes straight to another device that can copy it. On by default.
    pub fn peer_copies(mut self, allow: bool) -> Self {
        self.options.transfers.copies_peer_to_peer = allow;
        self
    }

    /// Moves blocking work from the executor's threads to as many of Tokio's blocking threads.
    ///
    /// For tests under `start_paused`: a paused clock jumps ahead while other threads work, but
    /// waits for `spawn_blocking`.
    pub fn use_spawn_blocking(mut self, use_it: bool) -> Self {
        self.use_spawn_blocking = use_it;
        self
    }

    /// Builds the executor. No thread starts until a graph needs one, and it inherits the affinity and
    /// priority of the thread that asks; give a [`pool`](Self::pool) to fix those.
    ///
    /// # Errors
    /// [`InvalidOptions`](crate::ErrorKind::InvalidOptions) for an empty or taken device name,
    /// or zero threads, slots, running runs, bytes of runs or weight of a tenant.
    pub fn build(self) -> Result<Executor> {
        self.tenants.check()?;
        let budget = match self.threads {
            Some(threads) => count(threads, format_args!("the executor's threads"))?,
            None => std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
        };
        let memory =
            self.memory.unwrap_or_else(|| MemoryBudget::new(memory::default_limit(budget)));
        let max_idle_bytes =
            (self.max_idle_bytes).unwrap_or_else(|| (memory.limit() / 16).min(256 << 20) as usize);
        let built_in: [(Arc<str>, Arc<dyn Device>); 2] = [
            (host::ASYNC.into(), Arc::new(Host::new())),
            (
                host::BLOCKING.into(),
                Arc::new(Host::new().slots(self.pool.as_ref().map_or(budget.get(), Pool::threads))),
            ),
        ];
        let named: Vec<_> = built_in.into_iter().chain(self.devices).collect();
        let infos: Vec<_> = named.iter().map(|(_, device)| device.info()).collect();
        let even_share = even_share(budget, &infos);

        let groups: Vec<_> = named.iter().map(|(group, _)| group.clone()).collect();
        let (clock, tasks) = (Arc::default(), Tasks::default());
        let mut devices = Vec::new();
        for (index, ((group, device), info)) in named.into_iter().zip(infos).enumerate() {
            let name = own_name(&groups, index)?;
            let threads = match info.cpu {
                CpuClaim::None => budget,
                CpuClaim::EvenShare => even_share,
                CpuClaim::Threads(own) => {
                    count(own, format_args!("the threads of device {name:?}"))?
                }
            };
            let slots = match info.slots {
                Some(slots) => Some(count(slots, format_args!("the slots of device {name:?}"))?),
                None => (info.cpu != CpuClaim::None).then_some(threads),
            };
            // Other devices' workers mostly wait for something, and spinning would take its cores.
            let spin =
                if index == BLOCKING_DEVICE { SpinPolicy::default() } else { SpinPolicy::NEVER };
            let own_pool = Pool::builder()
                .name(format!("fanin-{name}"))
                .threads(slots.unwrap_or(threads).get());
            let given_pool = self.pool.clone().filter(|_| index == BLOCKING_DEVICE);
            let config = DeviceConfig {
                group,
                name,
                threads,
                slots,
                partial_batches: info.partial_batches,
                memory: info.memory,
                budget: memory.another_handle(),
                pool: given_pool
                    .map_or_else(|| LazyPool::new(own_pool.spin(spin)), LazyPool::Given),
                is_built_in: index <= BLOCKING_DEVICE,
                blocking_tasks: self.use_spawn_blocking.then(|| tasks.clone()),
                clock: Arc::clone(&clock),
            };
            devices.push(Arc::new(AttachedDevice::new(device, config)));
        }

        Ok(Executor(Arc::new(ExecutorShared {
            admission: Limiter::new(self.limits.for_executor(memory.limit())?),
            limits: self.limits,
            tenants: self.tenants,
            resources: Resources {
                memory,
                compute_pool: devices[BLOCKING_DEVICE].pool.clone(),
                tasks,
            },
            devices,
            buffers: BufferPool::new(max_idle_bytes),
            runtime: self.runtime,
            options: self.options,
            max_idle_states: self.max_idle_states,
            has_static_assignment: self.has_static_assignment,
            counters: Default::default(),
            periods: Arc::default(),
            meters: self.measures.then(Default::default),
            plans: Default::default(),
        })))
    }
}

/// The name of the device at `index`, numbered if others are in its group.
fn own_name(groups: &[Arc<str>], index: usize) -> Result<Arc<str>> {
    let group = &groups[index];
    let count = |groups: &[Arc<str>]| groups.iter().filter(|other| *other == group).count();
    let numbered: Arc<str> = format!("{group}:{}", count(&groups[..index])).into();
    match count(groups) {
        _ if group.is_empty() => Err(error!(InvalidOptions, "a device has an empty name")),
        1 => Ok(group.clone()),
        _ if index <= BLOCKING_DEVICE => {
            Err(error!(InvalidOptions, "there is a device named {group:?} already"))
        }
        _ if groups.contains(&numbered) => {
            Err(error!(InvalidOptions, "there is a device named {numbered:?} already"))
        }
        _ => Ok(numbered),
    }
}

/// What each device that asks for a share gets, after those that ask for a number.
fn even_share(budget: NonZeroUsize, devices: &[DeviceInfo]) -> NonZeroUsize {
    let left = devices.iter().fold(budget.get(), |left, info| match info.cpu {
        CpuClaim::Threads(threads) => left.saturating_sub(threads),
        CpuClaim::None | CpuClaim::EvenShare => left,
    });
    let sharing = devices.iter().filter(|info| info.cpu == CpuClaim::EvenShare).count();
    NonZeroUsize::new(left / sharing.max(1)).unwrap_or(NonZeroUsize::MIN)
}

fn count(given: usize, what: fmt::Arguments<'_>) -> Result<NonZeroUsize> {
    const MAX: usize = Semaphore::MAX_PERMITS;
    NonZeroUsize::new(given)
        .filter(|_| given <= MAX)
        .ok_or_else(|| error!(InvalidOptions, "{what} must be from 1 to {MAX}, not {given}"))
}

impl fmt::Debug for ExecutorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecutorBuilder").finish_non_exhaustive()
    }
}
