//! One series in the recorder of the `metrics` crate, or nothing without that feature.

pub(crate) use imp::Facade;

#[cfg(feature = "metrics")]
mod imp {
    use metrics::{Counter, Gauge, Histogram, Label};

    use crate::observe::series::{Kind, Series};

    pub(crate) enum Facade {
        Counter(Counter),
        Gauge(Gauge),
        Histogram(Histogram),
    }

    impl Facade {
        pub(crate) fn new(series: &Series, labels: &[(&'static str, &str)]) -> Self {
            let &Series { name, help, kind } = series;
            let labels = labels.iter().map(|&(key, value)| Label::new(key, value.to_owned()));
            let labels: Vec<_> = labels.collect();
            match kind {
                Kind::Counter => {
                    metrics::describe_counter!(name, help);
                    Self::Counter(metrics::counter!(name, labels))
                }
                Kind::Gauge => {
                    metrics::describe_gauge!(name, help);
                    Self::Gauge(metrics::gauge!(name, labels))
                }
                Kind::Seconds | Kind::Sizes => {
                    metrics::describe_histogram!(name, help);
                    Self::Histogram(metrics::histogram!(name, labels))
                }
            }
        }

        pub(crate) fn record(&self, value: f64) {
            match self {
                Self::Counter(counter) => counter.increment(value as u64),
                Self::Gauge(gauge) => gauge.set(value),
                Self::Histogram(histogram) => histogram.record(value),
            }
        }

        pub(crate) fn set(&self, value: u64) {
            match self {
                Self::Counter(counter) => counter.absolute(value),
                _ => self.record(value as f64),
            }
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod imp {
    use crate::observe::series::Series;

    pub(crate) struct Facade;

    impl Facade {
        pub(crate) fn new(_: &Series, _: &[(&'static str, &str)]) -> Self {
            Self
        }

        pub(crate) fn record(&self, _: f64) {}
    }
}
