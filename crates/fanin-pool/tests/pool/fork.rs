//! Loops over many threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use fanin_pool::{Grain, Pool, Shard};

use crate::{SIZES, Visits, eventually, pool, stop};

fn costly() -> Grain {
    Grain::nanos_per_item(1e9)
}

fn assert_covers(pool: &Pool, len: usize, grain: Grain) {
    let visits = Visits::new(len);
    let lanes: Vec<_> = (0..=pool.threads()).map(|_| AtomicBool::new(false)).collect();
    pool.parallel_for(len, grain, |shard| {
        assert!(!shard.range().is_empty());
        assert!(!lanes[shard.lane()].swap(true, SeqCst), "two shards share a lane");
        shard.range().for_each(|item| visits.visit(item));
        thread::yield_now();
        lanes[shard.lane()].store(false, SeqCst);
    });
    visits.assert_each_once();
}

fn shards(pool: &Pool, len: usize, grain: Grain) -> Vec<Shard> {
    let shards = Mutex::new(Vec::new());
    pool.parallel_for(len, grain, |shard| shards.lock().unwrap().push(shard));
    shards.into_inner().unwrap()
}

#[test]
fn every_item_is_visited_once_on_pools_of_every_size() {
    for threads in SIZES {
        let pool = pool(threads);
        for len in [0, 1, 2, 4, 15, 100] {
            for grain in
                [costly(), Grain::nanos_per_item(900.0), Grain::blocks(1), Grain::blocks(7)]
            {
                assert_covers(&pool, len, grain);
            }
        }
    }
}

#[test]
fn fixed_blocks_cover_exactly_and_are_counted_as_in_tensorflow() {
    let many = pool(16);
    for block in [1, 7, 10, 64, 100, 256, 1000, 9999] {
        for len in [block - 1, block, block + 1, 2 * block, 17 * block + 3] {
            assert_covers(&many, len, Grain::blocks(block));
        }
    }
    for pool in [many, pool(1)] {
        let counts = [(3, 3), (4, 3), (7, 3), (7, 1), (7, 0)]
            .map(|(len, block)| shards(&pool, len, Grain::blocks(block)).len());
        assert_eq!(counts, [1, 2, 3, 7, 1]);
    }
}

#[test]
fn a_cheap_loop_is_one_shard_on_the_caller() {
    let pool = pool(4);
    let [only] = &shards(&pool, 1000, Grain::nanos_per_item(10.0))[..] else {
        panic!("it was split")
    };
    assert_eq!((only.range(), only.lane()), (0..1000, 4));
    assert!(shards(&pool, 1000, Grain::nanos_per_item(100.0)).len() > 1);
}

#[test]
fn a_launch_on_an_idle_pool_uses_as_many_threads_as_it_has() {
    for threads in SIZES {
        let (pool, barrier) = (pool(threads), Barrier::new(threads));
        let leaders = AtomicUsize::new(0);
        pool.launch(threads, |_| _ = leaders.fetch_add(barrier.wait().is_leader().into(), SeqCst));
        assert_eq!(leaders.into_inner(), 1);
    }
}

#[test]
fn chunks_are_disjoint_and_match_their_shards() {
    for (threads, len, width) in
        [(1, 10, 3), (4, 0, 5), (4, 1001, 10), (7, 64, 0), (3, 5, usize::MAX)]
    {
        for grain in [costly(), Grain::blocks(3)] {
            let mut data = vec![0; len];
            pool(threads).parallel_chunks(&mut data, width, grain, |shard, chunk| {
                let first = shard.range().start * width.max(1);
                chunk.iter_mut().zip(first..).for_each(|(element, index)| *element += index + 1);
            });
            assert_eq!(data, Vec::from_iter(1..=len));
        }
    }
}

#[test]
fn the_same_error_comes_back_on_one_thread_or_many_and_every_task_runs() {
    let check = |item: usize| if item % 17 == 13 { Err(item) } else { Ok(()) };
    for threads in SIZES {
        let (pool, visits) = (pool(threads), Visits::new(100));
        let launched = pool.launch(100, |task| {
            visits.visit(task);
            check(task)
        });
        assert_eq!(launched, Err(13));
        visits.assert_each_once();
        assert_eq!(
            pool.parallel_for(100, costly(), |shard| shard.range().try_for_each(check)),
            Err(13)
        );
        assert_eq!(pool.launch(13, check), Ok(()));
    }
}

#[test]
fn the_first_failure_counts_even_if_it_comes_last_or_is_a_panic() {
    let (pool, second_failed) = (pool(2), AtomicBool::new(false));
    let launch = |first: fn() -> Result<(), usize>| {
        pool.launch(2, |task| {
            if task == 1 {
                second_failed.store(true, SeqCst);
                resume_unwind(Box::new("second"));
            }
            eventually(|| second_failed.swap(false, SeqCst));
            first()
        })
    };
    assert_eq!(launch(|| Err(0)), Err(0));
    let panic = |first| {
        *catch_unwind(AssertUnwindSafe(|| launch(first))).unwrap_err().downcast::<&str>().unwrap()
    };
    assert_eq!(panic(|| resume_unwind(Box::new("first"))), "first");
    assert_eq!(panic(|| Ok(())), "second");
}

