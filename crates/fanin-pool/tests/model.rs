//! Checks the pool's own source for sleeping and for joining a launch, under every interleaving and
//! memory ordering that loom can reach.

#[path = "../src/latch.rs"]
mod latch;
#[path = "../src/sleep.rs"]
mod sleep;

mod sync {
    pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard, atomic};
    pub(crate) use loom::thread;
}

use std::sync::Arc;

use latch::Latch;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::{self, JoinHandle};
use sleep::Sleep;

fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(scenario);
}

/// What becomes of a worker after a job.
enum Worker {
    GoesOn,
    IsTakenForGood,
}

/// A pool whose queue is a counter. It is `Relaxed`, so only the protocol's fences order it.
struct Pool {
    sleep: Sleep,
    queued: AtomicUsize,
    started: AtomicUsize,
}

impl Pool {
    /// `job` gets the pool and the number of jobs that started before it.
    fn start(
        workers: usize,
        job: impl Fn(&Pool, usize) -> Worker + Send + Sync + 'static,
    ) -> (Arc<Self>, Vec<JoinHandle<()>>) {
        let (queued, started) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let (pool, job) =
            (Arc::new(Self { sleep: Sleep::new(workers), queued, started }), Arc::new(job));
        let spawn = |_| {
            let (pool, job) = (pool.clone(), job.clone());
            thread::spawn(move || pool.serve(&*job))
        };
        let threads = (0..workers).map(spawn).collect();
        (pool, threads)
    }

    fn push(&self) {
        self.queued.fetch_add(1, Relaxed);
        self.sleep.offer(1);
    }

    /// The shape of the real worker's loop.
    fn serve(&self, job: &impl Fn(&Pool, usize) -> Worker) {
        let has_work = || self.queued.load(Relaxed) > 0;
        let take =
            || self.queued.fetch_update(Relaxed, Relaxed, |queued| queued.checked_sub(1)).is_ok();
        loop {
            self.sleep.start_searching();
            while !take() {
                if !self.sleep.sleep(has_work) {
                    return;
                }
                thread::yield_now();
            }
            self.sleep.found_work(has_work);
            if let Worker::IsTakenForGood = job(self, self.started.fetch_add(1, Relaxed)) {
                return;
            }
        }
    }

    fn finish(&self, threads: Vec<JoinHandle<()>>) -> usize {
        self.sleep.close();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        self.started.load(Relaxed)
    }
}

// A lost wake-up shows as a deadlock, which loom reports.

#[test]
fn jobs_that_never_end_each_reach_a_worker() {
    for (workers, preemptions) in [(1, 5), (2, 2)] {
        model(preemptions, move || {
            let (pool, threads) = Pool::start(workers, |_, _| Worker::IsTakenForGood);
            (0..workers).for_each(|_| pool.push());
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(pool.started.load(Relaxed), workers);
        });
    }
}

#[test]
fn closing_runs_accepted_work_and_what_it_spawns_then_ends_every_worker() {
    model(2, || {
        let (pool, threads) = Pool::start(2, |pool, earlier| {
            if earlier == 0 {
                pool.push();
            }
            Worker::GoesOn
        });
        pool.push();
        assert_eq!(pool.finish(threads), 2);
    });
}

#[test]
fn warming_never_miscounts_the_sleepers() {
    model(2, || {
        let (pool, threads) = Pool::start(2, |_, _| Worker::GoesOn);
        pool.sleep.offer(2);
        assert!(pool.sleep.sleepers() <= 2);
        assert_eq!(pool.finish(threads), 0);
    });
}

#[test]
fn a_pool_whose_second_worker_never_starts_can_be_abandoned() {
    model(4, || {
        let sleep = Arc::new(Sleep::new(2));
        let worker = thread::spawn({
            let sleep = sleep.clone();
            move || {
                sleep.start_searching();
                sleep.sleep(|| false)
            }
        });
        sleep.abandon();
        assert!(!worker.join().unwrap());
    });
}

#[test]
fn a_launch_returns_only_after_its_helpers_last_access() {
    model(3, || {
        let latch = Arc::new(Latch::new());
        // Loom fails an access to a cell that is not ordered with the one before.
        let borrowed = [(); 2].map(|()| std::rc::Rc::new(UnsafeCell::new(())));
        for cell in borrowed.clone() {
            latch.enter();
            let latch = latch.clone();
            thread::spawn(move || {
                cell.with_mut(|_| ());
                latch.leave();
            });
        }
        latch.wait(|| false);
        borrowed.iter().for_each(|cell| cell.with_mut(|_| ()));
    });
}
