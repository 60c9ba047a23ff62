//! Medians and ratios, as a table or as JSON lines.

use std::collections::BTreeMap;
use std::io::{self, Write};

const OURS: &str = "fanin";

pub struct Report {
    json: bool,
    measurements: usize,
    /// For each contender and case, the median of its samples over ours from the same round.
    ratios: BTreeMap<String, Vec<f64>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, measurements: 0, ratios: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.measurements == 0
    }

    pub fn case(&mut self, case: &str, unit: &str, samples: &[(&str, Vec<f64>)]) -> io::Result<()> {
        let mut out = io::stdout().lock();
        let ours = samples.iter().find(|(contender, _)| *contender == OURS);
        for (contender, theirs) in samples {
            self.measurements += 1;
            let middle = median(theirs.iter().copied());
            if self.json {
                let line = serde_json::json!({"case": case, "contender": contender, "unit": unit, "median": middle});
                writeln!(out, "{line}")?;
                continue;
            }
            write!(out, "{case:<24} {contender:<20} {middle:>10.2} {unit}")?;
            if let Some((_, ours)) = ours.filter(|_| *contender != OURS) {
                let ratio = median(theirs.iter().zip(ours).map(|(theirs, ours)| theirs / ours));
                self.ratios.entry((*contender).to_owned()).or_default().push(ratio);
                write!(out, " {ratio:>8.3}× {OURS}")?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    pub fn summary(&self) -> io::Result<()> {
        for (contender, ratios) in self.ratios.iter().filter(|(_, ratios)| ratios.len() > 1) {
            let mean =
                (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            let cases = ratios.len();
            writeln!(
                io::stdout(),
                "geometric mean of {cases} cases: {contender} {mean:.3}× {OURS}"
            )?;
        }
        Ok(())
    }
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted: Vec<_> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[test]
fn the_median_of_an_even_number_is_between_the_middle_two() {
    assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
    assert_eq!(median([9.0, 1.0, 2.0, 3.0]), 2.5);
}