#[test]
fn a_panic_on_the_caller_waits_for_a_helper_that_still_borrows() {
    let (pool, barrier, finished) = (pool(2), Barrier::new(2), AtomicBool::new(false));
    let caller_panics = |_| {
        barrier.wait();
        if pool.current_worker().is_none() {
            resume_unwind(Box::new(()));
        }
        (0..1000).for_each(|_| thread::yield_now());
        finished.store(true, SeqCst);
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.launch(2, caller_panics))).is_err());
    assert!(finished.into_inner());
}

#[test]
fn a_launch_needs_no_worker_and_runs_nobody_elses_job() {
    let pool = pool(2);
    let (busy, lock) = (Arc::new(Barrier::new(3)), Arc::new(Mutex::new(0)));
    let held = lock.lock().unwrap();
    for job in 0..4 {
        let (busy, lock) = (busy.clone(), lock.clone());
        let wants_the_lock = move || {
            if job < 2 {
                busy.wait();
            }
            *lock.lock().unwrap() += 1;
        };
        pool.spawn_detached(wants_the_lock).unwrap();
        if job == 1 {
            eventually(|| pool.stats().queued == 0);
        }
    }
    busy.wait();
    assert_covers(&pool, 100, costly());
    assert_eq!(pool.stats().queued, 2);

    drop(held);
    stop(&pool);
    assert_eq!(*lock.lock().unwrap(), 4);
    assert_covers(&pool, 100, costly());
}

#[test]
fn loops_nest_on_every_worker_at_once() {
    for threads in SIZES {
        let (pool, all_busy) = (pool(threads), Arc::new(Barrier::new(threads)));
        let (done, finished) = mpsc::channel();
        for _ in 0..threads {
            let (inside, all_busy, done) = (pool.clone(), all_busy.clone(), done.clone());
            let nest = move || {
                all_busy.wait();
                inside.launch(3, |_| inside.launch(2, |_| assert_covers(&inside, 5, costly())));
                done.send(()).unwrap();
            };
            pool.spawn_detached(nest).unwrap();
        }
        drop(done);
        assert_eq!(finished.iter().count(), threads);
    }
}

#[tokio::test]
async fn in_the_async_form_the_caller_only_awaits() {
    for threads in [1, 4] {
        let (pool, visits) = (pool(threads), Arc::new(Visits::new(50)));
        let counted = visits.clone();
        let on_workers = move |shard: Shard| {
            shard.range().for_each(|item| counted.visit(item));
            if shard.lane() < threads { Ok(()) } else { Err("on the caller") }
        };
        assert_eq!(pool.parallel_for_async(50, costly(), on_workers).await, Ok(Ok(())));
        visits.assert_each_once();

        assert_eq!(
            pool.launch_async(9, |task| if task > 2 { Err(task) } else { Ok(()) }).await,
            Ok(Err(3))
        );
        let panicked =
            pool.launch_async::<()>(9, |task| resume_unwind(Box::new(task.to_string()))).await;
        assert_eq!(panicked.unwrap_err().to_string(), "panicked: 0");
    }
}

#[test]
fn an_error_whose_destructor_panics_costs_no_task() {
    struct Bomb(usize);
    impl Drop for Bomb {
        fn drop(&mut self) {
            if self.0 > 0 {
                resume_unwind(Box::new("in drop"));
            }
        }
    }
    for threads in [1, 2, 5] {
        let visits = Visits::new(100);
        let launched = pool(threads).launch(100, |task| {
            visits.visit(task);
            Err(Bomb(task))
        });
        assert_eq!(launched.map_err(|bomb| bomb.0), Err(0));
        visits.assert_each_once();
    }
}

#[test]
fn a_worker_takes_a_waiting_job_between_two_launches() {
    let (pool, job_ran) = (pool(2), Arc::new(AtomicBool::new(false)));
    let (open, gate) = mpsc::channel::<()>();
    pool.spawn_detached(move || _ = gate.recv()).unwrap();
    eventually(|| pool.stats().queued == 0);

    // The free worker is inside the first launch while the job and the second launch arrive.
    let (entered, second_is_posted) = (Barrier::new(3), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            pool.launch(2, |_| {
                entered.wait();
                eventually(|| second_is_posted.load(SeqCst));
            });
        });
        entered.wait();
        let flag = job_ran.clone();
        pool.spawn_detached(move || flag.store(true, SeqCst)).unwrap();
        pool.launch(2, |_| {
            second_is_posted.store(true, SeqCst);
            eventually(|| job_ran.load(SeqCst));
        });
    });
    drop(open);
}
