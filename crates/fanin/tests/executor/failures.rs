//! A kernel's error, panic or wrong reply fails its own run and no other.

use std::error::Error as _;
use std::io;

use anyhow::Context;
use fanin::test::{CallState, MockDevice};
use fanin::{Call, Error, ErrorKind, Executor, Program, Reply, Request, Signature, Spec, Tensor};
use futures::future::join_all;

use crate::support::*;

fn echo(call: &mut Call) -> anyhow::Result<Tensor> {
    Ok(call.take_input(0)?)
}

#[tokio::test(start_paused = true)]
async fn the_first_error_wins_and_is_heard_while_a_sibling_still_works() {
    let rig = Rig::on(MockDevice::new().uninterruptible(), &fork()).await;
    let gate = rig.mock.node("left").fail_next("later").gate();
    rig.mock.node("right").delay(MS).fail_next("first");

    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, r#"node "right": first"#);
    assert_eq!(rig.mock.calls()[0].state, CallState::Running);
    gate.open();
    settle().await;
    assert_eq!(rig.mock.called_nodes(), ["left", "right"]);
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_root_that_fails_before_its_sibling_starts_still_ends_the_run() {
    let rig = Rig::on(MockDevice::new().slots(1), &fork()).await;
    rig.mock.node("left").fail_next("at once");
    assert_eq!(rig.plan.run(x(1.0)).await.unwrap_err().node(), Some("left"));
    settle().await;
    assert_eq!(rig.mock.called_nodes(), ["left"]);
    rig.assert_healthy().await;
    assert_eq!(rig.executor.gauges().idle_states, 1, "the state was used again");
}

#[tokio::test(start_paused = true)]
async fn errors_and_panics_give_their_slots_back() {
    let graph = from_x_to_y(|graph, x| {
        let branches: Vec<_> =
            (0..8).map(|n| mocked(graph, &format!("b{n}")).input(x).output()).collect();
        mocked(graph, "join").inputs(branches).output()
    });
    let rig = Rig::on(MockDevice::new().slots(2), &graph).await;
    for holder in ["b0", "b1"] {
        rig.mock.node(holder).delay(MS).fail_next("broken").panic_next("worse");
    }
    for (kind, cause) in
        [(ErrorKind::KernelFailed, "broken"), (ErrorKind::Panicked, "panicked: worse")]
    {
        let error = rig.plan.run(x(1.0)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.to_string()),
            (kind, format!("node {:?}: {cause}", error.node().unwrap()))
        );
        settle().await;
    }
    assert_eq!(rig.mock.calls().len(), 4);
    rig.assert_healthy().await;
}

#[tokio::test]
async fn a_hundred_blocking_panics_leave_the_threads_working() {
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("risky", x, |x: Tensor, _| match x.as_slice::<f32>()? {
            [0.0] => std::panic::resume_unwind(Box::new("text")),
            [1.0] => std::panic::resume_unwind(Box::new(7)),
            _ => Ok(x),
        })
    });
    let rig = Rig::with(Executor::builder().threads(2), MockDevice::new(), &graph).await;
    let results = join_all((0..100_u8).map(|n| rig.plan.run(x(f32::from(n % 2))))).await;
    for (result, payload) in
        results.into_iter().zip(["text", "the payload is not a string"].iter().cycle())
    {
        assert_error(result, ErrorKind::Panicked, &format!("node \"risky\": panicked: {payload}"));
    }
    assert_eq!(y(rig.plan.run(x(2.0)).await), 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_destructor_that_panics_fails_one_run() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("in drop"));
        }
    }
    let rig = Rig::new(&chain(&["a"])).await;
    rig.plan.warm(8).unwrap();
    // The second needs no node, so it ends inside `Plan::run`.
    for request in [x(1.0), x(1.0).output("x")] {
        assert_error(
            rig.plan.run(request.context(Bomb)).await,
            ErrorKind::Panicked,
            "panicked: in drop",
        );
    }
    settle().await;
    rig.assert_healthy().await;
    assert_eq!(rig.executor.gauges().idle_states, 6);
    rig.executor.shutdown().await;
}

