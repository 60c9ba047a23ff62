//! Devices, and a call's way to one: the choice of a replica, its queue, a slot, and what calls cost there.

mod attached;
mod binding;
mod bookings;
mod context;
mod costs;
mod health;
pub(crate) mod host;
mod info;
mod late_load;
mod program;
mod queue;
mod replica;
mod replicas;
mod shared;
mod slot;
mod workers;

use std::sync::Arc;

pub(crate) use attached::{AttachedDevice, DeviceConfig};
pub(crate) use binding::{CostMode, DeviceBinding, InnerPlan, UntimedWait};
pub use context::LoadContext;
pub(crate) use context::{NodeSpec, Transfers};
pub use health::Health;
pub use host::Host;
pub(crate) use info::CpuClaim;
pub use info::DeviceInfo;
pub use program::Program;
pub(crate) use queue::STALL_LIMIT;
pub(crate) use replica::{Copies, Replica};
pub(crate) use replicas::{Choice, Replicas};
pub(crate) use slot::SlotHolder;
pub use workers::Workers;

use crate::{DType, Kernel, TensorMut, async_trait};

/// Something that turns programs into kernels: an engine, an accelerator, a remote service.
///
/// ```
/// use std::sync::Arc;
///
/// use anyhow::Context;
/// use fanin::{Call, Device, Kernel, KernelInfo, LoadContext, Program, Reply, async_trait};
///
/// /// Runs programs whose payload is a factor.
/// struct Scaler;
///
/// struct Scale(f32, KernelInfo);
///
/// #[async_trait]
/// impl Device for Scaler {
///     async fn load(&self, program: &Program, _: &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> {
///         let factor = program.payload::<f32>().context("expected a factor")?;
///         Ok(Arc::new(Scale(*factor, KernelInfo::new())))
///     }
/// }
///
/// #[async_trait]
/// impl Kernel for Scale {
///     fn info(&self) -> &KernelInfo {
///         &self.1
///     }
///
///     async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
///         let mut tensor = call.take_input(0)?.into_mut()?;
///         tensor.as_mut_slice::<f32>()?.iter_mut().for_each(|x| *x *= self.0);
///         Ok(tensor.into())
///     }
/// }
/// ```
///
/// # Host memory
/// A device that uses host memory reserves it in the executor's
/// [`MemoryBudget`](crate::MemoryBudget) before allocating.
///
/// - For a loaded program, call [`hold`](crate::MemoryBudget::hold) on [`LoadContext::memory`], and
///   keep the reservation in the kernel. It fails with `OutOfMemory` if the bytes are not free.
/// - For a call whose needs are known, await [`reserve`](crate::MemoryBudget::reserve) on
///   [`Call::memory`](crate::Call::memory). It waits for other calls to release their bytes, or
///   fails with `OutOfMemory` if enough could never be free.
/// - For a call that discovers its needs as it runs, start with
///   [`empty_reservation`](crate::MemoryBudget::empty_reservation) and use
///   [`try_grow`](crate::MemoryReservation::try_grow). If that returns `false`, drop the
///   reservation, `reserve` a larger one, and start the work again.
///
/// [`Call::alloc_output`](crate::Call::alloc_output) counts large buffers itself. So before
/// allocating outputs, shrink the reservation to what the call still uses.
#[async_trait]
pub trait Device: Send + Sync + 'static {
    /// What the device needs from the executor. Asked once, when the executor is built.
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new()
    }

    /// Prepares one node's program. The kernel is dropped when its plan is unloaded.
    ///
    /// This runs on a Tokio worker, so move file reads and compilation off it.
    ///
    /// # Errors
    /// If the device cannot run the program. The graph's load then fails with
    /// [`LoadFailed`](crate::ErrorKind::LoadFailed), or the kind of an [`Error`](crate::Error) inside.
    ///
    /// # Cancel safety
    /// The future is dropped if the graph's load is. Work that cannot be interrupted may go on, and must free
    /// what it made when it ends. Until then the device's `memory` does not count it.
    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>>;

    /// Zeroed host memory that the device copies from and to faster than other memory, if it has
    /// any to spare. [`Plan::alloc`](crate::Plan::alloc) and [`Call::alloc_output`](crate::Call::alloc_output) use it for the
    /// values that the device reads or writes.
    fn alloc_host(&self, _dtype: DType, _shape: &[usize]) -> Option<TensorMut> {
        None
    }

    /// Called by [`Executor::shutdown`](crate::Executor::shutdown), once the last call has ended and
    /// the last kernel is dropped. An executor that is only dropped does not call it.
    ///
    /// # Cancel safety
    /// The future is dropped if the shutdown is given up, and a later shutdown calls this again.
    async fn stop(&self) {}
}

macro_rules! forward_through {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<D: Device + ?Sized> Device for $pointer<D> {
            fn info(&self) -> DeviceInfo {
                (**self).info()
            }

            async fn load(
                &self,
                program: &Program,
                context: &LoadContext<'_>,
            ) -> anyhow::Result<Arc<dyn Kernel>> {
                (**self).load(program, context).await
            }

            fn alloc_host(&self, dtype: DType, shape: &[usize]) -> Option<TensorMut> {
                (**self).alloc_host(dtype, shape)
            }

            async fn stop(&self) {
                (**self).stop().await;
            }
        }
    )*};
}

forward_through!(Arc, Box);
