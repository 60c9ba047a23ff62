use std::fmt;
use std::mem::MaybeUninit;

use cudarc::driver::{DeviceRepr, LaunchConfig};
use fanin::DType;
use smallvec::SmallVec;

/// Room for any scalar or vector type of CUDA's.
type Scalar = MaybeUninit<u128>;

/// One launch of a [kernel](crate::kernel): its threads, its outputs and its scalar arguments.
#[must_use]
pub struct Launch {
    pub(crate) shape: LaunchConfig,
    pub(crate) outputs: SmallVec<[(DType, SmallVec<[usize; 4]>); 1]>,
    pub(crate) scalars: SmallVec<[Scalar; 4]>,
    pub(crate) fills_outputs: bool,
}

impl Launch {
    /// A grid of blocks of threads. An empty grid launches nothing, and still gives its outputs.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        let shape =
            LaunchConfig { grid_dim: grid.into(), block_dim: block.into(), shared_mem_bytes: 0 };
        Self { shape, outputs: SmallVec::new(), scalars: SmallVec::new(), fills_outputs: false }
    }

    /// At least `items` threads along x, in blocks of 256.
    pub fn for_each(items: u32) -> Self {
        Self::new([items.div_ceil(256), 1, 1], [256, 1, 1])
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.shape.shared_mem_bytes = bytes;
        self
    }

    /// Adds an output of the node, which starts as zeros.
    pub fn output(mut self, dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        self.outputs.push((dtype, shape.as_ref().into()));
        self
    }

    /// Promises that the kernel writes every element of every output, which saves zeroing them. What it
    /// leaves would be another request's data.
    pub fn fills_outputs(mut self) -> Self {
        self.fills_outputs = true;
        self
    }

    /// Adds an argument of up to 16 bytes, after the pointers.
    pub fn arg<T: DeviceRepr + Copy>(mut self, value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Scalar>(), "an argument is over 16 bytes") };
        let mut scalar = Scalar::zeroed();
        // SAFETY: there is room for a `T`.
        unsafe { scalar.as_mut_ptr().cast::<T>().write_unaligned(value) };
        self.scalars.push(scalar);
        self
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = self.shape;
        write!(
            f,
            "{grid_dim:?} blocks of {block_dim:?} threads and {shared_mem_bytes} shared bytes"
        )
    }
}
