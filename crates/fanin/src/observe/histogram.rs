/// How a number has been distributed, in buckets of which four make a doubling.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    counts: Counts,
    /// How many of what is recorded make one of what is reported.
    pub(crate) per_unit: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Counts {
    buckets: Vec<u64>,
    sum: u128,
    greatest: u64,
}

impl Counts {
    #[inline]
    pub(super) fn record_time(&mut self, time: std::time::Duration) {
        self.record(time.as_nanos().try_into().unwrap_or(u64::MAX), 1);
    }

    #[inline]
    pub(super) fn record(&mut self, value: u64, times: u64) {
        let bucket = bucket(value);
        if bucket >= self.buckets.len() {
            self.buckets.resize(bucket + 1, 0);
        }
        self.buckets[bucket] += times;
        self.sum += u128::from(value) * u128::from(times);
        self.greatest = self.greatest.max(value * times.min(1));
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.buckets.resize(self.buckets.len().max(other.buckets.len()), 0);
        self.buckets.iter_mut().zip(&other.buckets).for_each(|(own, other)| *own += other);
        self.sum += other.sum;
        self.greatest = self.greatest.max(other.greatest);
    }

    pub(super) fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

impl Histogram {
    /// Times are recorded in nanoseconds and reported in seconds.
    pub(super) fn of_times(counts: Counts) -> Self {
        Self { counts, per_unit: 1e9 }
    }

    pub(super) fn of_sizes(counts: Counts) -> Self {
        Self { counts, per_unit: 1.0 }
    }

    /// How many numbers there have been.
    pub fn count(&self) -> u64 {
        self.counts.count()
    }

    /// Their exact sum.
    pub fn sum(&self) -> f64 {
        self.counts.sum as f64 / self.per_unit
    }

    /// Their exact mean, or zero if there are none.
    pub fn mean(&self) -> f64 {
        self.sum() / self.count().max(1) as f64
    }

    /// What `share` of them, from 0 to 1, do not exceed. It is up to a quarter too high.
    pub fn quantile(&self, share: f64) -> f64 {
        let (wanted, mut seen) = ((share * self.count() as f64).ceil().max(1.0) as u64, 0);
        let reaches = |&count: &u64| {
            seen += count;
            seen >= wanted
        };
        let bound = self.counts.buckets.iter().position(reaches).map_or(u64::MAX, upper_bound);
        bound.min(self.counts.greatest) as f64 / self.per_unit
    }

    /// Exact if `bound` is a power of two.
    pub(crate) fn count_up_to(&self, bound: u64) -> u64 {
        self.counts.buckets.iter().take(bucket(bound) + 1).sum()
    }
}

fn bucket(value: u64) -> usize {
    let below = value.saturating_sub(1);
    let shift = below.max(4).ilog2() - 2;
    (4 * u64::from(shift) + (below >> shift)) as usize
}

fn upper_bound(bucket: usize) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    ((bucket - 4 * shift) as u64 + 1).saturating_mul(1 << shift)
}

#[test]
fn every_value_is_in_the_first_bucket_that_can_hold_it() {
    for value in (2..5000).chain([u64::MAX / 3, u64::MAX]) {
        let bucket = bucket(value);
        assert!(upper_bound(bucket - 1) < value && value <= upper_bound(bucket), "{value}");
        assert!(upper_bound(bucket) - value <= value / 4);
    }
}
