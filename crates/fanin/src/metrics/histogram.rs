/// How a number has been distributed, in buckets of which four make a doubling.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    counts: Vec<u64>,
    sum: u128,
    greatest: u64,
    /// How many of what is recorded make one of what is reported.
    pub(super) per_unit: f64,
}

impl Histogram {
    pub(super) fn new(per_unit: f64) -> Self {
        Self { counts: Vec::new(), sum: 0, greatest: 0, per_unit }
    }

    pub(super) fn record(&mut self, value: u64) {
        let bucket = bucket(value);
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += 1;
        self.sum += u128::from(value);
        self.greatest = self.greatest.max(value);
    }

    /// How many numbers there have been.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their exact sum.
    pub fn sum(&self) -> f64 {
        self.sum as f64 / self.per_unit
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
        let bound = self.counts.iter().position(reaches).map_or(u64::MAX, upper_bound);
        bound.min(self.greatest) as f64 / self.per_unit
    }

    /// Exact if `bound` is a power of two.
    pub(super) fn count_up_to(&self, bound: u64) -> u64 {
        self.counts.iter().take(bucket(bound) + 1).sum()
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
