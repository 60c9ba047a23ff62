//! A call's memory, as cudarc's functions take it.

use std::fmt;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, result};
use fanin::Tensor;

use crate::driver::RawStream;

/// An input on the GPU, from [`Work::input`](crate::Work::input). Other nodes may be reading it too.
pub struct Input<'a, T> {
    stream: &'a dyn RawStream,
    address: CUdeviceptr,
    len: usize,
    tensor: &'a Tensor,
    ty: PhantomData<T>,
}

/// Memory to write on the GPU, from [`Work::output`](crate::Work::output) or [`Work::scratch`](crate::Work::scratch).
pub struct Output<'a, T> {
    stream: &'a dyn RawStream,
    address: CUdeviceptr,
    len: usize,
    ty: PhantomData<T>,
}

impl<'a, T> Input<'a, T> {
    pub(crate) fn new(stream: &'a dyn RawStream, address: CUdeviceptr, tensor: &'a Tensor) -> Self {
        Self { stream, address, len: tensor.len(), tensor, ty: PhantomData }
    }

    /// The extents of a tensor of `N` axes.
    ///
    /// # Errors
    /// If it has another number.
    pub fn dims<const N: usize>(&self) -> anyhow::Result<[usize; N]> {
        Ok(self.tensor.dims()?)
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.tensor.shape()
    }
}

impl<'a, T> Output<'a, T> {
    pub(crate) fn new(stream: &'a dyn RawStream, address: CUdeviceptr, len: usize) -> Self {
        Self { stream, address, len, ty: PhantomData }
    }
}

/// The device orders all work on these itself, so cudarc has nothing to record.
const UNTRACKED: SyncOnDrop<'static> = SyncOnDrop::Record(None);

/// The memory is reused once the call's own stream has finished with it, whatever another stream still does. cudarc's
/// traits have no way to fail but a panic, which fails the call.
fn check_stream(own: &dyn RawStream, given: &CudaStream) {
    let own = own.cudarc().expect("only a simulated stream is not cudarc's");
    // For a copy to another GPU, cudarc passes the source's stream, but has bound the other's context.
    let is_bound = result::ctx::get_current().is_ok_and(|it| it == Some(own.context().cu_ctx()));
    assert!(
        ptr::eq(given, &**own) && is_bound,
        "a call's memory may be used only on `Work::stream`"
    );
}

macro_rules! readable {
    ($view:ident) => {
        impl<T> $view<'_, T> {
            /// Where it starts, as an argument for a kernel.
            pub fn address(&self) -> CUdeviceptr {
                self.address
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($view)).field("len", &self.len).finish_non_exhaustive()
            }
        }

        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.stream.cudarc().expect("only a simulated stream is not cudarc's")
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                check_stream(self.stream, stream);
                (self.address, UNTRACKED)
            }
        }
    };
}

readable!(Input);
readable!(Output);

impl<T> DevicePtrMut<T> for Output<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        check_stream(self.stream, stream);
        (self.address, UNTRACKED)
    }
}
