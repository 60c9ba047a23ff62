//! Refusing early what cannot finish in time.

use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::test::MockDevice;
use fanin::{ErrorKind, Executor, Graph, Inputs, Priority, Program, Request, Tensor};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use tokio::time::sleep;

use crate::support::*;

/// A rig of one slot that has measured each of `nodes` at 20 ms.
async fn measured(nodes: &[&str], refuses: bool) -> Rig {
    let builder = Executor::builder().refuse_early(refuses);
    let rig = Rig::with(builder, MockDevice::new().slots(1), &chain(nodes)).await;
    nodes.iter().for_each(|node| _ = rig.mock.node(node).delay(20 * MS));
    for _ in 0..2 {
        rig.assert_healthy().await;
    }
    rig
}

#[tokio::test(start_paused = true)]
async fn a_run_that_takes_longer_than_its_deadline_is_refused_at_the_node_that_cannot_finish() {
    let rig = measured(&["a", "b"], true).await;
    let start = Instant::now();
    assert_error(
        rig.plan.run(x(1.0).timeout(35 * MS)).await,
        ErrorKind::DeadlineExceeded,
        r#"node "b": refused early: it takes about 20.0ms, and the deadline leaves it 15.0ms"#,
    );
    assert_eq!((start.elapsed(), rig.mock.calls().len()), (20 * MS, 5));
    assert_eq!(y(rig.plan.run(x(1.0).timeout(41 * MS)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_refused_early_unless_asked() {
    let rig = measured(&["a"], false).await;
    let start = Instant::now();
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(15 * MS)).await), ErrorKind::DeadlineExceeded);
    assert_eq!((start.elapsed(), rig.mock.calls().len()), (15 * MS, 3));
}

#[tokio::test(start_paused = true)]
async fn of_a_burst_only_what_fits_is_taken_and_all_of_that_is_answered() {
    let rig = measured(&["a"], true).await;
    let start = Instant::now();
    let timed = |n| rig.plan.run(x(n as f32).timeout(105 * MS));
    let runs = (0..20).map(timed).map(async |run| (run.await, start.elapsed()));
    let results = join_all(runs).await;
    assert!(results[..5].iter().all(|(result, _)| result.is_ok()));
    for (result, at) in results.into_iter().skip(5) {
        let message = r#"node "a": refused early: device "mock" is too busy to finish in 105.0ms"#;
        assert_error(result, ErrorKind::Overloaded, message);
        assert_eq!(at, Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_refuses_neither_a_higher_priority_nor_another_plan_nor_the_untimed() {
    let rig = measured(&["a"], true).await;
    let other = rig.executor.load(&chain(&["b"])).await.unwrap();
    let backlog: Vec<_> = (0..50).map(|_| rig.plan.run(x(0.0))).collect();
    settle().await;
    assert_eq!(kind(rig.plan.run(x(1.0).timeout(99 * MS)).await), ErrorKind::Overloaded);
    assert_eq!(y(rig.plan.run(x(2.0).timeout(99 * MS).priority(Priority::High)).await), 2.0);
    assert_eq!(y(other.run(x(3.0).timeout(99 * MS)).await), 3.0);
    assert!(join_all(backlog).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_waited_too_long_to_finish_gives_its_slot_up() {
    let rig = measured(&["a"], true).await;
    rig.mock.node("a").delay(90 * MS);
    let slow = rig.plan.run(x(1.0));
    settle().await;
    assert_eq!(kind(rig.plan.run(x(2.0).timeout(99 * MS)).await), ErrorKind::Overloaded);
    assert_eq!(y(slow.await), 1.0);
    assert_eq!(served(&rig.mock)[2..], [1.0]);
}

/// A node that takes a millisecond for each element.
fn proportional(options: fn(NodeBuilder<'_>) -> NodeBuilder<'_>) -> Graph {
    let work = Program::task(async |mut call| {
        let input = call.take_input(0)?;
        tokio::time::sleep(MS * input.len() as u32).await;
        Ok(input)
    });
    let mut graph = Graph::builder("test");
    let x = graph.input("x", fanin::Spec::f32());
    let y = options(graph.node("a", work)).input(x).output();
    graph.output("y", y);
    graph.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn costs_follow_the_size_of_the_work() {
    let executor = Executor::builder().refuse_early(true).build().unwrap();
    let plan = executor.load(&proportional(|node| node)).await.unwrap();
    let sized = |n: usize| Request::new().input("x", Tensor::from(vec![0.0_f32; n]));
    for size in [100, 100, 5, 5] {
        plan.run(sized(size)).await.unwrap();
    }
    let start = Instant::now();
    assert_eq!(kind(plan.run(sized(150).timeout(50 * MS)).await), ErrorKind::DeadlineExceeded);
    assert_eq!(start.elapsed(), Duration::ZERO);
    plan.run(sized(40).timeout(50 * MS)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn under_steady_overload_large_requests_keep_their_share_and_few_expire() {
    let executor = Executor::builder().device("one", fanin::Host::new().slots(1));
    let executor = executor.refuse_early(true).build().unwrap();
    let graph = proportional(|node| node.on("one").batch(fanin::Batching::new(8)));
    let plan = executor.load(&graph).await.unwrap();
    let (mut random, mut runs) = (StdRng::seed_from_u64(0), Vec::new());
    // 16 s of work, in 7.5 s.
    for _ in 0..3000 {
        let size = if random.random_ratio(1, 11) { 30 } else { random.random_range(2..=4) };
        let input = Tensor::new([1, size], vec![0.0_f32; size]).unwrap();
        runs.push((size == 30, plan.run(Request::new().input("x", input).timeout(250 * MS))));
        tokio::time::sleep(MS * random.random_range(1..=4)).await;
    }
    let (mut large, mut small, mut expired) = (0, 0, 0);
    for (is_large, run) in runs {
        match run.await.map_err(|error| error.kind()) {
            Ok(_) if is_large => large += 1,
            Ok(_) => small += 1,
            Err(ErrorKind::Overloaded) => {}
            Err(_) => expired += 1,
        }
    }
    let counts = format!("{large} large, {small} small, {expired} expired");
    assert!(30 * large + 3 * small > 7300, "the device was idle: {counts}");
    assert!(large * 12 > small && expired < 15, "{counts}");
}

#[tokio::test(start_paused = true)]
async fn a_recovered_device_is_tried_again_after_about_a_second() {
    let builder = Executor::builder().refuse_early(true);
    let rig = Rig::with(builder, MockDevice::new().slots(2), &chain(&["a"])).await;
    rig.mock.node("a").delay(30 * SECOND);
    join_all([rig.plan.run(x(1.0)), rig.plan.run(x(1.0))]).await;
    rig.mock.node("a").delay(MS);
    let mut seconds = 0;
    while rig.plan.run(x(1.0).timeout(250 * MS)).await.is_err() {
        sleep(SECOND).await;
        seconds += 1;
    }
    assert!(seconds <= 3, "an idle, healthy device refused everything for {seconds} s");
}

#[tokio::test(start_paused = true)]
async fn a_slow_first_call_refuses_nothing() {
    let builder = Executor::builder().refuse_early(true);
    let rig = Rig::with(builder, MockDevice::new().slots(1), &chain(&["a"])).await;
    rig.mock.node("a").delay(SECOND);
    y(rig.plan.run(x(1.0)).await);
    rig.mock.node("a").delay(MS);
    let runs = join_all((0..10).map(|_| rig.plan.run(x(1.0).timeout(250 * MS)))).await;
    assert_eq!(runs.iter().filter(|run| run.is_err()).count(), 0, "{:?}", runs[1]);
}

#[tokio::test(start_paused = true)]
async fn a_run_without_a_deadline_is_not_refused_early() {
    let nested = from_x_to_y(|graph, x| {
        graph
            .node("outer", Program::graph(&chain(&["a"])))
            .attempt_timeout(50 * MS)
            .input(x)
            .output()
    });
    for graph in [single(|node| node.attempt_timeout(50 * MS)), nested] {
        let builder = Executor::builder().refuse_early(true);
        let rig = Rig::with(builder, MockDevice::new().slots(1), &graph).await;
        rig.mock.node("a").delay(20 * MS);
        for _ in 0..3 {
            y(rig.plan.run(x(1.0)).await);
        }
        let runs = join_all((0..4).map(|_| rig.plan.run(x(1.0)))).await;
        let kinds: Vec<_> =
            runs.iter().map(|run| run.as_ref().err().map(fanin::Error::kind)).collect();
        let timed_out = Some(ErrorKind::AttemptTimedOut);
        assert_eq!(kinds, [None, None, timed_out, timed_out]);
    }
}

#[tokio::test(start_paused = true)]
async fn small_runs_are_not_refused_for_large_ones_whose_size_did_not_show() {
    async fn work(items: usize) -> anyhow::Result<()> {
        sleep(MS * items as u32).await;
        Ok(())
    }
    let mut graph = Graph::builder("test");
    let (list, count) =
        (graph.input_value::<Vec<u8>>("list"), graph.input("count", fanin::Spec::i64()));
    let number = |count: Tensor| count.as_slice::<i64>().unwrap()[0] as usize;
    _ = graph.task("rust value", list.with(|node| node.on("one")), async |list: Vec<u8>, _| {
        work(list.len()).await
    });
    _ = graph.task("count alone", count, async move |count, _| work(number(count)).await);
    _ = graph.task("context", (), async |(), call| work(*call.context()?).await);
    let hits = graph.task("search", count, async move |count, _| {
        Ok(Tensor::from(vec![0.0_f32; number(count)]))
    });
    _ = graph.task("mid-run", hits.with(|node| node.on("one")), async |hits: Tensor, _| {
        work(hits.len()).await
    });
    let graph = graph.build().unwrap();

    for output in ["rust value", "count alone", "context", "mid-run"] {
        let executor =
            Executor::builder().device("one", fanin::Host::new().slots(1)).refuse_early(true);
        let plan = executor.build().unwrap().load(&graph).await.unwrap();
        let sized = |items: usize| {
            let request = Request::new()
                .value(list, vec![0; items])
                .input(count, [items as i64])
                .output(output);
            if output == "context" { request.context(items) } else { request }
        };
        for is_burst in [true, false] {
            for _ in 0..3 {
                plan.run(sized(200)).await.unwrap();
            }
            for _ in 0..if is_burst { 1 } else { 50 } {
                let runs = (0..if is_burst { 50 } else { 1 })
                    .map(|_| plan.run(sized(1).timeout(100 * MS)));
                let refusal = join_all(runs).await.into_iter().find_map(Result::err);
                assert!(refusal.is_none(), "{output}: {refusal:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_was_quick_is_timed_again_when_it_becomes_slow() {
    let executor = Executor::builder().refuse_early(true).build().unwrap();
    let plan = executor.load(&proportional(|node| node)).await.unwrap();
    let sized = |n: usize| Request::new().input("x", vec![0.0_f32; n]);
    for size in [0, 0, 100, 100, 100] {
        plan.run(sized(size)).await.unwrap();
    }
    let start = Instant::now();
    assert_eq!(kind(plan.run(sized(100).timeout(50 * MS)).await), ErrorKind::DeadlineExceeded);
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_batching_can_fit_is_not_refused_for_what_lone_calls_took() {
    let graph = single(|node| node.batch(fanin::Batching::new(8)));
    let rig =
        Rig::with(Executor::builder().refuse_early(true), MockDevice::new().slots(1), &graph).await;
    rig.mock.node("a").delay(20 * MS);
    for _ in 0..3 {
        rig.assert_healthy().await;
    }
    let runs = join_all((0..32).map(|_| rig.plan.run(x(1.0).timeout(250 * MS)))).await;
    assert_eq!(runs.iter().filter(|run| run.is_ok()).count(), 32);
}

#[tokio::test(start_paused = true)]
async fn a_context_does_not_keep_later_nodes_from_being_measured() {
    let graph = from_x_to_y(|graph, x| {
        let left = graph.task("left", x, async |_: Tensor, call| {
            Ok(Tensor::from([call.time_left().unwrap().as_millis() as f32]))
        });
        mocked(graph, "a").retry(fanin::Retry::new(2)).input(left).output()
    });
    let rig = Rig::new(&graph).await;
    rig.mock.node("a").delay(20 * MS);
    for expected in [100.0, 100.0, 80.0] {
        assert_eq!(y(rig.plan.run(x(1.0).context("user").timeout(100 * MS)).await), expected);
    }
}
