//! Pinning and priority, as the OS reports them.

use fanin_pool::{Placement, Pool, pin_current_thread};

#[cfg(not(any(target_os = "linux", target_os = "android")))]
#[test]
fn pinning_says_that_it_is_not_supported() {
    let built = Pool::builder().placement(Placement::Fastest).build().unwrap_err();
    for error in [built, pin_current_thread(&Placement::Fastest).unwrap_err()] {
        assert!(error.to_string().contains("not supported on"), "{error}");
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux {
    use std::sync::{Arc, Barrier, mpsc};

    use rustix::thread::{CpuSet, sched_getaffinity};

    use super::*;

    fn mask() -> Vec<usize> {
        let mask = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect()
    }

    /// Each worker's mask after `change`, which is made while they are all busy.
    fn masks_after(pool: &Pool, change: impl FnOnce()) -> Vec<Vec<usize>> {
        let (barrier, (report, reports)) =
            (Arc::new(Barrier::new(pool.threads() + 1)), mpsc::channel());
        for _ in 0..pool.threads() {
            let (inside, barrier, report) = (pool.clone(), barrier.clone(), report.clone());
            let job = move || {
                barrier.wait();
                barrier.wait();
                report.send((inside.current_worker(), mask())).unwrap();
            };
            pool.spawn_detached(job).unwrap();
        }
        barrier.wait();
        change();
        barrier.wait();
        let mut masks: Vec<_> = reports.iter().take(pool.threads()).collect();
        masks.sort();
        masks.into_iter().map(|(_, mask)| mask).collect()
    }

    #[test]
    fn a_short_list_wraps_and_a_busy_pool_can_be_moved_and_freed() {
        let all = mask();
        let (first, last) = (all[0], all[all.len() - 1]);
        let pool =
            Pool::builder().threads(4).placement(Placement::Cores(vec![last])).build().unwrap();
        let after = |placement| masks_after(&pool, || pool.set_placement(&placement).unwrap());
        assert_eq!(masks_after(&pool, || ()), [[last]; 4]);
        assert_eq!(after(Placement::Cores(vec![first, last])), [[first], [last], [first], [last]]);
        for ranked in [Placement::Fastest, Placement::Middle] {
            assert!(after(ranked).iter().all(|mask| mask.len() == 1 && all.contains(&mask[0])));
        }
        assert_eq!(after(Placement::Anywhere), vec![all; 4]);
    }

    #[test]
    fn a_core_outside_the_mask_is_an_error_that_moves_nothing() {
        let all = mask();
        let pool = Pool::builder().threads(2).build().unwrap();
        let outside = Placement::Cores(vec![all[0], usize::MAX]);
        let message =
            format!("core {} is outside the affinity mask, which allows {all:?}", usize::MAX);
        for error in [
            Pool::builder().placement(outside.clone()).build().unwrap_err(),
            pool.set_placement(&outside).unwrap_err(),
            pin_current_thread(&outside).unwrap_err(),
        ] {
            assert_eq!(error.to_string(), message);
        }
        assert_eq!(masks_after(&pool, || ()), vec![all; 2]);
        let empty = Pool::builder().placement(Placement::Cores(Vec::new())).build().unwrap_err();
        assert_eq!(empty.to_string(), "the list of cores is empty");
    }

    #[test]
    fn a_pinned_thread_builds_a_pool_of_one_and_is_restored() {
        let all = mask();
        let one = Placement::Cores(vec![all[0]]);
        let pinned = pin_current_thread(&one).unwrap();
        assert_eq!((mask(), Pool::builder().build().unwrap().threads()), (vec![all[0]], 1));
        drop(pinned);
        assert_eq!(mask(), all);

        let kept = std::thread::spawn(move || {
            pin_current_thread(&one).map(|pinned| pinned.keep()).map(|()| mask())
        });
        assert_eq!(kept.join().unwrap().unwrap(), [all[0]]);
    }

    #[tokio::test]
    async fn low_priority_applies_to_the_workers_alone() {
        let niceness =
            || rustix::process::getpriority_process(Some(rustix::thread::gettid())).unwrap();
        let before = niceness();
        let pool = Pool::builder().threads(1).low_priority(true).build().unwrap();
        assert_eq!((pool.spawn(niceness).await.unwrap(), niceness()), (19, before));
    }
}
