//! Admission by bytes, and the size of a call's work.

use fanin::test::MockDevice;
use fanin::{
    Batching, ErrorKind, Executor, ExecutorBuilder, Graph, Limits, Priority, Request, Tensor,
};
use futures::future::join_all;

use crate::support::*;

const MIB: u64 = 1 << 20;

fn mebibytes(count: usize) -> Tensor {
    vec![0.0_f32; count << 18].into()
}

fn within(bytes: u64) -> ExecutorBuilder {
    Executor::builder().limits(Limits::new().bytes(bytes))
}

/// `grow` makes as many MiB as its input says, and `shrink` reads them.
async fn growing(builder: ExecutorBuilder, graph: &Graph) -> Rig {
    let rig = Rig::with(builder, MockDevice::new(), graph).await;
    rig.mock.node("grow").reply(|call| Ok(mebibytes(numbers(call.input(0)?)[0] as usize)));
    rig.mock.node("shrink").reply(|_| Ok(Tensor::from([0.0_f32])));
    rig
}

/// How many of 100 requests are running while none can end.
async fn running_at_once(rig: &Rig, request: impl Fn() -> Request) -> usize {
    let gate = rig.mock.node("shrink").gate();
    let runs: Vec<_> = (0..100).map(|_| rig.plan.run(request())).collect();
    settle().await;
    let running = 100 - rig.executor.gauges().queued_runs;
    gate.open();
    assert!(join_all(runs).await.iter().all(Result::is_ok));
    assert_at_rest(&rig.executor);
    running
}

