//! The pool, through its public API.

mod denormals;
mod fork;
mod placement;
mod spans;
mod spawn;
mod waiting;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use fanin_pool::Pool;

/// The sizes that TensorFlow tests its pool at.
const SIZES: std::ops::RangeInclusive<usize> = 1..=29;

fn pool(threads: usize) -> Pool {
    Pool::builder().threads(threads).build().unwrap()
}

fn stop(pool: &Pool) {
    assert!(pool.blocking_shutdown_timeout(Duration::MAX));
}

/// Counts visits to each item.
struct Visits(Vec<AtomicUsize>);

impl Visits {
    fn new(items: usize) -> Self {
        Self((0..items).map(|_| 0.into()).collect())
    }

    fn visit(&self, item: usize) {
        self.0[item].fetch_add(1, SeqCst);
    }

    #[track_caller]
    fn assert_each_once(&self) {
        assert_eq!(self.0.iter().position(|visits| visits.load(SeqCst) != 1), None);
    }
}

/// Waits for a state that other threads are sure to reach. The limit only turns a hang into a failure.
#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}
