//! The pool of execution states is a cache that holds nothing of past runs.

use std::sync::Arc;

use fanin::test::MockDevice;
use fanin::{Executor, Request, Tensor};
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::support::*;

#[tokio::test]
async fn each_node_keeps_one_task_from_its_first_use() {
    let ids = Arc::new(std::sync::Mutex::new(Vec::new()));
    let rig = Rig::new(&chain(&["a", "b"])).await;
    for node in ["a", "b"] {
        let ids = ids.clone();
        rig.mock.node(node).reply(move |call| {
            ids.lock().unwrap().push(tokio::task::id());
            Ok(call.take_input(0)?)
        });
    }
    assert_eq!(alive_tasks(), 0);
    rig.plan.run(x(1.0).output("a")).await.unwrap();
    assert_eq!(alive_tasks(), 1);
    rig.assert_healthy().await;
    rig.assert_healthy().await;

    let ids = ids.lock().unwrap();
    let (a, b) = (ids[0], ids[2]);
    assert_ne!(a, b);
    assert_eq!(*ids, [a, a, b, a, b]);
}

#[tokio::test]
async fn fusion_gives_one_task_to_each_straight_chain_and_keeps_branches_apart() {
    let graph = from_x_to_y(|graph, x| {
        let mut chain = |names: [&str; 2], inputs: &[fanin::Value]| {
            let first = mocked(graph, names[0]).inputs(inputs.iter().copied()).output();
            mocked(graph, names[1]).inputs([first, x]).output()
        };
        let stem = chain(["s1", "s2"], &[x]);
        let branches = [chain(["l1", "l2"], &[stem]), chain(["r1", "r2"], &[stem])];
        chain(["j1", "j2"], &branches)
    });
    let rig = Rig::with(Executor::builder().fuse_chains(true), MockDevice::new(), &graph).await;
    let gates = ["l2", "r2"].map(|node| rig.mock.node(node).gate());
    let run = rig.plan.run(x(1.0));
    for gate in &gates {
        gate.reached(1).await;
    }
    gates.iter().for_each(|gate| gate.open());
    assert_eq!((y(run.await), alive_tasks()), (1.0, 4));
}

#[tokio::test]
async fn warming_makes_states_and_tasks_ahead_of_traffic() {
    let rig = Rig::with(Executor::builder().max_idle_states(1), MockDevice::new(), &fork()).await;
    rig.plan.warm(2).unwrap();
    rig.plan.warm(4).unwrap();
    assert_eq!((rig.executor.gauges().idle_states, alive_tasks()), (4, 12));
    assert!(rig.mock.calls().is_empty());

    try_join_all((0..4).map(|_| rig.plan.run(x(1.0)))).await.unwrap();
    assert_eq!((rig.executor.gauges().idle_states, alive_tasks()), (4, 12));
}

#[tokio::test(start_paused = true)]
async fn the_pool_is_no_limit_and_is_trimmed_without_a_timer() {
    for cap in [0, 1] {
        let rig =
            Rig::with(Executor::builder().max_idle_states(cap), MockDevice::new(), &fork()).await;
        let gate = rig.mock.node("left").gate();
        let runs: Vec<_> = (0..100).map(|_| rig.plan.run(x(1.0).timeout(1000 * MS))).collect();
        gate.reached(100).await;
        gate.open();
        try_join_all(runs).await.unwrap();

        // A paused clock would jump to any timer left behind while this waits for a thread.
        let start = Instant::now();
        let (done, waited) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || done.send(()));
        waited.await.unwrap();
        assert!(start.elapsed().is_zero());

        settle().await;
        assert_eq!((rig.executor.gauges().idle_states, alive_tasks()), (cap, 3 * cap));
        rig.executor.shutdown().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_returned_state_holds_nothing_of_its_run() {
    let rig = Rig::new(&fork()).await;
    rig.mock.node("right").delay(MS);
    for fails in [false, true] {
        if fails {
            rig.mock.node("right").fail_next("with the left branch waiting at the join");
        }
        let owner: Arc<[f32]> = Arc::from([1.0]);
        let input = Tensor::from_owner([1], owner.clone()).unwrap();
        let result = rig.plan.run(Request::new().input("x", input).context(owner.clone())).await;
        assert_eq!(result.is_err(), fails);
        drop(result);
        assert_eq!((Arc::strong_count(&owner), rig.executor.gauges().idle_states), (1, 1));
    }
    rig.assert_healthy().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_success_the_state_and_slots_are_back_before_the_caller_hears() {
    let graph = from_x_to_y(|graph, x| {
        let [y, other] = ["a", "b"].map(|name| graph.blocking(name, x, |x: Tensor, _| Ok(x)));
        graph.output("other", other);
        y
    });
    let rig = Rig::new(&graph).await;
    for _ in 0..2000 {
        rig.assert_healthy().await;
    }
    assert_eq!(rig.executor.gauges().idle_states, 1);
}
