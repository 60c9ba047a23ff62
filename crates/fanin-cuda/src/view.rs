//! A call's memory, as cudarc's functions take it.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use fanin::Tensor;

use crate::Work;

/// An input on the GPU, from [`Work::input`]. Other nodes may be reading it too.
#[derive(Debug)]
pub struct Input<'a, T> {
    work: &'a Work<'a>,
    address: CUdeviceptr,
    len: usize,
    tensor: &'a Tensor,
    ty: PhantomData<T>,
}

/// Memory to write on the GPU, from [`Work::output`] or [`Work::scratch`].
#[derive(Debug)]
pub struct Output<'a, T> {
    work: &'a Work<'a>,
    address: CUdeviceptr,
    len: usize,
    ty: PhantomData<T>,
}

impl<'a, T> Input<'a, T> {
    pub(crate) fn new(work: &'a Work<'a>, address: CUdeviceptr, tensor: &'a Tensor) -> Self {
        Self { work, address, len: tensor.len(), tensor, ty: PhantomData }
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
    pub(crate) fn new(work: &'a Work<'a>, address: CUdeviceptr, len: usize) -> Self {
        Self { work, address, len, ty: PhantomData }
    }
}

/// The device orders all work on these itself, so cudarc has nothing to record.
const UNTRACKED: SyncOnDrop<'static> = SyncOnDrop::Record(None);

macro_rules! readable {
    ($view:ident) => {
        impl<T> $view<'_, T> {
            /// Where it starts, as an argument for a kernel.
            pub fn address(&self) -> CUdeviceptr {
                self.address
            }
        }

        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.work.stream()
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                (self.address, UNTRACKED)
            }
        }
    };
}

readable!(Input);
readable!(Output);

impl<T> DevicePtrMut<T> for Output<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, UNTRACKED)
    }
}
