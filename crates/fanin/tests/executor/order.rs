//! Nodes that go in order, among layers, versions and nested graphs.

use std::sync::{Arc, Mutex};

use fanin::test::MockDevice;
use fanin::{ErrorKind, Graph, Program};
use futures::future::join_all;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_next_call_waits_for_one_that_runs_on_after_its_run_has_ended() {
    let graph = from_x_to_y(|graph, x| ordered(graph, "a", x));
    let rig = Rig::on(MockDevice::new().uninterruptible(), &graph).await;
    let gate = rig.mock.node("a").gate();
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(MS)).await), ErrorKind::DeadlineExceeded);
    let next = rig.plan.run(x(2.0));
    settle().await;
    assert_eq!(served(&rig.mock), [1.0]);
    gate.open();
    assert_eq!(y(next.await), 2.0);
}

#[test]
fn an_ordered_node_cannot_give_an_attempt_up() {
    let mut graph = Graph::builder("test");
    _ = graph.node("a", Program::new("anything", ()).in_order()).attempt_timeout(MS).done();
    let message = r#"node "a": it takes one call at a time, in order, so it cannot give one up"#;
    assert_error(graph.build(), ErrorKind::InvalidGraph, message);
}

#[tokio::test(start_paused = true)]
async fn a_failed_run_gives_up_its_turn_though_its_attempt_hangs() {
    let graph = from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").attempt_timeout(50 * MS).input(x).output();
        ordered(graph, "b", a)
    });
    let rig = Rig::on(MockDevice::new().uninterruptible(), &graph).await;
    rig.mock.node("a").delay(3600 * SECOND);
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::AttemptTimedOut);
    rig.mock.node("a").delay(MS);
    assert_eq!(y(rig.plan.run(x(2.0).timeout(60 * SECOND)).await), 2.0);
}

async fn order_at_b(rig: &Rig, between: impl Future) -> Vec<f32> {
    let written = Arc::new(Mutex::new(Vec::new()));
    let seen = written.clone();
    rig.mock.node("b").reply(move |call| {
        seen.lock().unwrap().push(numbers(call.input(0)?)[0]);
        Ok(call.take_input(0)?)
    });
    rig.mock.node("a").delay(100 * MS);
    let first = rig.plan.run(x(1.0));
    settle().await;
    rig.mock.node("a").delay(MS);
    between.await;
    join_all([first, rig.plan.run(x(2.0))]).await;
    written.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn order_holds_across_a_swap() {
    let graph = from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").input(x).output();
        ordered(graph, "b", a)
    });
    let rig = Rig::new(&graph).await;
    assert_eq!(order_at_b(&rig, async {}).await, [1.0, 2.0], "control");
    assert_eq!(order_at_b(&rig, rig.plan.replace(&graph)).await, [1.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn order_holds_in_a_graph_as_a_node() {
    let inner = from_x_to_y(|graph, x| ordered(graph, "b", x));
    let graph = from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").input(x).output();
        graph.node("inner", Program::graph(&inner)).input(a).output()
    });
    assert_eq!(order_at_b(&Rig::new(&graph).await, async {}).await, [1.0, 2.0]);
}
