//! Cuts a range into shards.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::placement::AVERAGE_SPEED;

/// Less work than this is not worth handing to another thread.
const LEAST_NANOS: f64 = 10_000.0;

/// How finely a loop may be split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    least: usize,
    is_exact: bool,
}

impl Grain {
    /// Splits by cost, from a rough guess at the time that one item takes. No shard is under about
    /// 10 µs, so a loop of under 20 µs runs as one shard on the caller.
    ///
    /// Shards shrink towards the end of the loop, so that the threads finish together. A thread
    /// that is pinned to a faster core takes larger shards.
    pub fn nanos_per_item(nanos: f64) -> Self {
        // The cast saturates, so a cost of zero or NaN never splits.
        let least = (LEAST_NANOS / nanos.max(0.0)).abs().ceil() as usize;
        Self { least: least.max(1), is_exact: false }
    }

    /// Makes shards of exactly `items`, apart from the last, whatever the number of threads. Zero
    /// makes one shard.
    #[inline]
    pub fn blocks(items: usize) -> Self {
        Self { least: if items == 0 { usize::MAX } else { items }, is_exact: true }
    }
}

/// Hands out `0..len` in order, in claims that shrink as it runs out, so that there are few claims
/// and the threads still finish together.
pub(super) struct Cursor {
    /// `Relaxed`: it only divides the work, and the latch orders the results.
    next: AtomicUsize,
    len: usize,
    grain: Grain,
    /// How many threads are worth using.
    pub(super) threads: usize,
    /// The part of the rest that a thread claims for each unit of its speed: half of its fair share,
    /// in units of 2^-32.
    part_per_speed: u64,
}

impl Cursor {
    #[inline]
    pub(super) fn new(len: usize, grain: Grain, threads: usize) -> Self {
        let most_shards =
            if grain.is_exact { len.div_ceil(grain.least) } else { len / grain.least };
        let threads = most_shards.clamp(1, threads);
        let part_per_speed = (1 << 32) / (2 * threads as u64 * u64::from(AVERAGE_SPEED));
        Self { next: AtomicUsize::new(0), len, grain, threads, part_per_speed }
    }

    /// The next range for a thread of this `speed`.
    #[inline]
    pub(super) fn claim(&self, speed: u32) -> Option<Range<usize>> {
        let mut end = 0;
        let advance = |start: usize| {
            end = start + self.share(self.len - start, speed);
            (start < self.len).then_some(end)
        };
        Some(self.next.fetch_update(Relaxed, Relaxed, advance).ok()?..end)
    }

    #[inline]
    fn share(&self, left: usize, speed: u32) -> usize {
        let least = self.grain.least;
        if self.threads == 1 || left <= least {
            return left;
        }
        let share = ((left as u128 * u128::from(u64::from(speed) * self.part_per_speed)) >> 32)
            .clamp(least as u128, left as u128) as usize;
        match self.grain.is_exact {
            true if least == 1 => share,
            true => share - share % least,
            false if left - share < least => left,
            false => share,
        }
    }

    /// The shards of one claim.
    #[inline]
    pub(super) fn shards(&self, claim: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = if self.grain.is_exact { self.grain.least } else { usize::MAX };
        let Range { mut start, end } = claim;
        std::iter::from_fn(move || {
            let shard = start..end.min(start.saturating_add(size));
            start = shard.end;
            (!shard.is_empty()).then_some(shard)
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_faster_core_gets_a_larger_shard() {
        let first_claim = |speed| Cursor::new(1200, Grain::nanos_per_item(1e6), 2).claim(speed);
        assert_eq!(first_claim(AVERAGE_SPEED), Some(0..300));
        assert_eq!(first_claim(AVERAGE_SPEED * 3 / 2), Some(0..450));
        assert_eq!(first_claim(AVERAGE_SPEED / 2), Some(0..150));
    }

    #[test]
    fn shards_tile_exactly_for_any_length_grain_and_speeds() {
        let rng = &mut StdRng::seed_from_u64(1);
        for _ in 0..5000 {
            let (len, grain) = match rng.random_range(0..3) {
                0 => (rng.random_range(0..500), Grain::blocks(rng.random_range(0..40))),
                1 => {
                    (rng.random_range(0..5000), Grain::nanos_per_item(rng.random_range(0.0..900.0)))
                }
                _ => (usize::MAX - rng.random_range(0..3), Grain::nanos_per_item(1.0)),
            };
            let cursor = Cursor::new(len, grain, rng.random_range(1..9));
            let mut covered = 0;
            while let Some(claim) = cursor.claim(rng.random_range(0..8 * AVERAGE_SPEED)) {
                for shard in cursor.shards(claim) {
                    assert_eq!(shard.start, covered);
                    covered = shard.end;
                    if grain.is_exact {
                        assert_eq!(shard.len(), grain.least.min(len - shard.start));
                    } else {
                        assert!(shard.len() >= grain.least.min(len));
                    }
                }
            }
            assert_eq!(covered, len);
        }
    }

    #[test]
    fn a_nonsensical_cost_never_splits() {
        for nanos in [0.0, -0.0, -1.0, f64::NAN] {
            assert_eq!(Cursor::new(1 << 30, Grain::nanos_per_item(nanos), 8).threads, 1);
        }
        assert_eq!(Cursor::new(3, Grain::nanos_per_item(f64::INFINITY), 8).threads, 3);
    }
}