#[tokio::test(start_paused = true)]
async fn tiny_requests_with_large_intermediates_stay_within_a_quarter_of_the_budget() {
    let rig = growing(Executor::builder().memory(64 * MIB), &chain(&["grow", "shrink"])).await;
    // By the first guess, and then by what has been seen.
    assert_eq!(running_at_once(&rig, || x(1.0)).await, 4);
    assert_eq!(running_at_once(&rig, || x(1.0)).await, 16);
    // The estimate rises at once, and falls when runs are small again.
    rig.plan.run(x(8.0)).await.unwrap();
    assert_eq!(running_at_once(&rig, || x(0.0)).await, 2);
    assert_eq!(running_at_once(&rig, || x(0.0)).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_chain_counts_what_it_holds_at_once_and_a_map_what_its_items_do() {
    let rig = growing(within(16 * MIB), &chain(&["grow", "a", "b", "c", "d", "shrink"])).await;
    rig.plan.run(x(1.0)).await.unwrap();
    assert_eq!(running_at_once(&rig, || x(1.0)).await, 8);

    let body = chain(&["grow", "shrink"]);
    let map =
        from_x_to_y(|graph, x| graph.map("map", &body).each_row("x", x).concurrency(4).stack("y"));
    let (rig, request) =
        (growing(within(16 * MIB), &map).await, || Request::new().input("x", [1.0_f32; 6]));
    rig.mock.node("shrink").delay(MS);
    rig.plan.run(request()).await.unwrap();
    assert_eq!(running_at_once(&rig, request).await, 4);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_outgrows_its_estimate_stops_admission_but_shuts_no_other_plan_out() {
    let rig = growing(within(8 * MIB), &chain(&["grow", "shrink"])).await;
    let other = rig.executor.load(&chain(&["other"])).await.unwrap();
    rig.plan.run(x(0.0)).await.unwrap();
    let gate = rig.mock.node("shrink").gate();
    let large = rig.plan.run(x(20.0));
    settle().await;
    let small = rig.plan.run(x(0.0));
    let gauges = rig.executor.gauges();
    assert_eq!((gauges.admitted_bytes, gauges.queued_runs), (8 * MIB, 1));
    assert_eq!(y(other.run(x(5.0)).await), 5.0);
    gate.open();
    assert!(large.await.is_ok() && small.await.is_ok());
    assert_at_rest(&rig.executor);
}

#[tokio::test(start_paused = true)]
async fn inputs_count_while_they_run_and_while_they_wait_unless_others_hold_them_too() {
    let rig = growing(within(4 * MIB), &chain(&["shrink"])).await;
    let shared = mebibytes(1);
    rig.plan.run(Request::new().input("x", shared.clone())).await.unwrap();
    assert_eq!(running_at_once(&rig, || Request::new().input("x", shared.clone())).await, 4);

    let runs: Vec<_> =
        (0..10).map(|_| rig.plan.run(Request::new().input("x", mebibytes(1)))).collect();
    let refusals: Vec<_> =
        join_all(runs).await.into_iter().map(|it| it.err().map(|it| it.kind())).collect();
    assert_eq!(refusals, [[None; 8].as_slice(), &[Some(ErrorKind::Overloaded); 2]].concat());
}

#[tokio::test(start_paused = true)]
async fn rust_values_count_by_their_known_or_stated_size_under_a_plans_own_limit() {
    #[derive(Clone)]
    struct Page(usize);

    let graph = from_x_to_y(|graph, x| {
        graph.weigh(|page: &Page| page.0);
        let page = graph.task("page", (), async |(), _| Ok(Page(1 << 20)));
        let text = graph.task("text", (), async |(), _| Ok(String::with_capacity(1 << 20)));
        mocked(graph, "shrink").input(x).input(page).input(text).output()
    });
    let mut rig = growing(Executor::builder(), &graph).await;
    rig.plan = rig.executor.load_with(&graph, Limits::new().bytes(10 * MIB)).await.unwrap();
    rig.plan.run(x(1.0)).await.unwrap();
    assert_eq!(running_at_once(&rig, || x(1.0)).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_stated_size_bounds_batches() {
    let size = |call: &fanin::Call| Ok(numbers(call.input(0)?)[0] as usize);
    let graph = single(|node| node.work_size(size).batch(Batching::new(8).max_size(10).wait(MS)));
    let rig = Rig::new(&graph).await;
    assert!(
        join_all([6.0, 20.0, 3.0, 2.0, 1.0].map(|n| rig.plan.run(x(n))))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(batches(&rig.mock), [vec![6.0, 3.0, 1.0], vec![20.0], vec![2.0]]);
}

#[tokio::test(start_paused = true)]
async fn a_stated_size_lets_work_on_a_rust_value_be_refused_early() {
    use fanin::Inputs;

    let mut graph = Graph::builder("sleep");
    let millis = graph.input_value::<u32>("millis");
    let sized = millis.with(|node| node.work_size(|call| Ok(*call.value::<u32>(0)? as usize)));
    let slept = graph.task("sleep", sized, async |millis: u32, _| {
        tokio::time::sleep(millis * MS).await;
        Ok(())
    });
    graph.output("slept", slept);
    let plan = Executor::builder()
        .refuse_early(true)
        .build()
        .unwrap()
        .load(&graph.build().unwrap())
        .await
        .unwrap();
    let run = |time| plan.run(Request::new().value(millis, time).timeout(50 * MS));
    for _ in 0..2 {
        plan.run(Request::new().value(millis, 100)).await.unwrap();
    }
    assert_eq!(timed(async { kind(run(100).await) }).await, (ErrorKind::DeadlineExceeded, 0));
    assert!(run(10).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_sequence_counts_only_while_a_step_holds_values() {
    let rig = growing(within(4 * MIB), &chain(&["grow", "shrink"])).await;
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    assert_eq!(rig.executor.gauges().admitted_bytes, 0);

    let gate = rig.mock.node("shrink").gate();
    let step = sequence.run(x(5.0));
    settle().await;
    let waiting = rig.plan.run(x(0.0));
    let gauges = rig.executor.gauges();
    assert_eq!((gauges.admitted_bytes, gauges.queued_runs), (4 * MIB, 1));
    gate.open();
    assert!(step.await.is_ok() && waiting.await.is_ok());
    settle().await;
    assert_eq!(rig.executor.gauges().admitted_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_large_request_displaces_others_only_if_it_then_keeps_its_place() {
    let limits = Limits::new().running(1).queued(8).bytes(8 * MIB);
    let rig = growing(Executor::builder().limits(limits), &chain(&["shrink"])).await;
    let large = || Request::new().input("x", mebibytes(8)).priority(Priority::High);
    let gate = rig.mock.node("shrink").gate();
    let mut runs: Vec<_> = (0..9).map(|_| rig.plan.run(x(0.0))).collect();
    runs.extend([large(), large()].map(|request| rig.plan.run(request)));
    gate.open();
    let served: Vec<_> = join_all(runs).await.iter().map(Result::is_ok).collect();
    assert_eq!(served, [[true; 5].as_slice(), &[false; 4], &[true, false]].concat());
}

#[tokio::test(start_paused = true)]
async fn sizes_that_would_overflow_count_as_the_whole_limit() {
    let mut graph = Graph::builder("huge");
    graph.weigh(|_: &char| usize::MAX);
    let inputs = (graph.input_value::<char>("a"), graph.input_value::<char>("b"));
    let (a, b) = graph.task_outputs("swap", inputs, ["a", "b"], async |(a, b), _| Ok((b, a)));
    graph.output("first", a);
    graph.output("second", b);
    let request = Request::new().value("a", 'a').value("b", 'b');
    assert_eq!(load(graph).await.run(request).await.unwrap().take(a).unwrap(), 'b');
}
