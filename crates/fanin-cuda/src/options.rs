/// Options for a [`Cuda`](crate::Cuda).
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaBuilder {
    pub(crate) streams: usize,
    pub(crate) slots: usize,
    pub(crate) max_idle_bytes: usize,
    pub(crate) max_pinned_bytes: usize,
}

impl CudaBuilder {
    /// How many independent calls can run at once, from 1 to 128. The default is 7, which with the stream for queues
    /// fills the driver's 8 hardware queues. More need a higher `CUDA_DEVICE_MAX_CONNECTIONS`, or some wait for others.
    pub fn streams(self, streams: usize) -> Self {
        Self { streams, ..self }
    }

    /// How many calls may be enqueued at once. The default, 64, lets a long chain run without waiting for
    /// the host. Priorities act only on calls that wait, for a slot or for a batch.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// How much device memory, and as much pinned memory, to keep for reuse. The default is 1 GiB.
    pub fn max_idle_bytes(self, max_idle_bytes: usize) -> Self {
        Self { max_idle_bytes, ..self }
    }

    /// Once this much pinned memory is in use, callers' tensors get ordinary memory. The default is 1 GiB.
    pub fn max_pinned_bytes(self, max_pinned_bytes: usize) -> Self {
        Self { max_pinned_bytes, ..self }
    }
}
