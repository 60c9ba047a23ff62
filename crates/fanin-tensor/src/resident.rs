//! Tensors whose elements are in a device's own memory.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::error::Problem;
use crate::storage::{Storage, element_count};
use crate::{DType, Spec, Tensor, TensorError};

/// One device's memory. Clones are the same space, and no two others are equal.
#[derive(Clone, Eq)]
pub struct MemorySpace(Arc<String>);

impl MemorySpace {
    /// A new space. The name is for messages.
    pub fn new(name: impl Into<String>) -> Self {
        Self(Arc::new(name.into()))
    }
}

impl PartialEq for MemorySpace {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Hash for MemorySpace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Display for MemorySpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for MemorySpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemorySpace").field(&self.0).finish()
    }
}

/// A copy to the host that is under way.
pub type Download = BoxFuture<'static, Result<Tensor, Box<dyn Error + Send + Sync>>>;

/// A tensor's elements in a device's memory, for [`Tensor::on_device`].
pub trait DeviceBuffer: Any + Send + Sync {
    /// Where the elements are.
    fn space(&self) -> &MemorySpace;

    /// Starts to copy all the elements into a tensor on the host, and returns at once.
    ///
    /// The future and this buffer may both be dropped at any time, so whatever copies must own the
    /// memory on both sides. The future must resolve even if the device is lost.
    fn download(&self) -> Download;
}

type SharedDownload = Shared<BoxFuture<'static, Result<Tensor, TensorError>>>;

pub(crate) struct Resident {
    buffer: Box<dyn DeviceBuffer>,
    /// Shared by everyone who wants the tensor on the host, so that it crosses once.
    download: Mutex<Option<SharedDownload>>,
}

impl Resident {
    fn download(&self, whole: &Tensor) -> SharedDownload {
        let start = || {
            let (expected, space) = (Spec::from(whole), self.buffer.space().clone());
            let check = move |copied: Result<Tensor, Box<dyn Error + Send + Sync>>| {
                let cause = match copied {
                    Ok(copy) if copy.space().is_none() && expected.admits(&copy) => {
                        return Ok(copy);
                    }
                    Ok(copy) => format!("expected {expected} on the host, got {copy}"),
                    Err(cause) => format!("{cause:#}"),
                };
                Err(Problem::Download { space, cause }.into())
            };
            self.buffer.download().map(check).boxed().shared()
        };
        let mut download = self.download.lock();
        download.take_if(|earlier| matches!(earlier.peek(), Some(Err(_))));
        download.get_or_insert_with(start).clone()
    }
}

impl Tensor {
    /// Wraps elements that are on a device. Only that device can read them; to everyone else the
    /// tensor has a type and a shape, and [`Tensor::to_host`].
    ///
    /// # Errors
    /// If `shape` overflows.
    pub fn on_device(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        buffer: impl DeviceBuffer,
    ) -> Result<Self, TensorError> {
        let resident = Resident { buffer: Box::new(buffer), download: Mutex::default() };
        let (shape, storage) = (shape.as_ref(), Storage::Device(Box::new(resident)));
        Ok(Self::assemble(dtype, shape, element_count(shape)?, storage))
    }

    /// The memory that holds the elements. `None` is the host.
    #[inline]
    pub fn space(&self) -> Option<&MemorySpace> {
        self.resident().map(|resident| resident.buffer.space())
    }

    /// The buffer that holds the elements, if it is a `B`, and the index in it of the first.
    pub fn device_buffer<B: DeviceBuffer>(&self) -> Option<(&B, usize)> {
        let buffer: &dyn Any = &*self.resident()?.buffer;
        Some((buffer.downcast_ref()?, self.base().1))
    }

    /// The tensor on the host: itself if it is there, and otherwise a copy that is made once for it,
    /// its clones and its views, and kept while any of them is.
    ///
    /// # Errors
    /// If the device cannot copy it. The next call tries again.
    ///
    /// # Cancel safety
    /// A copy that has started goes on, and serves the next call.
    pub async fn to_host(&self) -> Result<Self, TensorError> {
        let Some(resident) = self.resident() else { return Ok(self.clone()) };
        let (whole, start) = self.base();
        let copy = resident.download(whole).await?;
        if copy.shape() == self.shape() {
            return Ok(copy);
        }
        Ok(Self::assemble(self.dtype(), self.shape(), self.len(), copy.view(start)))
    }

    #[inline]
    fn resident(&self) -> Option<&Resident> {
        if !self.0.is_on_device {
            return None;
        }
        match &self.base().0.0.storage {
            Storage::Device(resident) => Some(resident),
            _ => None,
        }
    }
}
