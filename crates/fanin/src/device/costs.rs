//! How long a node's calls have taken, by their size.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

/// Few, so that the estimates follow a device that slows down or recovers.
const KEPT: usize = 5;
/// One sample is no ground for a refusal, since a first call is often slow.
const EVIDENCE: usize = 2;
const CLASSES_PER_DOUBLING: f64 = 4.0;
/// Refused work is not measured, so a sample that is grounds for refusal has to expire.
pub(super) const SHELF_LIFE: Duration = Duration::from_secs(1);

/// The latest samples in each class of sizes. Estimates assume that more work takes no less time.
#[derive(Default)]
pub(super) struct Costs(BTreeMap<u32, VecDeque<Sample>>);

struct Sample {
    /// One more than the size, so never zero.
    weight: f64,
    took: Duration,
    ended: Instant,
}

impl Sample {
    fn is_fresh(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.ended) <= SHELF_LIFE + self.took * 2
    }
}

fn weight(size: usize) -> f64 {
    size as f64 + 1.0
}

fn class(size: usize) -> u32 {
    (weight(size).log2() * CLASSES_PER_DOUBLING) as u32
}

/// The seconds that stand `share` of the way from the shortest to the longest.
fn quantile(seconds: impl Iterator<Item = f64>, share: f64) -> Option<Duration> {
    let mut sorted: SmallVec<[f64; KEPT]> = seconds.collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let chosen = sorted[(sorted.len().checked_sub(1)? as f64 * share) as usize];
    // Far beyond any deadline, and far from overflowing a sum.
    Some(Duration::from_secs_f64(chosen.min(1e9)))
}

impl Costs {
    pub(super) fn record(&mut self, size: usize, took: Duration, ended: Instant) {
        let samples = self.0.entry(class(size)).or_default();
        samples.truncate(KEPT - 1);
        samples.push_front(Sample { weight: weight(size), took, ended });
    }

    /// What work of this size cannot be expected to beat: the median of recent work that was no larger.
    pub(super) fn at_least(&self, size: usize, now: Instant) -> Duration {
        let scaled = |s: &Sample| s.took.as_secs_f64() * (weight(size) / s.weight).min(1.0);
        let mut no_larger = self.0.range(..=class(size)).rev();
        let median = |(_, samples)| quantile(fresh(samples, EVIDENCE, now)?.map(scaled), 0.5);
        no_larger.find_map(median).unwrap_or_default()
    }

    pub(super) fn typical(&self, size: usize, now: Instant) -> Option<Duration> {
        self.estimate(size, 0.5, EVIDENCE, now)
    }

    /// What most work of this size will not exceed.
    pub(super) fn at_most(&self, size: usize, now: Instant) -> Option<Duration> {
        self.estimate(size, 0.75, 1, now)
    }

    /// The median of the slowest class that has been seen lately.
    pub(super) fn slowest(&self, now: Instant) -> Duration {
        let seconds = |sample: &Sample| sample.took.as_secs_f64();
        let median = |samples| quantile(fresh(samples, EVIDENCE, now)?.map(seconds), 0.5);
        self.0.values().filter_map(median).max().unwrap_or_default()
    }

    /// The lower of what the next larger work took, and the next smaller work scaled up.
    fn estimate(&self, size: usize, share: f64, fewest: usize, now: Instant) -> Option<Duration> {
        let scaled = |s: &Sample| s.took.as_secs_f64() * (weight(size) / s.weight).max(1.0);
        let estimate = |(_, samples)| quantile(fresh(samples, fewest, now)?.map(scaled), share);
        let smaller = self.0.range(..=class(size)).rev().find_map(estimate);
        smaller.into_iter().chain(self.0.range(class(size)..).find_map(estimate)).min()
    }
}

/// The samples that still count, if there are at least `fewest`.
fn fresh(
    samples: &VecDeque<Sample>,
    fewest: usize,
    now: Instant,
) -> Option<impl Iterator<Item = &Sample>> {
    let fresh = samples.iter().filter(move |sample| sample.is_fresh(now));
    fresh.clone().nth(fewest - 1).map(|_| fresh)
}

/// How much longer than foreseen the latest calls have waited. Costs vary, and batches overtake.
#[derive(Default)]
pub(super) struct Overruns(VecDeque<(Duration, Instant)>);

impl Overruns {
    const KEPT: usize = 16;

    pub(super) fn record(&mut self, overrun: Duration, now: Instant) {
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front((overrun, now));
    }

    /// The second longest, since one is no evidence.
    pub(super) fn likely(&self, now: Instant) -> Duration {
        let fresh =
            self.0.iter().filter(|(_, at)| now.saturating_duration_since(*at) <= SHELF_LIFE);
        let longest_two = |[first, second]: [Duration; 2], &(overrun, _): &(Duration, _)| {
            [first.max(overrun), second.max(first.min(overrun))]
        };
        fresh.fold([Duration::ZERO; 2], longest_two)[1]
    }
}
