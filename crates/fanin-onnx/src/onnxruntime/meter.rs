//! Counts what one session allocates against the executor's budget.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use fanin::{MemoryBudget, MemoryReservation};
use parking_lot::Mutex;

use super::blocks::{Block, BlockPool};
use super::stop::Stop;

/// What ONNX Runtime keeps for each tensor beside its elements, where no allocator sees it.
const OVERHEAD: u64 = 512;
/// How many of the largest small allocations a stopped call may get, while its operator ends.
const OVERDRAFTS: u64 = 4;

/// A session serves one call at a time, so whatever it allocates meanwhile, on any thread, is that call's.
pub(super) struct Meter {
    pool: Arc<BlockPool>,
    /// The share of the budget's headroom that idle blocks may have.
    most_idle: u64,
    /// An allocation up to this size may pass the budget: see [`Meter::allocate`].
    overdraft: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By address.
    blocks: HashMap<usize, Block>,
    bytes: u64,
    call: Option<Running>,
}

struct Running {
    reserved: MemoryReservation,
    stop: Arc<Stop>,
    /// What the session had before the call: its weights.
    at_start: u64,
    blocks_at_start: usize,
    /// The most that the call needed when the budget said no.
    lacked: Option<u64>,
}

/// How a call stood with the budget when the engine returned.
pub(super) struct Usage {
    /// It covers what the call still has, which is its outputs.
    pub(super) reserved: MemoryReservation,
    /// If the call was stopped, the bytes that it needed then.
    pub(super) lacked: Option<u64>,
}

impl Meter {
    pub(super) fn new(budget: &MemoryBudget, pool: Arc<BlockPool>) -> Self {
        let overdraft = (budget.limit() / 32).max(1 << 20);
        Self { pool, most_idle: budget.limit() / 16, overdraft, state: Mutex::default() }
    }

    /// What the session has allocated and not freed.
    pub(super) fn bytes(&self) -> u64 {
        self.state.lock().bytes
    }

    /// Runs `call`, and grows `reserved` with what the session allocates meanwhile.
    pub(super) fn measure<T>(
        &self,
        reserved: MemoryReservation,
        stop: &Arc<Stop>,
        call: impl FnOnce() -> T,
    ) -> (T, Usage) {
        let mut state = self.state.lock();
        let (at_start, blocks_at_start) = (state.bytes, state.blocks.len());
        state.call =
            Some(Running { reserved, stop: stop.clone(), at_start, blocks_at_start, lacked: None });
        drop(state);

        let result = call();

        let mut state = self.state.lock();
        let Running { mut reserved, lacked, .. } = state.call.take().expect("it was set above");
        reserved.shrink(reserved.bytes().saturating_sub(state.bytes.saturating_sub(at_start)));
        (result, Usage { reserved, lacked })
    }

    /// Memory for `bytes`, or `None` if the allocation must fail.
    ///
    /// A call that passes the budget is stopped after its operator. If the allocation is small it gets
    /// it all the same, because kernels take scratch space inside parallel loops, where ONNX Runtime
    /// cannot recover from a failure. That ends once the call is an eighth of the budget over. A program
    /// that cannot unwind gets every allocation.
    pub(super) fn allocate(&self, bytes: usize) -> Option<*mut c_void> {
        let mut state = self.state.lock();
        let size = Block::size_for(bytes).unwrap_or(usize::MAX);
        let total = state.bytes.saturating_add(size as u64);
        let blocks = state.blocks.len();
        if let Some(call) = &mut state.call
            && let Err(excess) = call.cover(total, blocks)
            && (size as u64 > self.overdraft || excess > OVERDRAFTS * self.overdraft)
            && cfg!(panic = "unwind")
        {
            return None;
        }
        let mut block = self.pool.take(size)?;
        let address = block.as_mut_ptr();
        state.bytes += block.size() as u64;
        state.blocks.insert(address.addr(), block);
        Some(address)
    }

    pub(super) fn free(&self, address: *mut c_void) {
        let mut state = self.state.lock();
        if let Some(block) = state.blocks.remove(&address.addr()) {
            state.bytes -= block.size() as u64;
            drop(state);
            self.pool.give_back(block, self.most_idle);
        }
    }
}

impl Running {
    /// Reserves enough for the session to have `total` bytes in so many `blocks`. Otherwise it stops the call, and
    /// says how many bytes are missing.
    fn cover(&mut self, total: u64, blocks: usize) -> Result<(), u64> {
        let overhead = OVERHEAD * blocks.saturating_sub(self.blocks_at_start) as u64;
        let needed = total.saturating_sub(self.at_start).saturating_add(overhead);
        let missing = needed.saturating_sub(self.reserved.bytes());
        if self.reserved.try_grow(missing) {
            return Ok(());
        }
        self.lacked = self.lacked.max(Some(needed));
        self.stop.interrupt();
        Err(missing)
    }
}
