//! The memory of one call, or of one loaded model.
//!
//! Every buffer comes from an arena, which grows its reservation in the executor's budget before it
//! allocates. So no operator has to predict its needs, and none can outgrow the limit.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fanin::{Error, ErrorKind, MemoryReservation, Tensor};
use parking_lot::Mutex;

use super::error::Shortage;

/// The reservation grows by at least this much where it can, so that most buffers do not touch the budget.
const GROWTH: u64 = 64 << 10;
/// What a buffer costs besides its elements. Without it, a loop could collect scalars for ever.
const OVERHEAD: u64 = 256;
/// The system's allocator is as fast for smaller buffers.
const SMALLEST_REUSED: u64 = 4 << 10;
/// Bounds the search for a buffer to reuse.
const MOST_IDLE: usize = 32;
/// How much of its buffers a call leaves to the next one, which saves faulting their pages in again.
const MOST_SPARE_BYTES: u64 = 32 << 20;

/// Initialised memory for elements of one size, whatever their type.
pub(super) enum Block {
    Of1(Vec<u8>),
    Of2(Vec<u16>),
    Of4(Vec<u32>),
    Of8(Vec<u64>),
}

macro_rules! with_vec {
    ($block:expr, $words:ident => $body:expr) => {
        match $block {
            Block::Of1($words) => $body,
            Block::Of2($words) => $body,
            Block::Of4($words) => $body,
            Block::Of8($words) => $body,
        }
    };
}

impl Block {
    fn zeroed(element_size: usize, len: usize) -> Option<Self> {
        match element_size {
            1 => try_zeroed_vec(len).ok().map(Self::Of1),
            2 => try_zeroed_vec(len).ok().map(Self::Of2),
            4 => try_zeroed_vec(len).ok().map(Self::Of4),
            _ => try_zeroed_vec(len).ok().map(Self::Of8),
        }
    }

    fn from_vec<T: Pod>(elements: Vec<T>) -> Self {
        match size_of::<T>() {
            1 => Self::Of1(cast_vec(elements)),
            2 => Self::Of2(cast_vec(elements)),
            4 => Self::Of4(cast_vec(elements)),
            _ => Self::Of8(cast_vec(elements)),
        }
    }

    fn footprint(&self) -> u64 {
        OVERHEAD + with_vec!(self, words => words.capacity() * element_size(words)) as u64
    }

    /// Whether it holds `len` such elements, and wastes no more than that again.
    fn suits(&self, size: usize, len: usize) -> bool {
        with_vec!(self, words => {
            element_size(words) == size && words.len() >= len && words.capacity() / 2 <= len
        })
    }
}

fn element_size<T>(_: &[T]) -> usize {
    size_of::<T>()
}

/// Blocks that nothing uses, the oldest first.
#[derive(Default)]
pub(super) struct Spares {
    blocks: VecDeque<Block>,
    bytes: u64,
}

impl Spares {
    fn push(&mut self, block: Block) {
        self.bytes += block.footprint();
        self.blocks.push_back(block);
    }

    /// The latest that suits, as it is the most likely to be in a cache.
    fn take(&mut self, element_size: usize, len: usize) -> Option<Block> {
        let at = self.blocks.iter().rposition(|block| block.suits(element_size, len))?;
        self.blocks.remove(at).inspect(|block| self.bytes -= block.footprint())
    }

    fn trim(&mut self, most_bytes: u64) {
        while (self.bytes > most_bytes || self.blocks.len() > MOST_IDLE)
            && let Some(block) = self.blocks.pop_front()
        {
            self.bytes -= block.footprint();
        }
    }
}

/// The default one belongs to no budget.
#[derive(Clone, Default)]
pub(super) struct Arena(Arc<Mutex<Account>>);

/// The reservation always covers `in_use` and `idle` together.
#[derive(Default)]
struct Account {
    /// `None` if there is no limit.
    reservation: Option<MemoryReservation>,
    in_use: u64,
    idle: Spares,
    /// The most that has been in use, which also bounds what is kept idle.
    peak: u64,
}

impl Account {
    fn cover(&mut self, bytes: u64) -> bool {
        let Some(reservation) = &mut self.reservation else { return true };
        let missing = bytes.saturating_sub(reservation.bytes());
        missing == 0 || reservation.try_grow(missing.max(GROWTH)) || reservation.try_grow(missing)
    }

