use crate::{MemorySpace, Signature};

/// What a kernel tells the executor about itself. Made by `new`, or from a [`Signature`].
#[derive(Clone, Debug, Default)]
pub struct KernelInfo {
    signature: Option<Signature>,
    pub(crate) space: Option<MemorySpace>,
    pub(crate) peers: Vec<MemorySpace>,
    couples_rows: bool,
    /// Whether it cannot tell which member of a batch an item is for.
    pub(crate) has_one_emitter: bool,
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

    pub(crate) fn with_one_emitter(self, has_one_emitter: bool) -> Self {
        Self { has_one_emitter, ..self }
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
