//! Seeded traffic through everything at once. `cargo test --workspace` runs a short form; for the long one:
//!
//!     SOAK_RUNS=10000000 cargo test --release -p fanin-tests --test soak -- --nocapture
//!
//! `SOAK_SEED` is the first episode's seed. The counts are process-wide, so this file has one test.

mod callers;
mod episode;
mod formula;
mod tally;

use std::alloc::System;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use self::tally::Tally;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Anything that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(120);
const WARM_UP_EPISODES: u64 = 5;
/// Lock tables, and garbage that waits for a later collection.
const SLACK_BYTES: isize = 256 << 10;

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect("a number"))
}

fn live_bytes() -> isize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated.wrapping_sub(stats.bytes_deallocated) as isize
}

/// Where the OS lists them.
fn threads() -> Option<usize> {
    std::fs::read_dir("/proc/self/task").map(Iterator::count).ok()
}

#[test]
fn every_run_resolves_truly_and_nothing_is_left() {
    static STRAY_PANICS: AtomicUsize = AtomicUsize::new(0);
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // Tokio's timers panic once their runtime has stopped, which fanin catches.
        let is_expected =
            |text: &str| text.starts_with(formula::POISON) || text.contains("being shutdown");
        if !panic.payload_as_str().is_some_and(is_expected) {
            STRAY_PANICS.fetch_add(1, Relaxed);
            report(panic);
        }
    }));

    let (runs, first, at_first) =
        (setting("SOAK_RUNS", 30_000), setting("SOAK_SEED", 0), threads());
    let (mut tally, mut warm, mut seed) = (Tally::default(), isize::MAX, first);
    while tally.runs() < runs {
        tally.add(&episode::run(seed));
        let start = Instant::now();
        while threads() > at_first {
            assert!(start.elapsed() < PATIENCE, "seed {seed} has left {:?} threads", threads());
            std::thread::yield_now();
        }
        assert_eq!(STRAY_PANICS.load(Relaxed), 0, "seed {seed}");
        warm = if seed == first + WARM_UP_EPISODES { live_bytes() } else { warm };
        let grown = live_bytes().saturating_sub(warm);
        assert!(grown < SLACK_BYTES, "{grown} bytes more after seed {seed}");
        seed += 1;
    }
    println!("{} runs in {} episodes: {tally:?}", tally.runs(), seed - first);
    println!("{} bytes above the warm level", live_bytes().saturating_sub(warm));
    assert!(tally.answered() > runs / 4, "{tally:?}");
}
