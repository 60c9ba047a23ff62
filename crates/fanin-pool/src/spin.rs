//! How long a thread with nothing to do keeps looking before it sleeps.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::Pool;

/// Looking more often would keep pulling away the cache lines that busy threads write.
const BETWEEN_LOOKS: Duration = Duration::from_nanos(400);
/// Yielding sooner invites the OS to put the threads that a worker wakes on that worker's core.
const YIELD_AFTER: Duration = Duration::from_micros(50);

/// How long an idle worker spins before it sleeps. Waking a sleeper takes tens of microseconds; a
/// spinning worker starts within about one, and uses a core meanwhile.
///
/// A task that awaits a job also spins, for up to 3 µs, because a short job ends before a thread
/// could be parked and woken. A thread whose jobs take longer backs off, until it spins for only
/// one job in 65. This spin is off under [`SpinPolicy::NEVER`], on a single core, and when the
/// pool's threads outnumber the cores or are pinned to the same core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SpinPolicy {
    usual: Duration,
    low_latency: Duration,
}

impl SpinPolicy {
    /// Sleep at once, even under a [`LowLatency`] guard.
    pub const NEVER: Self = Self { usual: Duration::ZERO, low_latency: Duration::ZERO };

    /// The usual limit. The default is 50 µs.
    pub fn usual(self, limit: Duration) -> Self {
        Self { usual: limit, ..self }
    }

    /// The limit while a [`LowLatency`] guard exists, if longer. The default is 100 ms.
    pub fn low_latency(self, limit: Duration) -> Self {
        Self { low_latency: limit, ..self }
    }
}

impl Default for SpinPolicy {
    fn default() -> Self {
        Self { usual: Duration::from_micros(50), low_latency: Duration::from_millis(100) }
    }
}

/// Keeps a pool's idle workers spinning for longer. Made by [`Pool::low_latency`].
#[derive(Debug)]
#[must_use = "the phase ends when the guard is dropped"]
pub struct LowLatency(Pool);

impl LowLatency {
    pub(crate) fn new(pool: Pool) -> Self {
        pool.shared().spin.guards.fetch_add(1, Relaxed);
        Self(pool)
    }
}

impl Drop for LowLatency {
    fn drop(&mut self) {
        self.0.shared().spin.guards.fetch_sub(1, Relaxed);
    }
}

/// The policy in force. These are only hints, so they need no ordering.
#[derive(Default)]
pub(crate) struct Spin {
    /// Whether a spinning worker is likely to be keeping the thread that it waits for off a core.
    lacks_cores: bool,
    usual_nanos: AtomicU64,
    low_latency_nanos: AtomicU64,
    guards: AtomicUsize,
}

impl Spin {
    pub(crate) fn new(policy: SpinPolicy, threads: usize, cores: usize) -> Self {
        let spin = Self { lacks_cores: cores == 1 || threads > cores, ..Self::default() };
        spin.set(policy);
        spin
    }

    pub(crate) fn set(&self, policy: SpinPolicy) {
        let nanos = |limit: Duration| u64::try_from(limit.as_nanos()).unwrap_or(u64::MAX);
        self.usual_nanos.store(nanos(policy.usual), Relaxed);
        self.low_latency_nanos.store(nanos(policy.low_latency.max(policy.usual)), Relaxed);
    }

    /// Whether idle workers spin on cores of their own.
    pub(crate) fn is_on(&self) -> bool {
        !self.lacks_cores && self.usual_nanos.load(Relaxed) > 0
    }

    /// A function that waits a moment and returns `true`, until the limit has passed. It reads the
    /// limit each time, so a change reaches those who are spinning already.
    pub(crate) fn spinner(&self, shares_cores: bool) -> impl FnMut() -> bool {
        let mut start = None;
        move || {
            let limit = match self.guards.load(Relaxed) {
                0 => &self.usual_nanos,
                _ => &self.low_latency_nanos,
            };
            let start = *start.get_or_insert_with(Instant::now);
            let spent = start.elapsed();
            if spent >= Duration::from_nanos(limit.load(Relaxed)) {
                return false;
            }
            if self.lacks_cores || shares_cores || spent >= YIELD_AFTER {
                std::thread::yield_now();
            } else {
                while start.elapsed() < spent + BETWEEN_LOOKS {
                    std::hint::spin_loop();
                }
            }
            true
        }
    }
}

/// Waits a moment for a job's result. A short job on a worker that is awake ends well before its caller's thread could
/// be parked and woken again. Where that turns out wrong, the thread does not try for more and more of its next jobs.
pub(crate) fn spin_for_result(is_ready: impl Fn() -> bool) {
    const LONGEST: Duration = Duration::from_micros(3);
    const MOST_SKIPPED: u32 = 64;
    thread_local!(static BACKOFF: Cell<(u32, u32)> = const { Cell::new((0, 0)) });

    let (left_to_skip, last_skipped) = BACKOFF.get();
    if left_to_skip > 0 {
        return BACKOFF.set((left_to_skip - 1, last_skipped));
    }
    let start = Instant::now();
    while !is_ready() && start.elapsed() < LONGEST {
        std::hint::spin_loop();
    }
    let skipped = if is_ready() { 0 } else { (2 * last_skipped).clamp(1, MOST_SKIPPED) };
    BACKOFF.set((skipped, skipped));
}
