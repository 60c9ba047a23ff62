/// How much a device can do at once, and how much CPU and memory it has.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceInfo {
    pub(crate) slots: Option<usize>,
    pub(crate) partial_batches: Option<usize>,
    pub(crate) cpu: CpuClaim,
    pub(crate) memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CpuClaim {
    #[default]
    None,
    EvenShare,
    Threads(usize),
}

impl DeviceInfo {
    /// A device that takes any number of calls at once and no share of the thread budget.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes at most `slots` calls at once. The rest wait in the executor, by priority and then
    /// arrival, and leave the queue when their run is cancelled.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = Some(slots);
        self
    }

    /// For a device that has a queue of its own behind its slots, as a server or a GPU does. Calls that went straight
    /// there would never wait, and so never be joined. With this, a node that [batches](crate::Batching) has at most
    /// `batches` in the device that are not full, and its other calls wait until one ends or they fill a batch.
    pub fn partial_batches(mut self, batches: usize) -> Self {
        self.partial_batches = Some(batches.max(1));
        self
    }

    /// Computes on the CPU, with an even share of what is left of the thread budget. Unless
    /// [`DeviceInfo::slots`] says otherwise, it takes one call for each thread.
    pub fn shares_cpu(mut self) -> Self {
        self.cpu = CpuClaim::EvenShare;
        self
    }

    /// As [`DeviceInfo::shares_cpu`], with exactly this many threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.cpu = CpuClaim::Threads(threads);
        self
    }

    /// Has this many bytes for loaded programs, which claim them with
    /// [`LoadContext::reserve_memory`](crate::LoadContext::reserve_memory).
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }
}
