//! TensorFlow's two benchmarks of its pool, with detached jobs.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Pools;
use crate::measure::{Bench, per_operation};

/// Counts jobs down, and wakes the thread that waits for them.
struct Countdown {
    left: AtomicUsize,
    waiter: Thread,
}

impl Countdown {
    /// Whether any job is left.
    fn count(&self) -> bool {
        let is_last = self.left.fetch_sub(1, AcqRel) == 1;
        if is_last {
            self.waiter.unpark();
        }
        !is_last
    }
}

fn time(jobs: usize, start: impl FnOnce(&'static Countdown)) -> anyhow::Result<Duration> {
    let countdown =
        &*Box::leak(Box::new(Countdown { left: jobs.into(), waiter: thread::current() }));
    let began = Instant::now();
    start(countdown);
    while countdown.left.load(Acquire) > 0 {
        thread::park();
    }
    Ok(began.elapsed())
}

trait Spawner: Copy + Send + 'static {
    fn spawn(self, job: impl FnOnce() + Send + 'static);
}

impl Spawner for &'static fanin::pool::Pool {
    fn spawn(self, job: impl FnOnce() + Send + 'static) {
        self.spawn_detached(job).expect("the pool is never shut down");
    }
}

impl Spawner for &'static rayon::ThreadPool {
    fn spawn(self, job: impl FnOnce() + Send + 'static) {
        rayon::ThreadPool::spawn(self, job);
    }
}

/// Each job schedules the next.
fn chain(pool: impl Spawner, countdown: &'static Countdown) {
    pool.spawn(move || {
        if countdown.count() {
            chain(pool, countdown);
        }
    });
}

/// One thread outside the pool schedules them all.
fn flood(pool: impl Spawner, jobs: usize) -> anyhow::Result<Duration> {
    time(jobs, |countdown| (0..jobs).for_each(|_| pool.spawn(|| _ = countdown.count())))
}

pub(super) fn run(bench: &mut Bench, pools: Pools) -> anyhow::Result<()> {
    if bench.wants_case("schedule-chain") {
        let contenders = vec![
            (
                "fanin",
                per_operation(1, |jobs| time(jobs, |countdown| chain(pools.fanin, countdown)))?,
            ),
            (
                "rayon-spawn",
                per_operation(1, |jobs| time(jobs, |countdown| chain(pools.rayon, countdown)))?,
            ),
        ];
        bench.compare("schedule-chain", "ns", contenders)?;
    }
    if bench.wants_case("schedule-flood") {
        let contenders = vec![
            ("fanin", per_operation(1, |jobs| flood(pools.fanin, jobs))?),
            ("rayon-spawn", per_operation(1, |jobs| flood(pools.rayon, jobs))?),
        ];
        bench.compare("schedule-flood", "ns", contenders)?;
    }
    Ok(())
}
