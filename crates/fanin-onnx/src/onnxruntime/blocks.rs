//! The memory that ONNX Runtime computes in.

use std::collections::VecDeque;
use std::ffi::c_void;

use parking_lot::Mutex;

/// Below this the system's allocator keeps freed memory itself.
const SMALLEST_KEPT: usize = 32 << 10;
const MOST_IDLE_BYTES: usize = 256 << 20;

/// ONNX Runtime's kernels rely on this alignment.
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "only ONNX Runtime reads it")] [u8; 64]);

/// Uninitialised memory: the spare capacity of an empty vector.
pub(super) struct Block(Vec<CacheLine>);

impl Block {
    /// The size of the block for `bytes`. It has a line to spare, as some 8-bit kernels read a little past
    /// the end. Blocks that may be kept come in eight sizes for each power of two, so that they fit again.
    pub(super) fn size_for(bytes: usize) -> Option<usize> {
        let padded = bytes.checked_add(size_of::<CacheLine>())?;
        let step = match padded {
            SMALLEST_KEPT..=MOST_IDLE_BYTES => 1 << (padded.ilog2() - 3),
            _ => size_of::<CacheLine>(),
        };
        padded.checked_next_multiple_of(step)
    }

    fn new(size: usize) -> Option<Self> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(size / size_of::<CacheLine>()).ok()?;
        Some(Self(lines))
    }

    pub(super) fn size(&self) -> usize {
        self.0.capacity() * size_of::<CacheLine>()
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }
}

/// Keeps large blocks for reuse, which the system would take back and fault in again on every call.
#[derive(Default)]
pub(super) struct BlockPool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    /// The oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
}

impl BlockPool {
    /// A block of a [size](Block::size_for), unless the system has none.
    pub(super) fn take(&self, size: usize) -> Option<Block> {
        self.reuse(size).or_else(|| Block::new(size))
    }

    fn reuse(&self, size: usize) -> Option<Block> {
        if size < SMALLEST_KEPT {
            return None;
        }
        let mut idle = self.0.lock();
        let newest = idle.blocks.iter().rposition(|block| block.size() == size)?;
        idle.bytes -= size;
        idle.blocks.remove(newest)
    }

    /// Gives idle memory back to the system. Loading leaves about a model's size of it, in the copies that its weights
    /// were packed from.
    pub(super) fn release(&self) {
        drop(std::mem::take(&mut *self.0.lock()));
        // glibc keeps what is freed between blocks that are still in use.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        #[expect(unsafe_code, reason = "the standard library has no such call")]
        // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
        unsafe {
            libc::malloc_trim(0);
        }
    }

    /// Keeps `block` at the expense of the oldest, with no more than `room` bytes idle in all.
    pub(super) fn give_back(&self, block: Block, room: u64) {
        let room = room.min(MOST_IDLE_BYTES as u64) as usize;
        if !(SMALLEST_KEPT..=room).contains(&block.size()) {
            return;
        }
        let mut idle = self.0.lock();
        idle.bytes += block.size();
        idle.blocks.push_back(block);
        while idle.bytes > room
            && let Some(oldest) = idle.blocks.pop_front()
        {
            idle.bytes -= oldest.size();
        }
    }
}
