//! Prometheus's text format.

use std::collections::BTreeMap;

use super::Metrics;
use super::figures::{Figure, Labels};
use crate::observe::series::{Kind, Series};

/// The snapshots in Prometheus's text format. If there are several, [label](Metrics::labelled) them.
pub fn prometheus(snapshots: &[Metrics]) -> String {
    // All lines of a series must stand together.
    let mut families = BTreeMap::<_, String>::new();
    for snapshot in snapshots {
        let mut add = |series: &'static Series, labels: Labels<'_>, figure: Figure<'_>| {
            let family = families.entry(series.name).or_insert_with(|| header(series));
            write(family, series, &snapshot.labels(labels), &figure);
        };
        snapshot.recorded(&mut add);
        snapshot.sampled(|series, labels, value| add(series, labels, Figure::Number(value)));
    }
    families.into_values().collect()
}

fn header(Series { name, help, kind }: &Series) -> String {
    let kind = match kind {
        Kind::Counter => "counter",
        Kind::Gauge => "gauge",
        Kind::Seconds | Kind::Sizes => "histogram",
    };
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")
}

fn write(text: &mut String, series: &Series, labels: Labels<'_>, figure: &Figure<'_>) {
    let mut line = |suffix: &str, bound: Option<&str>, value: f64| {
        let labels = labels.iter().copied().chain(bound.map(|bound| ("le", bound)));
        let escape =
            |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> =
            labels.map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        *text += &format!("{}{suffix}{labels} {value}\n", series.name);
    };
    let histogram = match figure {
        Figure::Number(number) => return line("", None, *number as f64),
        Figure::Histogram(histogram) => histogram,
    };
    // From 16 µs to a minute, or from 1 to 1,024.
    for bound in if series.kind == Kind::Seconds { 14..=36 } else { 0..=10 }.map(|power| 1 << power)
    {
        let in_units = (bound as f64 / histogram.per_unit).to_string();
        line("_bucket", Some(&in_units), histogram.count_up_to(bound) as f64);
    }
    line("_bucket", Some("+Inf"), histogram.count() as f64);
    line("_sum", None, histogram.sum());
    line("_count", None, histogram.count() as f64);
}
