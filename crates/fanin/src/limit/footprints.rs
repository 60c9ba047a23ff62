//! How many bytes a plan's runs are seen to hold, by the size of their inputs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Bounds;

/// Each is for inputs four times as large as the one before. The first is for those under 1 KiB.
const CLASSES: usize = 14;
/// What a run is taken to hold until one of its class has been seen.
const FIRST_GUESS: u64 = 4 << 20;
/// Smaller values are not worth a lock on their way through a graph.
const SMALLEST_TRACKED: u64 = 4 << 10;

/// The estimates rise at once and fall slowly. They are hints, so they need no ordering and may lose an update.
pub(crate) struct Footprints {
    /// The most that a run's intermediate values hold together, plus one. Zero until a run has been seen.
    peaks: [AtomicU64; CLASSES],
    first_guess: u64,
    /// So many bytes that, if every running run had them, they would come to a sixteenth of the limit.
    negligible: u64,
    limit: u64,
}

fn class(input_bytes: u64) -> usize {
    (input_bytes >> 10).checked_ilog2().map_or(0, |log| log as usize / 2 + 1).min(CLASSES - 1)
}

impl Footprints {
    /// `asked_for` is a limit on running runs that the application has set. A mere guess never keeps a plan below it.
    pub(crate) fn new(plan: Bounds, executor: Bounds, asked_for: Option<usize>) -> Self {
        let for_each_run = |bounds: Bounds| bounds.bytes / bounds.running as u64;
        let limit = plan.bytes.min(executor.bytes);
        Self {
            peaks: Default::default(),
            first_guess: asked_for.map_or(FIRST_GUESS, |runs| FIRST_GUESS.min(limit / runs as u64)),
            negligible: for_each_run(plan).min(for_each_run(executor)) / 16,
            limit,
        }
    }

    /// The size from which a node's output counts.
    pub(crate) fn smallest_tracked(&self) -> u64 {
        self.negligible.clamp(1, SMALLEST_TRACKED)
    }

    /// What to count for a run that starts now. Zero if that is negligible, which spares most runs two shared counters.
    #[inline]
    pub(crate) fn expected(&self, input_bytes: u64) -> u64 {
        self.counted(input_bytes.saturating_add(self.peak(class(input_bytes))))
    }

    /// What to count for a run that holds `bytes`.
    #[inline]
    pub(crate) fn counted(&self, bytes: u64) -> u64 {
        if bytes < self.negligible { 0 } else { bytes.min(self.limit) }
    }

    /// A run in progress holds `bytes` beside its inputs.
    pub(crate) fn raise(&self, input_bytes: u64, bytes: u64) {
        let class = class(input_bytes);
        if bytes > self.peak(class) {
            self.peaks[class].fetch_max(bytes.saturating_add(1), Relaxed);
        }
    }

    /// A run has succeeded, and never held more than `peak` beside its inputs.
    #[inline]
    pub(crate) fn record(&self, input_bytes: u64, peak: u64) {
        let (known, seen) = (&self.peaks[class(input_bytes)], peak.saturating_add(1));
        match known.load(Relaxed) {
            before if before == seen => {}
            before if before < seen => known.store(seen, Relaxed),
            before => known.store(before - (before - seen).div_ceil(8), Relaxed),
        }
    }

    #[inline]
    fn peak(&self, class: usize) -> u64 {
        let seen = |peak: &AtomicU64| peak.load(Relaxed).checked_sub(1);
        seen(&self.peaks[class]).unwrap_or_else(|| {
            self.peaks[..class].iter().filter_map(seen).fold(self.first_guess, u64::max)
        })
    }
}
