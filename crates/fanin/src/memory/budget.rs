//! The handles through which devices and kernels draw on the budget.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::ledger::Ledger;
use crate::error::error;
use crate::{Error, Result};

const WAY_OUT: &str = "raise the limit with `ExecutorBuilder::memory`, `--memory-limit` or a \
                       pipeline file's `memory_limit`";

/// The host memory that an executor's programs and calls may use together. Cheap to clone.
///
/// It allocates nothing. Whoever is about to allocate asks first, and keeps the
/// [`MemoryReservation`] for as long as the memory. A device [holds](Self::hold) what a loaded
/// program occupies, and a call [reserves](Self::reserve) what it needs while it runs.
///
/// ```
/// # use fanin::{ErrorKind, Executor};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fanin::Result<()> {
/// let executor = Executor::builder().memory(1000).build()?;
/// let budget = executor.memory();
/// let _weights = budget.hold(600)?;
///
/// let mut scratch = budget.reserve(300).await?;
/// assert!(!scratch.try_grow(200));
/// drop(scratch);
/// assert_eq!(budget.reserve(500).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryBudget {
    ledger: Arc<Ledger>,
    /// What is held through this handle and its clones. Each device has its own, for the metrics.
    held: Arc<AtomicU64>,
}

impl MemoryBudget {
    pub(crate) fn new(limit: u64) -> Self {
        Self { ledger: Arc::new(Ledger::new(limit)), held: Arc::default() }
    }

    /// The same budget, with its own count of what is held.
    pub(crate) fn another_handle(&self) -> Self {
        Self { ledger: self.ledger.clone(), held: Arc::default() }
    }

    pub(crate) fn held_here(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// The size of the budget, in bytes: see [`ExecutorBuilder::memory`](crate::ExecutorBuilder::memory).
    pub fn limit(&self) -> u64 {
        self.ledger.limit
    }

    /// The bytes of all reservations, held ones included.
    pub fn used(&self) -> u64 {
        self.ledger.used()
    }

    /// The bytes that are [held](Self::hold), by programs and by large tensors. The limit less these is the most that one call can get.
    pub fn held(&self) -> u64 {
        self.ledger.lasting()
    }

    /// A reservation of no bytes, for one call to [grow](MemoryReservation::try_grow) as it goes.
    pub fn empty_reservation(&self) -> MemoryReservation {
        self.reservation(Term::Call { opened: self.ledger.epoch() })
    }

    /// Reserves `bytes` for one call, and waits if other calls have them. Waiters are served in
    /// order, and calls that start later get nothing before them. It needs no Tokio runtime.
    ///
    /// Give up the call's other reservations first, or two calls can wait for each other.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), with the figures, if `bytes` are more than the
    /// limit less what is [held](Self::hold).
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue, with nothing reserved.
    pub async fn reserve(&self, bytes: u64) -> Result<MemoryReservation> {
        let mut reservation = self.empty_reservation();
        if reservation.try_grow(bytes) {
            return Ok(reservation);
        }
        if bytes > self.ledger.for_calls() || !self.ledger.take(bytes).await {
            return Err(self.refuse_call(bytes));
        }
        reservation.bytes = bytes;
        Ok(reservation)
    }

    /// Reserves `bytes` that outlast calls, such as a loaded program's weights. Through the handle
    /// of a [`LoadContext`](crate::LoadContext::memory), they also show as that
    /// [device's](crate::DeviceStatus::memory_held).
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), with the figures, if they are not free now.
    pub fn hold(&self, bytes: u64) -> Result<MemoryReservation> {
        let mut reservation = self.reservation(Term::Lasting);
        if reservation.try_grow(bytes) { Ok(reservation) } else { Err(self.refuse_holder(bytes)) }
    }

    /// Holds the bytes of a tensor, which cannot wait for them. So that an ordinary one is not refused
    /// while a large call has the budget, tensors may overdraw it by a little.
    pub(crate) fn hold_tensor(&self, bytes: u64) -> Result<MemoryReservation> {
        if !self.ledger.try_take_lasting(bytes, self.limit() / 32) {
            return Err(self.refuse_holder(bytes));
        }
        self.held.fetch_add(bytes, Relaxed);
        Ok(MemoryReservation { budget: self.clone(), bytes, term: Term::Lasting })
    }

    fn reservation(&self, term: Term) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), bytes: 0, term }
    }

    #[cold]
    fn refuse_call(&self, bytes: u64) -> Error {
        let (left, limit) = (Bytes(self.ledger.for_calls()), Bytes(self.limit()));
        error!(
            OutOfMemory,
            "not enough memory: the call needs {}, and {left} of the limit of {limit} are there for \
             calls; send a smaller input, or {WAY_OUT}",
            Bytes(bytes)
        )
    }

    #[cold]
    fn refuse_holder(&self, bytes: u64) -> Error {
        let (free, limit) = (Bytes(self.limit().saturating_sub(self.used())), Bytes(self.limit()));
        error!(
            OutOfMemory,
            "not enough memory: it needs {}, and {free} of the limit of {limit} are free; {WAY_OUT}",
            Bytes(bytes)
        )
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBudget")
            .field("limit", &self.limit())
            .field("used", &self.used())
            .field("held", &self.held())
            .finish()
    }
}

/// Bytes of a [`MemoryBudget`], which go back to it when this is dropped.
#[derive(Debug)]
#[must_use = "dropping it frees the bytes"]
pub struct MemoryReservation {
    budget: MemoryBudget,
    bytes: u64,
    term: Term,
}

/// How long a reservation is meant to last.
#[derive(Clone, Copy, Debug)]
enum Term {
    Call { opened: u64 },
    Lasting,
}

impl MemoryReservation {
    /// How many bytes it has.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds `bytes` if they are free, and says whether they were. It takes no lock and never waits.
    ///
    /// A call's reservation also fails to grow behind a call that was already
    /// [waiting](MemoryBudget::reserve) when it was made.
    #[must_use]
    pub fn try_grow(&mut self, bytes: u64) -> bool {
        let MemoryBudget { ledger, held } = &self.budget;
        match self.term {
            Term::Call { opened } if ledger.try_take(bytes, opened) => {}
            Term::Lasting if ledger.try_take_lasting(bytes, 0) => {
                _ = held.fetch_add(bytes, Relaxed)
            }
            _ => return false,
        }
        self.bytes += bytes;
        true
    }

    /// Gives back `bytes`, or all that it has if that is less.
    pub fn shrink(&mut self, bytes: u64) {
        let (MemoryBudget { ledger, held }, bytes) = (&self.budget, bytes.min(self.bytes));
        self.bytes -= bytes;
        match self.term {
            _ if bytes == 0 => {}
            Term::Call { .. } => ledger.give_back(bytes),
            Term::Lasting => {
                held.fetch_sub(bytes, Relaxed);
                ledger.give_back_lasting(bytes);
            }
        }
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

/// A size for a message, such as `1.5 GiB`.
struct Bytes(u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} bytes", self.0),
            power => {
                let scaled = self.0 as f64 / (1_u64 << (10 * power)) as f64;
                write!(f, "{scaled:.1} {}", UNITS[power as usize - 1])
            }
        }
    }
}
