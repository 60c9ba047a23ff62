//! Jobs, threads and shutdown.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::time::Duration;

use fanin_pool::Pool;

use crate::{SIZES, Visits, eventually, pool, stop};

#[test]
fn pools_of_every_size_start_and_stop_with_their_hooks() {
    for threads in SIZES {
        let (started, stopped) = (Arc::new(Visits::new(threads)), Arc::new(Visits::new(threads)));
        let hook = |visits: &Arc<Visits>| {
            let visits = visits.clone();
            move |index| visits.visit(index)
        };
        let pool = Pool::builder()
            .threads(threads)
            .on_start(hook(&started))
            .on_stop(hook(&stopped))
            .build()
            .unwrap();
        started.assert_each_once();
        stop(&pool);
        stopped.assert_each_once();
    }
}

#[test]
fn dropping_the_pool_still_runs_each_detached_job_once() {
    for threads in SIZES {
        let (exit, exits) = mpsc::channel();
        let pool = Pool::builder()
            .threads(threads)
            .on_stop(move |_| exit.send(()).unwrap())
            .build()
            .unwrap();
        let visits = Arc::new(Visits::new(15));
        for job in 0..15 {
            let visits = visits.clone();
            pool.spawn_detached(move || visits.visit(job)).unwrap();
        }
        drop(pool);
        assert_eq!(exits.iter().count(), threads);
        visits.assert_each_once();
    }
}

#[test]
fn thirty_jobs_meet_on_thirty_threads_again_and_again() {
    let (pool, barrier) = (pool(30), Arc::new(Barrier::new(31)));
    for round in 0..2000 {
        let meet = {
            let barrier = barrier.clone();
            move || _ = barrier.wait()
        };
        // Every other round they come from one worker's own queue, and have to be stolen.
        let inside = pool.clone();
        let spawn_all = move || (0..29).for_each(|_| inside.spawn_detached(meet.clone()).unwrap());
        let barrier_inside = barrier.clone();
        if round % 2 == 0 {
            spawn_all();
            pool.spawn_detached(move || _ = barrier_inside.wait()).unwrap();
        } else {
            let first = move || {
                spawn_all();
                barrier_inside.wait();
            };
            pool.spawn_detached(first).unwrap();
        }
        barrier.wait();
    }
}

#[tokio::test]
async fn a_job_knows_its_thread() {
    let (named, other) = (Pool::builder().name("my\0pool").threads(1).build().unwrap(), pool(1));
    let inside = named.clone();
    let seen = named.spawn(move || {
        (
            std::thread::current().name().map(str::to_owned),
            inside.current_worker(),
            other.current_worker(),
        )
    });
    assert_eq!(seen.await.unwrap(), (Some("mypool-0".into()), Some(0), None));
    assert_eq!(named.current_worker(), None);
}

#[tokio::test]
async fn the_stack_is_as_large_as_asked() {
    let pool = Pool::builder().threads(1).stack_size(64 << 20).build().unwrap();
    assert_eq!(pool.spawn(|| std::hint::black_box(&mut [1_u8; 8 << 20])[5]).await, Ok(1));
}

#[test]
fn a_flood_never_runs_on_the_caller() {
    let pool = pool(1);
    let (open, gate) = mpsc::channel::<()>();
    pool.spawn_detached(move || _ = gate.recv()).unwrap();
    let (caller, elsewhere) = (std::thread::current().id(), Arc::new(AtomicUsize::new(0)));
    for _ in 0..50_000 {
        let elsewhere = elsewhere.clone();
        let job =
            move || _ = elsewhere.fetch_add((std::thread::current().id() != caller).into(), SeqCst);
        pool.spawn_detached(job).unwrap();
    }
    assert_eq!(elsewhere.load(SeqCst), 0);
    eventually(|| pool.stats().queued == 50_000);
    drop(open);
    stop(&pool);
    assert_eq!(elsewhere.load(SeqCst), 50_000);
}

#[tokio::test]
async fn panics_of_every_kind_leave_both_threads_working() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            resume_unwind(Box::new("in drop"));
        }
    }
    let pool = pool(2);
    for _ in 0..100 {
        let text = pool.spawn::<()>(|| resume_unwind(Box::new("boom"))).await.unwrap_err();
        assert_eq!(text.to_string(), "panicked: boom");
        assert!(pool.spawn::<()>(|| resume_unwind(Box::new(7))).await.unwrap_err().is_panic());
        assert!(pool.spawn::<()>(|| resume_unwind(Box::new(Bomb))).await.unwrap_err().is_panic());
        pool.spawn_detached(|| resume_unwind(Box::new(Bomb))).unwrap();
        drop(pool.spawn(|| ()));
    }
    let barrier = Arc::new(Barrier::new(2));
    let [a, b] =
        [barrier.clone(), barrier].map(|barrier| pool.spawn(move || barrier.wait().is_leader()));
    assert_ne!(a.await.unwrap(), b.await.unwrap());
}

#[tokio::test]
async fn shutdown_finishes_accepted_jobs_except_dropped_ones_and_refuses_later_ones() {
    let pool = pool(1);
    let (open, gate) = mpsc::channel::<()>();
    let ran = Arc::new(AtomicUsize::new(0));
    let add = |amount| {
        let ran = ran.clone();
        move || _ = ran.fetch_add(amount, SeqCst)
    };
    let _blocker = pool.spawn(move || gate.recv());
    let _kept = pool.spawn(add(1));
    pool.spawn_detached(add(2)).unwrap();
    drop(pool.spawn(add(10)));

    assert!(!pool.blocking_shutdown_timeout(Duration::ZERO));
    assert_eq!(
        pool.spawn(add(100)).await.unwrap_err().to_string(),
        "the compute pool has shut down"
    );
    assert!(pool.spawn_detached(add(100)).is_err());
    drop(open);
    tokio::join!(pool.shutdown(), pool.shutdown());
    assert_eq!(ran.load(SeqCst), 3);
}

