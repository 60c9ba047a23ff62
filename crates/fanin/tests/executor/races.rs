//! The first branch to succeed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use fanin::test::MockDevice;
use fanin::trace::{Level, Trace};
use fanin::{Call, ErrorKind, Executor, Graph, Inputs, Request, Tensor};

use crate::support::*;

/// `shared` feeds the branches `a1` → `a2`, which answers 1, and `b`, which answers 2.
async fn race(builder: fanin::ExecutorBuilder, mock: MockDevice) -> Rig {
    let graph = from_x_to_y(|graph, x| {
        let shared = mocked(graph, "shared").input(x).output();
        let a1 = mocked(graph, "a1").input(shared).output();
        let branches = [
            mocked(graph, "a2").inputs([a1, x]).output(),
            mocked(graph, "b").input(shared).output(),
        ];
        graph.first_ok("race", branches)
    });
    mock.node("a2").reply(|_| Ok(Tensor::from([1.0_f32])));
    mock.node("b").reply(|_| Ok(Tensor::from([2.0_f32])));
    Rig::with(builder.measure(true), mock, &graph).await
}

#[tokio::test(start_paused = true)]
async fn the_first_value_wins_and_the_other_branch_is_cancelled() {
    for fuses in [false, true] {
        let rig = race(Executor::builder().fuse_chains(fuses), MockDevice::new()).await;
        rig.mock.node("a1").delay(50 * MS);
        rig.mock.node("b").delay(20 * MS);
        let trace = Trace::new(Level::Nodes);
        let (outputs, took) = timed(rig.plan.run(x(0.0).trace(&trace))).await;
        let outputs = outputs.unwrap();
        assert_eq!((number(&outputs, "y"), took, outputs.failures().len()), (2.0, 20, 0));
        assert!(!rig.mock.called_nodes().contains(&"a2".into()));
        assert_eq!(trace.summary().graphs[0].critical_path, ["shared", "b", "race"]);
        assert_at_rest(&rig.executor);

        // The same state serves the next run, though `a2` had one of its inputs.
        rig.mock.node("b").delay(SECOND);
        assert_eq!(timed(async { y(rig.plan.run(x(0.0)).await) }).await, (1.0, 50));
        assert_eq!(rig.executor.gauges().idle_states, 1);
        assert_eq!(node_metrics(&rig.plan, "b").failures, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_branch_that_fails_leaves_the_race_to_the_others() {
    let rig = race(Executor::builder(), MockDevice::new()).await;
    rig.mock.node("a1").panic_next("oh no");
    rig.mock.node("b").delay(20 * MS);
    let outputs = rig.plan.run(x(0.0)).await.unwrap();
    assert_eq!(number(&outputs, "y"), 2.0);
    assert_eq!(outputs.failures().iter().map(|it| it.node().unwrap()).collect::<Vec<_>>(), ["a1"]);
    assert_eq!(node_metrics(&rig.plan, "a1").tolerated_failures, 1);
    assert_eq!(y(rig.plan.run(x(0.0)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_race_that_no_branch_wins_fails_with_their_errors() {
    let rig = race(Executor::builder(), MockDevice::new()).await;
    rig.mock.node("a1").delay(MS).fail_next("first");
    rig.mock.node("b").panic_next("second");
    let message =
        r#"node "race": no branch succeeded (also node "b": panicked: second): node "a1": first"#;
    assert_error(rig.plan.run(x(0.0)).await, ErrorKind::KernelFailed, message);
    rig.mock.node("shared").fail_next("both");
    let message = r#"node "race": no branch succeeded: node "shared": both"#;
    assert_error(rig.plan.run(x(0.0)).await, ErrorKind::KernelFailed, message);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_the_caller_needs_too_is_not_in_the_race() {
    let rig = race(Executor::builder(), MockDevice::new()).await;
    rig.mock.node("a1").delay(50 * MS);
    let request = || x(0.0).output("y").output("a1");
    let (outputs, took) = timed(rig.plan.run(request())).await;
    assert_eq!((y(outputs), took), (2.0, 50));
    rig.mock.node("a1").fail_next("no");
    assert_error(rig.plan.run(request()).await, ErrorKind::KernelFailed, r#"node "a1": no"#);
}

#[tokio::test(start_paused = true)]
async fn the_run_does_not_wait_for_a_loser_that_cannot_be_stopped_but_shutdown_does() {
    let rig = race(Executor::builder(), MockDevice::new().slots(2).uninterruptible()).await;
    rig.mock.node("a1").delay(SECOND);
    rig.mock.node("b").delay(20 * MS);
    assert_eq!(timed(async { y(rig.plan.run(x(0.0)).await) }).await, (2.0, 20));
    assert_eq!(rig.executor.gauges().busy_slots, 1);
    assert_eq!(timed(rig.executor.shutdown()).await.1, 980);
}

#[tokio::test]
async fn a_loser_on_a_thread_sees_that_it_is_cancelled() {
    let (has_started, has_stopped) = (fanin::test::Gate::new(), Arc::new(AtomicBool::new(false)));
    let (mut graph, gate, stopped) =
        (Graph::builder("race"), has_started.clone(), has_stopped.clone());
    let slow = graph.blocking("slow", (), move |(), call: &Call| {
        gate.open();
        futures::executor::block_on(call.cancellation().cancelled());
        stopped.store(call.is_cancelled(), SeqCst);
        Ok(1)
    });
    let fast = graph.task("fast", (), async move |(), _| {
        has_started.pass().await;
        Ok(2)
    });
    let first = graph.first_ok("first", [slow, fast]);
    graph.output("first", first);
    let plan = load(graph).await;
    assert_eq!(plan.run(Request::new()).await.unwrap().take(first).unwrap(), 2);
    plan.executor().shutdown().await;
    assert!(has_stopped.load(SeqCst));
}

#[tokio::test(start_paused = true)]
async fn races_nest_and_a_node_in_two_goes_on_until_both_are_over() {
    let graph = from_x_to_y(|graph, x| {
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| mocked(graph, name).input(x).output());
        let inner = graph.first_ok("inner", [a, b]);
        let (left, right) = (graph.first_ok("left", [inner, c]), graph.first_ok("right", [b, d]));
        mocked(graph, "join").inputs([left, right]).output()
    });
    let rig = Rig::new(&graph).await;
    for (delays, expected) in
        [([90, 30, 10, 80], 30), ([90, 90, 10, 20], 20), ([10, 40, 90, 90], 40)]
    {
        for (name, delay) in ["a", "b", "c", "d"].into_iter().zip(delays) {
            rig.mock.node(name).delay(delay * MS);
        }
        assert_eq!(timed(async { y(rig.plan.run(x(5.0)).await) }).await, (5.0, expected));
        assert_at_rest(&rig.executor);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_fails_its_branch_even_for_a_reader_that_can_do_without_and_skips_fail_nothing() {
    let mut graph = Graph::builder("race");
    let is_on = graph.input_value::<bool>("is on");
    let fails = graph.task("fails", ().when(is_on), async |(), _| Err::<u8, _>(unavailable()));
    let lenient = graph.task("lenient", fails.optional().when(is_on), async |_, _| Ok(1_u8));
    let first = graph.first_ok("first", [lenient]);
    graph.output("first", first);
    let plan = load(graph).await;
    assert_eq!(kind(plan.run(Request::new().value(is_on, true)).await), ErrorKind::Unavailable);
    assert_eq!(
        kind(plan.run(Request::new().value(is_on, false)).await.unwrap().get(first)),
        ErrorKind::Skipped
    );
}

#[tokio::test(start_paused = true)]
async fn a_branch_that_has_ended_gives_up_its_turn_at_a_node_in_order() {
    let graph = from_x_to_y(|graph, x| {
        let before = mocked(graph, "before").input(x).output();
        let branches =
            [ordered(graph, "ordered", before), mocked(graph, "other").input(x).output()];
        graph.first_ok("race", branches)
    });
    let rig = Rig::new(&graph).await;
    rig.mock.node("before").fail_next("no");
    rig.mock.node("other").delay(SECOND);
    let first = rig.plan.run(x(1.0));
    settle().await;
    assert_eq!(timed(async { y(rig.plan.run(x(2.0)).await) }).await, (2.0, 0));
    assert_eq!(y(first.await), 1.0);
}
