//! How long a node's calls have taken, by their size.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use crate::kernel::WorkSize;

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
    /// Whether the size said how much there was to do.
    is_telling: bool,
    /// Whether the node has had calls in its device's queue ever since.
    is_of_busy_period: bool,
    took: Duration,
    ended: Instant,
}

impl Sample {
    /// Its seconds, in proportion if it was larger than `size`.
    fn scaled_down(&self, size: usize) -> f64 {
        self.took.as_secs_f64() * (weight(size) / self.weight).min(1.0)
    }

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
    pub(super) fn record(
        &mut self,
        WorkSize { size, is_telling }: WorkSize,
        took: Duration,
        ended: Instant,
    ) {
        let samples = self.0.entry(class(size)).or_default();
        samples.truncate(KEPT - 1);
        samples.push_front(Sample {
            weight: weight(size),
            is_telling,
            is_of_busy_period: true,
            took,
            ended,
        });
    }

    pub(super) fn end_busy_period(&mut self) {
        self.0.values_mut().flatten().for_each(|sample| sample.is_of_busy_period = false);
    }

    /// What work of this size cannot be expected to beat: the median of recent work that was no larger.
    pub(super) fn at_least(&self, size: usize, now: Instant) -> Option<Duration> {
        self.median_below(size, |sample| sample.is_fresh(now))
    }

    /// As `at_least`, to refuse others for. Work whose size is hidden says something about the traffic that it came
    /// with, and nothing about the next.
    pub(super) fn to_book(&self, size: usize, now: Instant) -> Option<Duration> {
        self.median_below(size, |it| it.is_fresh(now) && (it.is_telling || it.is_of_busy_period))
    }

    fn median_below(
        &self,
        size: usize,
        counts: impl Fn(&Sample) -> bool + Copy,
    ) -> Option<Duration> {
        let scaled = |sample: &Sample| sample.scaled_down(size);
        let mut no_larger = self.0.range(..=class(size)).rev();
        no_larger
            .find_map(|(_, samples)| quantile(enough(samples, EVIDENCE, counts)?.map(scaled), 0.5))
    }

    /// What this work is shown to take at least, so that it may be refused for it: work that was no larger has taken
    /// that long, and no work of that size or more has lately been quicker.
    pub(super) fn proven(
        &self,
        WorkSize { size, is_telling }: WorkSize,
        now: Instant,
    ) -> Option<Duration> {
        let counts = |sample: &&Sample| is_telling && sample.is_telling && sample.is_fresh(now);
        let mut no_larger = self.0.range(..=class(size)).rev();
        let (nearest, _) =
            no_larger.find(|(_, samples)| samples.iter().filter(counts).count() >= EVIDENCE)?;
        let no_smaller = self.0.range(nearest..).flat_map(|(_, samples)| samples).filter(counts);
        // Sizes in one class differ by up to a fifth.
        let seconds = |it: &Sample| it.scaled_down(size.max(it.weight as usize * 4 / 5));
        quantile(no_smaller.map(seconds), 0.0)
    }

    pub(super) fn typical(&self, size: usize, now: Instant) -> Option<Duration> {
        self.estimate(size, 0.5, EVIDENCE, now)
    }

    /// What most work of this size will not exceed.
    pub(super) fn at_most(&self, size: usize, now: Instant) -> Option<Duration> {
        self.estimate(size, 0.75, 1, now)
    }

    /// The median of the slowest class that has been seen lately, in this busy period.
    pub(super) fn slowest(&self, now: Instant) -> Duration {
        let seconds = |sample: &Sample| sample.took.as_secs_f64();
        let median = |samples| {
            quantile(
                enough(samples, EVIDENCE, |it| it.is_fresh(now) && it.is_of_busy_period)?
                    .map(seconds),
                0.5,
            )
        };
        self.0.values().filter_map(median).max().unwrap_or_default()
    }

    /// The lower of what the next larger work took, and the next smaller work scaled up.
    fn estimate(&self, size: usize, share: f64, fewest: usize, now: Instant) -> Option<Duration> {
        let scaled = |s: &Sample| s.took.as_secs_f64() * (weight(size) / s.weight).max(1.0);
        let estimate = |(_, samples)| {
            quantile(enough(samples, fewest, |it| it.is_fresh(now))?.map(scaled), share)
        };
        let smaller = self.0.range(..=class(size)).rev().find_map(estimate);
        smaller.into_iter().chain(self.0.range(class(size)..).find_map(estimate)).min()
    }
}

/// The samples that count, if there are at least `fewest`.
fn enough(
    samples: &VecDeque<Sample>,
    fewest: usize,
    counts: impl Fn(&Sample) -> bool + Copy,
) -> Option<impl Iterator<Item = &Sample>> {
    let counting = samples.iter().filter(move |sample| counts(sample));
    counting.clone().nth(fewest - 1).map(|_| counting)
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
