//! Feeds damaged samples to a parser, and keeps those that reach new code.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Runtime};

use crate::mutate;

/// `parse` describes its outcome. A case with a new kind of outcome has reached new code, and joins the samples.
/// Without `FUZZ_SECONDS`, it tries `short_form` cases.
pub fn fuzz(short_form: u64, mut samples: Vec<Vec<u8>>, mut parse: impl FnMut(&[u8]) -> String) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse().expect("a number"));
    let (limit, start) = (setting("FUZZ_SECONDS").map(Duration::from_secs), Instant::now());
    let (mut random, mut kinds, mut cases) =
        (StdRng::seed_from_u64(setting("FUZZ_SEED").unwrap_or(0)), HashSet::new(), 0);
    let whole = samples.len();
    while limit.map_or(cases < short_form, |limit| start.elapsed() < limit) {
        let from = if random.random() { &samples[..whole] } else { &samples };
        let (sample, other) =
            (from.choose(&mut random).unwrap().clone(), samples.choose(&mut random).unwrap());
        let case = mutate::mutate(sample, other, &mut random);
        let outcome = catch_unwind(AssertUnwindSafe(|| parse(&case)));
        let outcome = outcome.ok().filter(|outcome| !outcome.contains("panicked"));
        let outcome =
            outcome.unwrap_or_else(|| panic!("case {cases}: b\"{}\"", case.escape_ascii()));
        let unquoted = outcome.split(['"', '`']).step_by(2).flat_map(str::chars);
        if kinds.insert(unquoted.filter(char::is_ascii_lowercase).take(80).collect::<String>()) {
            samples.push(case);
        }
        cases += 1;
    }
    println!("{cases} cases with {} kinds of outcome", kinds.len());
    assert!(kinds.len() > 20, "the cases hardly get past the first check: {kinds:?}");
}

pub fn describe<T>(result: anyhow::Result<T>) -> String {
    result.map_or_else(|error| format!("{error:#}"), |_| "ok".into())
}

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}