fn chain(pool: Pool, goes_on: impl Fn() -> bool + Send + 'static) {
    if goes_on() {
        pool.clone().spawn_detached(move || chain(pool, goes_on)).unwrap();
    }
}

#[test]
fn a_chain_that_schedules_itself_finishes_during_shutdown() {
    for threads in SIZES {
        let (pool, links) = (pool(threads), Arc::new(AtomicUsize::new(0)));
        let (open, gate) = mpsc::channel::<()>();
        let (inside, counted) = (pool.clone(), links.clone());
        let first = move || {
            _ = gate.recv();
            chain(inside, move || counted.fetch_add(1, SeqCst) + 1 < 1000);
        };
        pool.spawn_detached(first).unwrap();
        assert!(!pool.blocking_shutdown_timeout(Duration::ZERO));
        drop(open);
        stop(&pool);
        assert_eq!(links.load(SeqCst), 1000);
    }
}

#[tokio::test]
async fn an_endless_chain_does_not_starve_a_job_from_outside() {
    let (pool, goes_on) = (pool(1), Arc::new(AtomicBool::new(true)));
    let (flag, links) = (goes_on.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = links.clone();
    chain(pool.clone(), move || {
        counted.fetch_add(1, SeqCst);
        flag.load(SeqCst)
    });
    eventually(|| links.load(SeqCst) > 100);
    assert_eq!(pool.spawn(move || goes_on.swap(false, SeqCst)).await, Ok(true));
}

#[test]
fn a_job_that_races_shutdown_runs_exactly_if_it_was_accepted() {
    for _ in 0..200 {
        let (pool, ran) = (pool(2), Arc::new(AtomicUsize::new(0)));
        let accepted = std::thread::scope(|scope| {
            let spawn = || {
                let ran = ran.clone();
                pool.spawn_detached(move || _ = ran.fetch_add(1, SeqCst))
            };
            let spawner = scope.spawn(move || (0..2000).take_while(|_| spawn().is_ok()).count());
            eventually(|| ran.load(SeqCst) > 0);
            stop(&pool);
            spawner.join().unwrap()
        });
        assert_eq!(ran.load(SeqCst), accepted);
    }
}

#[test]
fn a_stop_hook_cannot_add_work_that_would_be_lost() {
    let (handle, results) = (Arc::new(Mutex::new(None::<Pool>)), mpsc::channel());
    let inside = handle.clone();
    let hook = move |_| {
        results.0.send(inside.lock().unwrap().take().unwrap().spawn_detached(|| ())).unwrap()
    };
    let pool = Pool::builder().threads(1).on_stop(hook).build().unwrap();
    *handle.lock().unwrap() = Some(pool.clone());
    stop(&pool);
    assert!(results.1.recv().unwrap().is_err());
}

#[test]
fn a_pool_that_cannot_start_says_why_and_leaves_no_thread() {
    let error = Pool::builder().threads(0).build().unwrap_err();
    assert_eq!(error.to_string(), "a pool must have from 1 to 4096 threads, not 0");

    let (exit, exits) = mpsc::channel();
    let fail_one = |index| {
        if index == 1 {
            resume_unwind(Box::new("no GPU"));
        }
    };
    let builder = Pool::builder()
        .threads(3)
        .on_start(fail_one)
        .on_stop(move |index| exit.send(index).unwrap());
    assert_eq!(builder.build().unwrap_err().to_string(), "a start hook panicked: no GPU");
    assert_eq!(exits.iter().sum::<usize>(), 2, "threads 0 and 2 stop");
}

#[test]
fn a_long_job_holds_up_no_other() {
    let (pool, (seen, order)) = (pool(2), mpsc::channel());
    let ((open, gate), start) = (mpsc::channel::<()>(), Arc::new(Barrier::new(3)));
    for start in [start.clone(), start.clone()] {
        pool.spawn_detached(move || _ = start.wait()).unwrap();
    }
    pool.spawn_detached(move || _ = gate.recv()).unwrap();
    for (job, seen) in std::iter::repeat_n(seen, 100).enumerate() {
        pool.spawn_detached(move || seen.send(job).unwrap()).unwrap();
    }
    start.wait();
    assert_eq!(Vec::from_iter(order), Vec::from_iter(0..100));
    drop(open);
}

#[tokio::test]
async fn a_worker_in_an_endless_chain_still_steals_from_one_that_waits() {
    let (pool, goes_on) = (pool(2), Arc::new(AtomicBool::new(true)));
    let (inside, flag) = (pool.clone(), goes_on.clone());
    let parent = pool.spawn(move || {
        let links = Arc::new(AtomicUsize::new(0));
        let (counted, chained) = (links.clone(), flag.clone());
        chain(inside.clone(), move || {
            counted.fetch_add(1, SeqCst) < usize::MAX && chained.load(SeqCst)
        });
        eventually(|| links.load(SeqCst) > 100);
        let child = flag.clone();
        inside.spawn_detached(move || child.store(false, SeqCst)).unwrap();
        eventually(|| !flag.load(SeqCst));
    });
    parent.await.unwrap();
}

#[tokio::test]
async fn a_job_does_not_wait_for_its_own_pool_to_stop() {
    let pool = pool(1);
    let inside = pool.clone();
    assert_eq!(
        pool.spawn(move || inside.blocking_shutdown_timeout(Duration::MAX)).await,
        Ok(false)
    );
    pool.shutdown().await;
}
