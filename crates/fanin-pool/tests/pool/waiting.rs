//! Spinning and sleeping.

use std::time::Duration;

use fanin_pool::{Pool, SpinPolicy};

use crate::{eventually, pool, stop};

fn all_sleep(pool: &Pool) {
    eventually(|| pool.stats().sleeping == pool.threads());
}

#[test]
fn an_idle_pool_sleeps() {
    let pool = pool(4);
    pool.launch(64, |_| ());
    pool.warm();
    all_sleep(&pool);
}

#[test]
fn a_new_policy_reaches_workers_that_are_spinning() {
    let pool = pool(2);
    all_sleep(&pool);
    pool.set_spin(SpinPolicy::default().usual(Duration::MAX));
    pool.warm();
    assert_eq!(pool.stats().sleeping, 0);
    pool.set_spin(SpinPolicy::NEVER);
    all_sleep(&pool);
}

#[tokio::test]
async fn workers_stay_awake_until_the_last_guard_is_dropped() {
    let policy = SpinPolicy::NEVER.low_latency(Duration::MAX);
    let pool = Pool::builder().threads(2).spin(policy).build().unwrap();
    all_sleep(&pool);
    let (first, second) = (pool.low_latency(), pool.low_latency());
    drop(first);
    for _ in 0..20 {
        pool.spawn(|| ()).await.unwrap();
        assert_eq!(pool.stats().sleeping, 0);
    }
    drop(second);
    all_sleep(&pool);
}

#[test]
fn no_policy_holds_up_shutdown() {
    let for_ever = SpinPolicy::default().usual(Duration::MAX);
    let pool = Pool::builder().threads(2).spin(for_ever).build().unwrap();
    let _guard = pool.low_latency();
    _ = pool.blocking_shutdown_timeout(Duration::ZERO);
    pool.set_spin(for_ever);
    stop(&pool);
}
