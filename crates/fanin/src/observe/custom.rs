//! The series that a kernel records by itself.

use super::Histogram;
use super::facade::Facade;
use super::histogram::Counts;
use super::series::{Kind, Series};

/// What a node has [recorded](crate::Call::record) in a [`Series`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reading {
    /// A counter's sum, or a gauge's latest value.
    Number(u64),
    /// How times or sizes were distributed.
    Histogram(Histogram),
}

/// One series of one node.
pub(super) struct CustomMeter {
    pub(super) series: &'static Series,
    number: u64,
    counts: Counts,
    facade: Facade,
}

impl CustomMeter {
    pub(super) fn new(series: &'static Series, facade: Facade) -> Self {
        Self { series, number: 0, counts: Counts::default(), facade }
    }

    /// A time is in nanoseconds.
    pub(super) fn record(&mut self, value: u64) {
        match self.series.kind {
            Kind::Counter => self.number = self.number.saturating_add(value),
            Kind::Gauge => self.number = value,
            Kind::Seconds | Kind::Sizes => self.counts.record(value, 1),
        }
        self.facade
            .record(value as f64 / if self.series.kind == Kind::Seconds { 1e9 } else { 1.0 });
    }

    pub(super) fn read(&self) -> Reading {
        match self.series.kind {
            Kind::Counter | Kind::Gauge => Reading::Number(self.number),
            Kind::Seconds => Reading::Histogram(Histogram::of_times(self.counts.clone())),
            Kind::Sizes => Reading::Histogram(Histogram::of_sizes(self.counts.clone())),
        }
    }
}
