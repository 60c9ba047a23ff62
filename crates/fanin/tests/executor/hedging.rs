//! A second attempt beside a slow one.

use fanin::test::MockDevice;
use fanin::trace::{Level, Phase, Trace};
use fanin::{Batching, ErrorKind, Executor, Hedge, Retry};

use crate::support::*;

/// The first call goes to `rig.mock`, and a hedge to the other replica.
async fn replicas(graph: &fanin::Graph) -> (Rig, MockDevice) {
    let (first, second) = (MockDevice::new().slots(1), MockDevice::new().slots(1));
    let executor = Executor::builder()
        .measure(true)
        .device("mock", first.clone())
        .device("mock", second.clone());
    let executor = executor.build().unwrap();
    let plan = executor.load(graph).await.unwrap();
    (Rig { mock: first, executor, plan }, second)
}

#[tokio::test(start_paused = true)]
async fn a_slow_call_is_overtaken_on_the_other_replica_and_cancelled() {
    for graph in [
        single(|node| node.hedge(20 * MS)),
        single(|node| node.hedge(20 * MS).batch(Batching::new(4))),
    ] {
        let (rig, other) = replicas(&graph).await;
        rig.mock.node("a").delay(SECOND);
        other.node("a").delay(5 * MS);
        let trace = Trace::new(Level::Nodes);
        assert_eq!(timed(async { y(rig.plan.run(x(1.0).trace(&trace)).await) }).await, (1.0, 25));
        assert_eq!((served(&rig.mock), served(&other)), (vec![1.0], vec![1.0]));
        assert_at_rest(&rig.executor);
        let marks: Vec<_> =
            trace.events().into_iter().filter(|it| it.phase == Phase::Mark).collect();
        assert!(matches!(&marks[..], [only] if &*only.name == "hedge"), "{marks:?}");

        rig.mock.node("a").delay(5 * MS);
        rig.assert_healthy().await;
        assert_eq!(node_metrics(&rig.plan, "a").hedges, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_fails_leaves_the_answer_to_the_other() {
    let (rig, other) = replicas(&single(|node| node.hedge(20 * MS))).await;
    rig.mock.node("a").delay(50 * MS);
    other.node("a").fail_next("the hedge");
    assert_eq!(timed(async { y(rig.plan.run(x(1.0)).await) }).await, (1.0, 50));

    let (rig, other) = replicas(&single(|node| node.hedge(20 * MS))).await;
    rig.mock.node("a").delay(30 * MS).fail_next("earlier");
    other.node("a").delay(30 * MS).fail_next("later");
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, r#"node "a": later"#);
}

#[tokio::test(start_paused = true)]
async fn a_quick_failure_is_retried_and_not_hedged() {
    let retry = Retry::new(2).only_if(|_| true);
    let (rig, other) = replicas(&single(|node| node.hedge(20 * MS).retry(retry))).await;
    rig.mock.node("a").fail_next("no");
    assert_eq!(timed(async { y(rig.plan.run(x(1.0)).await) }).await, (1.0, 0));
    assert_eq!((served(&other), node_metrics(&rig.plan, "a").hedges), (vec![1.0], 0));
}

#[tokio::test(start_paused = true)]
async fn when_every_call_is_slow_hedges_stay_within_their_budget() {
    let graph = single(|node| node.hedge(Hedge::after(MS).budget(0.05)));
    let rig = Rig::with(Executor::builder().measure(true), MockDevice::new(), &graph).await;
    rig.mock.node("a").delay(10 * MS);
    for _ in 0..201 {
        rig.assert_healthy().await;
    }
    // Ten that were saved, and one for every twenty calls.
    assert_eq!(node_metrics(&rig.plan, "a").hedges, 20);

    let wrong =
        rig.executor.load(&single(|node| node.hedge(Hedge::after(MS).budget(f64::NAN)))).await;
    let message = r#"node "a": the budget of its hedge must be above 0 and at most 1, not NaN"#;
    assert_error(wrong, ErrorKind::InvalidGraph, message);
}
