//! A kernel, its call, and the run as a kernel sees it.

mod activity;
mod barrier;
mod call;
mod derive;
mod emit;
mod history;
mod info;
mod params;
mod resources;
mod run;
#[cfg_attr(not(feature = "cache"), expect(dead_code))]
mod shared_work;

pub(crate) use activity::{Activity, NodeActivity};
pub(crate) use barrier::Barrier;
pub use call::Call;
pub(crate) use call::{SharedSlot, SlotShare};
pub(crate) use derive::CallToken;
pub(crate) use emit::EmitGate;
pub use emit::Emitter;
pub use info::KernelInfo;
pub(crate) use params::WorkSize;
pub(crate) use resources::{InsideKernel, LazyPool, Resources};
pub(crate) use run::{Allocation, NodeInfo, RunHandle, RunParams, RunToken, TurnGuard};
#[cfg(feature = "cache")]
pub(crate) use shared_work::Findings;
pub(crate) use shared_work::{Replaced, SharedWork, UsedVersion};

use crate::{Reply, async_trait};

/// A loaded program, called by many runs at once.
#[async_trait]
pub trait Kernel: Send + Sync + 'static {
    /// Everything that the executor knows about the kernel. Read once, at load.
    fn info(&self) -> &KernelInfo;

    /// Does the node's work for one run. This is polled on a Tokio worker and must not block.
    ///
    /// # Errors
    /// An error or a panic fails the run, unless a layer repeats the call. Its kind is
    /// [`KernelFailed`](crate::ErrorKind::KernelFailed), or that of an [`Error`](crate::Error) inside.
    ///
    /// # Cancel safety
    /// The future is dropped when its run is cancelled. Work that goes on without it, on a thread
    /// or an accelerator, must own the [`Call`], and drop it when the work has really ended.
    async fn call(&self, call: Call) -> anyhow::Result<Reply>;
}
