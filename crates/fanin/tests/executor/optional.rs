//! Nodes whose failure does not fail their run.

use fanin::test::MockDevice;
use fanin::trace::{Level, Phase, Trace};
use fanin::{Batching, Call, ErrorKind, Executor, Graph, Inputs, Program, Request, Retry, Tensor};

use crate::support::*;

/// `y` is `a`'s output if that has one, and otherwise -1.
fn with_default(
    options: impl FnOnce(fanin::graph::NodeBuilder<'_>) -> fanin::graph::NodeBuilder<'_>,
) -> Graph {
    from_x_to_y(|graph, x| {
        let a = options(mocked(graph, "a")).input(x).output();
        let default = graph.constant("default", Tensor::from([-1.0_f32]));
        graph.first_present("or default", [a, default])
    })
}

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_a_wrong_reply_and_a_time_out_each_leave_the_output_absent() {
    let graph = with_default(|node| node.optional().attempt_timeout(SECOND));
    let rig =
        Rig::with(Executor::builder().measure(true), MockDevice::new().slots(1), &graph).await;
    let degraded = async || {
        let outputs = rig.plan.run(x(1.0)).await.unwrap();
        assert_eq!(number(&outputs, "y"), -1.0);
        let [failure] = outputs.failures() else { panic!("{:?}", outputs.failures()) };
        assert_eq!((failure.node(), failure.run_id()), (Some("a"), Some(outputs.run_id())));
        failure.kind()
    };
    let node = rig.mock.node("a");
    node.fail_next("no").panic_next("oh no");
    assert_eq!(
        [degraded().await, degraded().await],
        [ErrorKind::KernelFailed, ErrorKind::Panicked]
    );
    rig.assert_healthy().await;
    node.reply(|_| Ok(()));
    assert_eq!(degraded().await, ErrorKind::InvalidReply);
    node.delay(2 * SECOND);
    assert_eq!(degraded().await, ErrorKind::AttemptTimedOut);

    let metrics = node_metrics(&rig.plan, "a");
    assert_eq!((metrics.tolerated_failures, metrics.failures), (4, 0));
    let text = fanin::metrics::prometheus(&[rig.executor.metrics()]);
    assert!(
        text.contains(r#"fanin_node_tolerated_failures_total{plan="test",node="a"} 4"#),
        "{text}"
    );
    assert_at_rest(&rig.executor);
}

#[tokio::test(start_paused = true)]
async fn readers_and_the_caller_see_the_error_through_nodes_that_it_skips() {
    let mut graph = Graph::builder("page");
    let fails = graph.input_value::<bool>("fails");
    let ads = graph.task("ads", fails.with(|node| node.optional()), async |fails, _| {
        if fails { Err(unavailable()) } else { Ok(7_u32) }
    });
    let ranked = graph.task("rank", ads, async |ads: u32, _| Ok(ads + 1));
    let skipped = graph.task("skipped", ranked.unless(fails), async |ads: u32, _| Ok(ads));
    let seen =
        graph.task("page", (ranked.result(), skipped.result(), ads.optional()), async |seen, _| {
            Ok((seen.0.map_err(|it| it.to_string()), seen.1.map_err(|it| it.kind()), seen.2))
        });
    let untyped = Program::task(async |call: Call| {
        Ok(fanin::Reply::value((call.has_input(0), call.input_failure(0).map(fanin::Error::kind))))
    });
    let untyped = graph
        .node("untyped", untyped)
        .optional_input(ads)
        .output_value::<(bool, Option<ErrorKind>)>();
    graph.output("seen", seen);
    graph.output("ranked", ranked);
    graph.output("untyped", untyped);
    let plan = load(graph).await;

    let mut outputs = plan.run(Request::new().value(fails, true)).await.unwrap();
    let message = r#"node "ads": try later"#;
    assert_eq!(outputs.take(seen).unwrap(), (Err(message.into()), Err(ErrorKind::Skipped), None));
    assert_eq!(outputs.take(untyped).unwrap(), (false, Some(ErrorKind::Unavailable)));
    assert!(!outputs.contains(ranked));
    assert_error(outputs.get(ranked), ErrorKind::Unavailable, message);
    assert_eq!(failures(&outputs), [message]);

    let mut outputs = plan.run(Request::new().value(fails, false)).await.unwrap();
    assert_eq!(outputs.take(seen).unwrap(), (Ok(8), Ok(8), Some(7)));
    assert!(outputs.failures().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_node_gives_up_before_the_deadline_though_its_work_cannot_be_stopped() {
    let graph = with_default(|node| node.give_up_before(10 * MS).retry(Retry::new(9)));
    let rig = Rig::on(MockDevice::new().slots(1).uninterruptible(), &graph).await;
    rig.mock.node("a").delay(SECOND);

    let (outputs, took) = timed(rig.plan.run(x(1.0).timeout(100 * MS))).await;
    let outputs = outputs.unwrap();
    assert_eq!((number(&outputs, "y"), took), (-1.0, 90));
    assert_eq!(failures(&outputs), [r#"node "a": it was given up 10ms before the run's deadline"#]);
    assert_eq!(rig.executor.gauges().busy_slots, 1);

    // With less time than the margin it is not called, and without a deadline it is waited for.
    assert_eq!(timed(async { y(rig.plan.run(x(2.0).timeout(5 * MS)).await) }).await, (-1.0, 0));
    assert_eq!(y(rig.plan.run(x(3.0)).await), 3.0);
    assert_eq!(served(&rig.mock), [1.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn the_runs_own_end_is_not_tolerated() {
    let rig = Rig::new(&with_default(|node| node.optional())).await;
    rig.mock.node("a").delay(SECOND);
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(MS)).await), ErrorKind::DeadlineExceeded);
    let run = rig.plan.run(x(1.0));
    settle().await;
    rig.executor.cancel_runs();
    assert_eq!(kind(run.await), ErrorKind::Cancelled);
}

#[tokio::test(start_paused = true)]
async fn only_the_bad_member_of_a_batch_does_without() {
    let graph = with_default(|node| node.optional().batch(Batching::new(4).wait(MS)));
    let rig = Rig::new(&graph).await;
    rig.mock.node("a").reply(|call| {
        anyhow::ensure!(!numbers(call.input(0)?).contains(&2.0), "not two");
        Ok(call.input(0)?.clone())
    });
    let runs = futures::future::join_all([1.0, 2.0, 3.0].map(|n| rig.plan.run(x(n)))).await;
    assert_eq!(runs.into_iter().map(y).collect::<Vec<_>>(), [1.0, -1.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_inside_a_graph_that_is_a_node_has_its_whole_path() {
    let inner = single(|node| node.optional());
    let graph =
        from_x_to_y(|graph, x| graph.node("outer", Program::graph(&inner)).input(x).output());
    let rig = Rig::new(&graph).await;
    rig.mock.node("a").fail_next("no");
    let trace = Trace::new(Level::Nodes);
    let outputs = rig.plan.run(x(1.0).trace(&trace)).await.unwrap();
    let message = r#"node "outer" > "a": no"#;
    assert_eq!(failures(&outputs), [message]);
    assert_error(outputs.tensor("y"), ErrorKind::KernelFailed, message);
    let failed: Vec<_> = trace.events().into_iter().filter(|it| it.error.is_some()).collect();
    assert!(
        matches!(&failed[..], [only] if only.phase == Phase::Node && &*only.name == "a"),
        "{failed:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_busy_optional_node_has_no_run_refused() {
    let builder = Executor::builder().refuse_early(true);
    let rig = Rig::with(
        builder,
        MockDevice::new().slots(1),
        &with_default(|node| node.give_up_before(MS)),
    )
    .await;
    rig.mock.node("a").delay(10 * MS);
    rig.assert_healthy().await;
    rig.assert_healthy().await;
    let mut runs = Vec::new();
    for _ in 0..20 {
        runs.push(rig.plan.run(x(1.0).timeout(55 * MS)));
        tokio::task::yield_now().await;
    }
    let answers: Vec<_> = futures::future::join_all(runs).await.into_iter().map(y).collect();
    assert!(answers.contains(&1.0) && answers.contains(&-1.0), "{answers:?}");
}
