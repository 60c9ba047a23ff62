use std::collections::BTreeMap;

/// How many runs ended in each way.
#[derive(Debug, Default)]
pub struct Tally(BTreeMap<String, u64>);

pub const ANSWERED: &str = "Answered";

impl Tally {
    pub fn count(&mut self, ending: impl Into<String>) {
        *self.0.entry(ending.into()).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(ending, count)| *self.0.entry(ending.clone()).or_default() += count);
    }

    pub fn runs(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn answered(&self) -> u64 {
        self.0.get(ANSWERED).copied().unwrap_or(0)
    }
}
