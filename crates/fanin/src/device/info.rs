//! What devices and kernels tell the executor about themselves.

use crate::{MemorySpace, Program, Signature};

/// How much a device can do at once, and how much CPU and memory it has.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceInfo {
    pub(crate) slots: Option<usize>,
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

/// What a kernel tells the executor about itself. Made by `new`, or from a [`Signature`].
#[derive(Clone, Debug, Default)]
pub struct KernelInfo {
    signature: Option<Signature>,
    pub(crate) space: Option<MemorySpace>,
    pub(crate) peers: Vec<MemorySpace>,
    couples_rows: bool,
}

impl KernelInfo {
    /// A kernel that takes whatever is wired to it, and returns the outputs that its node names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes inputs that are in `space`, its device's own memory, as they are. Inputs on the host
    /// come as they are too, and the executor downloads all others first.
    #[must_use]
    pub fn resident_in(mut self, space: MemorySpace) -> Self {
        self.space = Some(space);
        self
    }

    /// Also takes inputs that are in `space`, and copies them peer to peer.
    #[must_use]
    pub fn peer(mut self, space: MemorySpace) -> Self {
        self.peers.push(space);
        self
    }

    /// Says that the answer for one row depends on the call's other rows, as when all are quantised
    /// with one scale. [Batching](crate::Batching) then neither joins its calls, nor splits or pads them.
    #[must_use]
    pub fn with_coupled_rows(mut self, couples: bool) -> Self {
        self.couples_rows = couples;
        self
    }

    /// Whether the answer for one row [depends on the others](KernelInfo::with_coupled_rows).
    pub fn couples_rows(&self) -> bool {
        self.couples_rows
    }

    /// The kernel's inputs and outputs, if it declares them.
    pub fn signature(&self) -> Option<&Signature> {
        self.signature.as_ref()
    }
}

impl From<Signature> for KernelInfo {
    fn from(signature: Signature) -> Self {
        Self { signature: Some(signature), ..Self::default() }
    }
}

/// For a kernel that knows only what [`Program::with_signature`] declared.
impl From<&Program> for KernelInfo {
    fn from(program: &Program) -> Self {
        Self { signature: program.signature().cloned(), ..Self::default() }
    }
}
