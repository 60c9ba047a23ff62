//! Device memory and pinned host memory, pooled by size.
//!
//! A block returns when it is dropped, and may then go to any stream. So whatever enqueues work on a
//! block keeps it until that work has ended.

mod host;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use anyhow::Result;
use fanin::{Error, ErrorKind};
pub(crate) use host::{bytes_of, host_bytes, size_of_tensor};
use parking_lot::Mutex;

use crate::driver::{Address, Driver, Memory};

const SMALLEST: usize = 512;

pub(crate) struct Pool {
    driver: Arc<dyn Driver>,
    memory: Memory,
    max_idle: usize,
    state: Mutex<State>,
    /// Frees what is over `max_idle`, since freeing waits for the GPU.
    pub(crate) janitor: OnceLock<Thread>,
}

#[derive(Default)]
struct State {
    /// The size of every block, idle or not.
    blocks: BTreeMap<Address, usize>,
    idle: HashMap<usize, Vec<Address>>,
    usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) busy: usize,
    pub(crate) idle: usize,
    pub(crate) allocations: u64,
}

pub(crate) struct Block {
    pool: Arc<Pool>,
    pub(crate) address: Address,
    size: usize,
}

/// Four to each doubling, so that under a quarter is wasted.
fn size_class(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(SMALLEST);
    bytes.checked_next_multiple_of(bytes.checked_next_power_of_two()? / 8)
}

impl Pool {
    pub(crate) fn new(driver: &Arc<dyn Driver>, memory: Memory, max_idle: usize) -> Arc<Self> {
        let (driver, state, janitor) = (driver.clone(), Mutex::default(), OnceLock::new());
        Arc::new(Self { driver, memory, max_idle, state, janitor })
    }

    /// A block that may hold an earlier user's data.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let size = size_class(bytes).ok_or_else(|| self.exhausted(bytes))?;
        let block = |address| Block { pool: self.clone(), address, size };
        if let Some(address) = self.state.lock().reuse(size) {
            return Ok(block(address));
        }
        let mut address = self.driver.alloc(self.memory, size)?;
        if address.is_none() {
            self.trim_to(0);
            address = self.driver.alloc(self.memory, size)?;
        }
        let address = address.ok_or_else(|| self.exhausted(bytes))?;
        let State { blocks, usage, .. } = &mut *self.state.lock();
        blocks.insert(address, size);
        usage.busy += size;
        usage.allocations += 1;
        Ok(block(address))
    }

    pub(crate) fn contains(&self, address: Address) -> bool {
        let state = self.state.lock();
        let nearest = state.blocks.range(..=address).next_back();
        nearest.is_some_and(|(&start, &size)| address - start < size as u64)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.state.lock().usage
    }

    pub(crate) fn trim(&self) {
        self.trim_to(self.max_idle);
    }

    /// Frees idle blocks, the largest first. It may wait for the GPU.
    pub(crate) fn trim_to(&self, most_idle: usize) {
        while let Some(address) = { self.state.lock().evict(most_idle) } {
            // SAFETY: it was idle, and the pool has forgotten it.
            unsafe { self.driver.free(self.memory, address) };
        }
    }

    fn exhausted(&self, bytes: usize) -> anyhow::Error {
        let (gpu, busy) = (self.driver.info(), self.usage().busy);
        let message = match self.memory {
            Memory::Device => format!(
                "GPU {} has no room for {bytes} bytes: this device uses {busy} of its {}",
                gpu.ordinal, gpu.memory
            ),
            Memory::Pinned => format!("cannot pin {bytes} bytes of host memory, beside {busy}"),
        };
        Error::new(ErrorKind::OutOfMemory, message).into()
    }
}

impl State {
    fn reuse(&mut self, size: usize) -> Option<Address> {
        let address = self.idle.get_mut(&size)?.pop()?;
        self.usage.idle -= size;
        self.usage.busy += size;
        Some(address)
    }

    fn evict(&mut self, most_idle: usize) -> Option<Address> {
        if self.usage.idle <= most_idle {
            return None;
        }
        let classes = self.idle.iter_mut().filter(|(_, blocks)| !blocks.is_empty());
        let address = classes.max_by_key(|&(&size, _)| size)?.1.pop()?;
        self.usage.idle -= self.blocks.remove(&address)?;
        Some(address)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.trim_to(0);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let State { idle, usage, .. } = &mut *self.pool.state.lock();
        idle.entry(self.size).or_default().push(self.address);
        usage.busy -= self.size;
        usage.idle += self.size;
        if usage.idle > self.pool.max_idle {
            self.pool.janitor.get().into_iter().for_each(Thread::unpark);
        }
    }
}