    fn charge(&mut self, bytes: u64) -> Result<(), Shortage> {
        let in_use = self.in_use.saturating_add(bytes);
        if !self.cover(in_use.saturating_add(self.idle.bytes)) {
            self.idle.trim(0);
            if !self.cover(in_use) {
                return Err(Shortage(in_use));
            }
        }
        (self.in_use, self.peak) = (in_use, self.peak.max(in_use));
        Ok(())
    }
}

impl Arena {
    /// Takes over what an earlier arena [left](Arena::take_spares), if the budget allows.
    pub(super) fn new(reservation: MemoryReservation, spares: Spares) -> Self {
        let mut account = Account { reservation: Some(reservation), ..Account::default() };
        if account.cover(spares.bytes) {
            account.idle = spares;
        }
        Self(Arc::new(Mutex::new(account)))
    }

    /// Counts memory that something else allocates, until the result is dropped.
    pub(super) fn charge(&self, bytes: u64) -> Result<Charge, Shortage> {
        self.0.lock().charge(bytes)?;
        Ok(Charge { arena: self.clone(), bytes })
    }

    /// Room for at least `len` elements, which hold whatever an earlier buffer left there.
    pub(super) fn allocate(&self, element_size: usize, len: usize) -> anyhow::Result<Buffer> {
        let bytes = (element_size as u64).saturating_mul(len as u64).saturating_add(OVERHEAD);
        if bytes >= SMALLEST_REUSED {
            let mut account = self.0.lock();
            if let Some(block) = account.idle.take(element_size, len) {
                let bytes = block.footprint();
                account.charge(bytes)?;
                return Ok(Buffer { block, charge: Charge { arena: self.clone(), bytes } });
            }
        }
        let charge = self.charge(bytes)?;
        let block = Block::zeroed(element_size, len).ok_or_else(|| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("the system has no memory for {bytes} bytes"),
            )
        })?;
        Ok(Buffer { block, charge })
    }

    /// Takes over memory that something else has allocated.
    pub(super) fn adopt<T: Pod>(&self, elements: Vec<T>) -> Result<Buffer, Shortage> {
        let block = Block::from_vec(elements);
        Ok(Buffer { charge: self.charge(block.footprint())?, block })
    }

    /// Removes up to `most_bytes` of idle buffers, frees the others, and returns to the budget all that is not in use.
    pub(super) fn take_spares(&self, most_bytes: u64) -> Spares {
        let mut account = self.0.lock();
        account.idle.trim(most_bytes.min(MOST_SPARE_BYTES));
        let in_use = account.in_use;
        if let Some(reservation) = &mut account.reservation {
            reservation.shrink(reservation.bytes() - in_use);
        }
        std::mem::take(&mut account.idle)
    }
}

/// Bytes that count as in use until it is dropped.
pub(super) struct Charge {
    arena: Arena,
    bytes: u64,
}

impl Charge {
    pub(super) fn grow(&mut self, bytes: u64) -> Result<(), Shortage> {
        self.arena.0.lock().charge(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Lets the bytes count for as long as `output`, whose memory they are, exists.
    pub(super) fn follow(mut self, output: Tensor) -> Tensor {
        let account = &mut *self.arena.0.lock();
        let bytes = std::mem::take(&mut self.bytes);
        account.in_use -= bytes;
        match &mut account.reservation {
            Some(reservation) => reservation.pass_to(output, bytes),
            None => output,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes != 0 {
            self.arena.0.lock().in_use -= self.bytes;
        }
    }
}

/// A block that goes back to its arena when it is dropped.
pub(super) struct Buffer {
    block: Block,
    charge: Charge,
}

impl Buffer {
    pub(super) fn bytes(&self) -> &[u8] {
        with_vec!(&self.block, words => cast_slice(words))
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        with_vec!(&mut self.block, words => cast_slice_mut(words))
    }

    /// The memory, with the charge that still counts it. `T` must be of the block's size.
    pub(super) fn into_vec<T: Pod>(mut self) -> (Vec<T>, Charge) {
        let bytes = std::mem::take(&mut self.charge.bytes);
        let elements = with_vec!(&mut self.block, words => cast_vec(std::mem::take(words)));
        (elements, Charge { arena: self.charge.arena.clone(), bytes })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.charge.bytes < SMALLEST_REUSED {
            return;
        }
        let mut account = self.charge.arena.0.lock();
        account.in_use -= std::mem::take(&mut self.charge.bytes);
        account.idle.push(std::mem::replace(&mut self.block, Block::Of1(Vec::new())));
        let most = account.peak.max(MOST_SPARE_BYTES);
        account.idle.trim(most);
    }
}
