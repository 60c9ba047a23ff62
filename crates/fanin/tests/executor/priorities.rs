//! Who goes first, at admission and before a device.

use fanin::Priority::{self, High, Low, Normal};
use fanin::test::MockDevice;
use fanin::{ErrorKind, Executor};
use futures::future::join_all;

use fanin::Limits;
use tokio::time::sleep;

use crate::support::*;

/// One rig where runs wait for admission, and one where they wait for the device.
async fn bottlenecks() -> [Rig; 2] {
    [
        Rig::with(limited(1, 1000), MockDevice::new(), &chain(&["a"])).await,
        Rig::with(Executor::builder(), MockDevice::new().slots(1), &chain(&["a"])).await,
    ]
}

/// The order in which runs of these priorities are served, when they all arrive behind another.
async fn order(rig: &Rig, priorities: &[Priority]) -> Vec<usize> {
    let gate = rig.mock.node("a").gate();
    let mut runs = vec![rig.plan.run(x(-1.0))];
    for (n, &priority) in priorities.iter().enumerate() {
        settle().await;
        runs.push(rig.plan.run(x(n as f32).priority(priority)));
    }
    settle().await;
    gate.open();
    assert!(join_all(runs).await.iter().all(Result::is_ok));
    served(&rig.mock)[1..].iter().map(|&n| n as usize).collect()
}

#[tokio::test(start_paused = true)]
async fn higher_levels_go_first_and_each_in_order_of_arrival() {
    for rig in bottlenecks().await {
        assert_eq!(order(&rig, &[Low, Normal, High, Low, High, Normal]).await, [2, 4, 1, 5, 0, 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_level_that_is_passed_over_16_times_goes_next() {
    let priorities: Vec<_> = [Low, Low, Normal].into_iter().chain([High; 60]).collect();
    for rig in bottlenecks().await {
        let order = order(&rig, &priorities).await;
        let place = |run| order.iter().position(|&n| n == run).unwrap();
        assert_eq!([place(2), place(0), place(1)], [16, 17, 34]);
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_full_queue_the_newest_of_the_lowest_level_loses_its_place() {
    let rig = Rig::with(limited(1, 3), MockDevice::new(), &chain(&["a"])).await;
    let gate = rig.mock.node("a").gate();
    let arrivals = [Normal, Low, Low, Normal, High, Low].into_iter().zip(0_u8..);
    let runs: Vec<_> =
        arrivals.map(|(level, n)| rig.plan.run(x(n.into()).priority(level))).collect();
    gate.open();
    let refusals: Vec<_> =
        join_all(runs).await.into_iter().map(|it| Some(it.err()?.kind())).collect();
    let refused = Some(ErrorKind::Overloaded);
    assert_eq!(refusals, [None, None, refused, None, None, refused]);
    assert_eq!(served(&rig.mock), [0.0, 4.0, 3.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn low_priority_is_served_even_while_higher_runs_keep_the_queue_full() {
    let rig = Rig::with(limited(1, 4), MockDevice::new(), &chain(&["a"])).await;
    rig.mock.node("a").delay(10 * MS);
    let mut runs = Vec::new();
    for _ in 0..300 {
        runs.extend([High, High, Low].map(|it| rig.plan.run(x(it as u8 as f32).priority(it))));
        tokio::time::sleep(10 * MS).await;
    }
    let served = served(&rig.mock);
    let low = served.iter().filter(|&&level| level == 0.0).count();
    assert!((5..=20).contains(&low), "{low} of {}", served.len());
}

#[tokio::test(start_paused = true)]
async fn another_plans_traffic_does_not_put_low_before_high() {
    for is_busy in [false, true] {
        let rig = Rig::new(&chain(&["other"])).await;
        let limits = Limits::new().running(1);
        let plan = rig.executor.load_with(&chain(&["a"]), limits).await.unwrap();
        rig.mock.node("a").delay(100 * MS);
        let mut runs: Vec<_> = (0..40).map(|_| plan.run(x(0.0).priority(Priority::Low))).collect();
        runs.push(plan.run(x(1.0).priority(Priority::High)));
        let other = rig.plan.clone();
        let traffic = tokio::spawn(async move {
            if !is_busy {
                return;
            }
            loop {
                _ = other.run(x(9.0)).await;
                sleep(2 * MS).await;
            }
        });
        join_all(runs).await;
        traffic.abort();
        let place = served(&rig.mock).iter().filter(|&&n| n != 9.0).position(|&n| n == 1.0);
        assert_eq!(place, Some(1), "other plan busy: {is_busy}");
    }
}