#[tokio::test]
async fn a_wrong_reply_says_what_was_expected() {
    let signature =
        Signature::new().input("in", Spec::f32().dim("k")).output("out", Spec::f32().dim("k"));
    let graph = from_x_to_y(|graph, x| {
        let plain = mocked(graph, "plain").input(x).output();
        let program = Program::new("declared", ()).with_signature(signature);
        graph.node("declared", program).on("mock").input(plain).output()
    });
    let rig = Rig::new(&graph).await;
    type Respond = fn() -> Reply;
    let replies: [(&str, Respond, &str); 5] = [
        ("plain", || ().into(), "expected 1 outputs from the kernel, got 0"),
        (
            "plain",
            || vec![Tensor::scalar(0_u8); 2].into(),
            "expected 1 outputs from the kernel, got 2",
        ),
        (
            "plain",
            || Reply::value(1_u8),
            r#"output "plain": expected tensor[..], got a Rust value of type u8"#,
        ),
        ("declared", || Tensor::from([1_u8]).into(), r#"output "out": expected f32[k], got u8[1]"#),
        (
            "declared",
            || Tensor::from([0.0_f32; 2]).into(),
            r#"output "out": expected f32[k] with k = 1 as in "in", got f32[2]"#,
        ),
    ];
    for (node, reply, message) in replies {
        rig.mock.node(node).reply(move |_| Ok(reply()));
        assert_error(
            rig.plan.run(x(1.0)).await,
            ErrorKind::InvalidReply,
            &format!("node {node:?}: {message}"),
        );
        rig.mock.node(node).reply(echo);
        rig.assert_healthy().await;
    }

    rig.mock.node("plain").reply(|_| Ok(Tensor::from([1_u8])));
    let message = r#"node "declared": input "in": expected f32[k], got u8[1]"#;
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::InvalidReply, message);
    assert_error(
        rig.plan.run(x(1.0).supply("plain", [1_u8])).await,
        ErrorKind::InvalidInput,
        message,
    );
}

#[tokio::test]
async fn a_kernels_dimension_names_are_its_own() {
    let resize = |len: usize| {
        let signature =
            Signature::new().input("in", Spec::f32().dim("m")).output("out", Spec::f32().dim("n"));
        Program::blocking(move |_| Ok(Tensor::from(vec![0.0_f32; len]))).with_signature(signature)
    };
    let graph = from_x_to_y(|graph, x| {
        let longer = graph.node("a", resize(2)).input(x).output();
        graph.node("b", resize(3)).input(longer).output()
    });
    let outputs = Rig::new(&graph).await.plan.run(x(1.0)).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap().shape(), [3]);
}

#[tokio::test]
async fn the_cause_stays_reachable() {
    let rig = Rig::new(&chain(&["a"])).await;
    rig.mock
        .node("a")
        .reply(|_| Err::<(), _>(io::Error::other("disk gone")).context("reading the index"));
    let error = rig.plan.run(x(1.0)).await.unwrap_err();
    assert_eq!(format!("{error}"), r#"node "a": reading the index"#);
    assert_eq!(format!("{error:#}"), r#"node "a": reading the index: disk gone"#);
    assert_eq!(error.source().unwrap().to_string(), "disk gone");
    assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::Other);

    rig.mock.node("a").reply(|_| {
        Err::<(), _>(Error::new(ErrorKind::InvalidInput, "too long")).context("checking")
    });
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn an_error_from_a_graph_inside_a_node_has_the_whole_path() {
    let inner = Rig::new(&chain(&["inner"])).await;
    inner.mock.node("inner").panic_next("deep");
    let plan = inner.plan.clone();
    let graph = from_x_to_y(|graph, x| {
        graph.task("outer", x, async move |x, _| {
            Ok(plan.run(Request::new().input("x", x)).await?.take("y")?)
        })
    });
    let error = Rig::new(&graph).await.plan.run(x(1.0).id(77)).await.unwrap_err();
    assert_eq!(error.node_path().collect::<Vec<_>>(), ["outer", "inner"]);
    assert_eq!(
        format!("{error:?}"),
        r#"Panicked in run 77: node "outer" > "inner": panicked: deep"#
    );
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_panicked_is_not_reported_as_stuck() {
    let rig = Rig::on(MockDevice::new().uninterruptible(), &fork()).await;
    let _shut = rig.mock.node("left").gate();
    rig.mock.node("right").delay(MS).panic_next("late");
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::Panicked);
    assert_eq!(rig.executor.shutdown_timeout(MS).await.unwrap_err().runs()[0].nodes, ["left"]);
}
