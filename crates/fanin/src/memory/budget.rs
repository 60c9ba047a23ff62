//! The handles through which devices and kernels draw on the budget.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::ledger::Ledger;
use crate::base::error;
use crate::{Error, Result, Tensor};

/// Smaller buffers are left to the budget's headroom, which spares most calls a shared counter.
pub(crate) const SMALLEST_COUNTED: u64 = 1 << 20;

const WAY_OUT: &str = "raise the limit with `ExecutorBuilder::memory`, `--memory-limit` or a \
                       pipeline file's `memory_limit`";

/// The host memory that an executor's programs and calls may use together. Cheap to clone.
///
/// It allocates nothing. Whoever is about to allocate asks first, and keeps the
/// [`MemoryReservation`] for as long as the memory. A device [holds](Self::hold) what a loaded
/// program occupies, and a call [reserves](Self::reserve) what it needs while it runs.
///
/// Buffers of 1 MiB or more [count too](Self::hold_buffer): models' outputs, buffers from
/// [`Call::alloc_output`](crate::Call::alloc_output) and [`Plan::alloc`](crate::Plan::alloc), and
/// the server's encoded responses.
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

    /// The [limit](crate::ExecutorBuilder::memory) that an executor with the default options would get now.
    pub fn default_limit() -> u64 {
        let cores = std::thread::available_parallelism().unwrap_or(std::num::NonZeroUsize::MIN);
        super::process::default_limit(cores)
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
    /// limit less what is [held](Self::hold). If they are few, and buffers have taken nearly all the
    /// rest, the kind is [`Overloaded`](crate::ErrorKind::Overloaded).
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
        let mut reservation = self.reservation(Term::Program);
        if reservation.try_grow(bytes) { Ok(reservation) } else { Err(self.refuse_holder(bytes)) }
    }

    /// Holds the `bytes` of a buffer that outlasts its call, such as an output or an encoded answer.
    ///
    /// It cannot wait. So that an ordinary buffer is not refused while a large call has the budget,
    /// buffers may overdraw it by a thirty-second.
    ///
    /// # Errors
    /// [`Overloaded`](crate::ErrorKind::Overloaded) if other requests have the bytes for now, and
    /// otherwise [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn hold_buffer(&self, bytes: u64) -> Result<MemoryReservation> {
        let mut reservation = self.reservation(Term::Buffer);
        if reservation.try_grow(bytes) {
            return Ok(reservation);
        }
        Err(self.refuse_for_now(bytes).unwrap_or_else(|| self.refuse_holder(bytes)))
    }

    fn reservation(&self, term: Term) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), bytes: 0, term }
    }

    /// An error that is worth a retry, if other requests are what keeps `bytes` from fitting.
    ///
    /// Nothing says whose a buffer is. They are taken to be other requests' if they leave no room for
    /// a quarter of what programs leave.
    #[cold]
    fn refuse_for_now(&self, bytes: u64) -> Option<Error> {
        let room = self.ledger.for_calls().max(self.ledger.for_requests() / 4);
        let (needed, limit) = (Bytes(bytes), Bytes(self.limit()));
        (bytes <= room).then(|| {
            error!(
                Overloaded,
                "other requests have the memory: it needs {needed} of the limit of {limit}"
            )
        })
    }

    #[cold]
    fn refuse_call(&self, bytes: u64) -> Error {
        if let Some(error) = self.refuse_for_now(bytes) {
            return error;
        }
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
    Buffer,
    Program,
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
        let has_grown = match self.term {
            Term::Call { opened } => ledger.try_take(bytes, opened),
            Term::Buffer => ledger.try_take_lasting(bytes, ledger.limit / 32),
            Term::Program => ledger.try_take_lasting(bytes, 0),
        };
        if has_grown {
            self.bytes += bytes;
            if let Term::Program = self.term {
                held.fetch_add(bytes, Relaxed);
                ledger.programs.fetch_add(bytes, Relaxed);
            }
        }
        has_grown
    }

    /// As [`MemoryReservation::try_grow`], for a call that cannot wait or start again.
    ///
    /// # Errors
    /// [`Overloaded`](crate::ErrorKind::Overloaded) if other requests have the bytes for now, and
    /// otherwise [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        match self.try_grow(bytes) {
            true => Ok(()),
            false => Err(self.budget.refuse_call(self.bytes.saturating_add(bytes))),
        }
    }

    /// Gives up the `bytes` that a call has reserved for its `output`. From 1 MiB they stay in the
    /// budget, as a [buffer](MemoryBudget::hold_buffer), until the tensor is dropped.
    pub fn pass_to(&mut self, output: Tensor, bytes: u64) -> Tensor {
        let bytes = bytes.min(self.bytes);
        let is_counted = bytes >= SMALLEST_COUNTED && matches!(self.term, Term::Call { .. });
        let mut output = match output.try_into_mut() {
            Ok(output) if is_counted => output,
            uncounted => {
                self.shrink(bytes);
                return uncounted.map_or_else(|shared| shared, |own| own.freeze());
            }
        };
        self.bytes -= bytes;
        self.budget.ledger.make_lasting(bytes);
        output.attach(Self { budget: self.budget.clone(), bytes, term: Term::Buffer });
        output.freeze()
    }

    /// Gives back `bytes`, or all that it has if that is less.
    pub fn shrink(&mut self, bytes: u64) {
        let (MemoryBudget { ledger, held }, bytes) = (&self.budget, bytes.min(self.bytes));
        self.bytes -= bytes;
        match self.term {
            _ if bytes == 0 => {}
            Term::Call { .. } => ledger.give_back(bytes),
            Term::Buffer => ledger.give_back_lasting(bytes),
            Term::Program => {
                held.fetch_sub(bytes, Relaxed);
                ledger.programs.fetch_sub(bytes, Relaxed);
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
