//! Keeps the arrays of a file within the process's memory. A compressed array can be a thousand times as large as its
//! file, so a small file could otherwise end the process.

use std::cell::LazyCell;
use std::mem::needs_drop;

use anyhow::ensure;
use bytesize::ByteSize;
use fanin::MemoryBudget;
use npyz::{NpyHeader, Order};

/// Asking the system for the limit would slow down the reading of a small file.
const ALWAYS_ALLOWED: u64 = 16 << 20;
/// What an allocator may add to each string.
const OVERHEAD: u64 = 32;

pub(super) struct Memory {
    limit: LazyCell<u64>,
    used: u64,
}

impl Memory {
    pub(super) fn new() -> Self {
        Self { limit: LazyCell::new(MemoryBudget::default_limit), used: 0 }
    }

    /// Counts a tensor of `T`, if there is room for it beside the `stored` bytes that it is decoded from.
    pub(super) fn claim<T>(&mut self, header: &NpyHeader, stored: u64) -> anyhow::Result<()> {
        let (overhead, contents) = if needs_drop::<T>() { (OVERHEAD, stored) } else { (0, 0) };
        let element = size_of::<T>() as u64 + overhead;
        let tensor = header.len().saturating_mul(element).saturating_add(contents);
        let copies = if header.order() == Order::Fortran { 2 } else { 1 };
        let peak = stored.saturating_add(tensor.saturating_mul(copies));
        let total = self.used.saturating_add(peak);
        ensure!(
            total <= ALWAYS_ALLOWED || total <= *self.limit,
            "reading it takes {} of memory, and {} is available",
            ByteSize(peak),
            ByteSize(self.limit.saturating_sub(self.used))
        );
        self.used += tensor;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fanin::Tensor;

    use super::*;
    use crate::npy::encode;

    /// How many arrays like `tensor` fit in 100 MB.
    fn fitting<T>(tensor: &Tensor, stored: u64) -> usize {
        let mut file = Vec::new();
        encode::array(&mut file, tensor).unwrap();
        let header = NpyHeader::from_reader(&file[..]).unwrap();
        let mut memory = Memory { limit: LazyCell::new(|| 100_000_000), used: 0 };
        std::iter::from_fn(|| memory.claim::<T>(&header, stored).ok()).count()
    }

    #[test]
    fn arrays_share_the_memory_and_strings_count_with_their_allocations() {
        assert_eq!(fitting::<f32>(&vec![0.0_f32; 25_000].into(), 100_000), 999);
        assert_eq!(fitting::<Vec<u8>>(&vec![vec![0xff_u8]; 5_000].into(), 5_000), 350);
    }
}
