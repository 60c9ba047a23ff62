//! `Plan::stream`.

use fanin::test::{CallState, MockDevice};
use fanin::{ErrorKind, Executor, Graph, Outputs, Plan, Program, Request, Spec};
use futures::{StreamExt, poll, stream};
use tokio::time::Instant;

use crate::support::*;

/// `a` and then `b`, each on its own device.
async fn load(device: impl Fn() -> MockDevice) -> (Executor, Plan, [MockDevice; 2]) {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::f32().dim(1));
    let node = |value, name| graph.node(name, Program::new("", ())).on(name).input(value).output();
    let y = ["a", "b"].into_iter().fold(x, node);
    graph.output("y", y);
    let [a, b] = [device(), device()];
    let executor = Executor::builder().device("a", a.clone()).device("b", b.clone());
    let executor = executor.build().unwrap();
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    (executor, plan, [a, b])
}

fn request(number: u32) -> Request {
    Request::new().input("x", [number as f32])
}

fn y(outputs: fanin::Result<Outputs>) -> u32 {
    number(&outputs.unwrap().tensor("y").unwrap().clone().into())
}

#[tokio::test(start_paused = true)]
async fn successive_items_overlap_across_nodes() {
    let (_, plan, [a, b]) = load(|| MockDevice::new().slots(1)).await;
    a.node("a").delay(SECOND);
    b.node("b").delay(SECOND);
    let start = Instant::now();
    let results: Vec<_> = plan.stream(stream::iter(0..10).map(request), 2).map(y).collect().await;
    assert!(results.into_iter().eq(0..10));
    assert_eq!(start.elapsed(), 11 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn results_keep_their_order_or_come_as_they_finish_and_the_bound_holds() {
    for (is_ordered, expected, started) in [(true, [0, 1, 2, 3], 2), (false, [1, 2, 3, 0], 4)] {
        let (_, plan, [a, _]) = load(MockDevice::new).await;
        let slow = a.node("a").gate();
        let runs = plan.stream(
            stream::iter(0..4).map(request).enumerate().then(async |(n, request)| {
                if n == 1 {
                    slow.reached(1).await;
                    a.node("a").gate().open();
                }
                request
            }),
            2,
        );
        let runs = if is_ordered { runs } else { runs.unordered() };
        let release = async {
            settle().await;
            assert_eq!(a.calls().len(), started);
            slow.open();
        };
        let (results, ()) = tokio::join!(runs.map(y).collect::<Vec<_>>(), release);
        assert_eq!(results, expected);
    }
}

#[tokio::test]
async fn one_bad_item_fails_alone_in_its_place() {
    let (executor, plan, [a, _]) = load(MockDevice::new).await;
    a.node("a").panic_next("boom");
    let items =
        [Ok(request(0)), Ok(Request::new()), Err(anyhow::anyhow!("corrupt")), Ok(request(3))];
    let results: Vec<_> = plan.stream(stream::iter(items), 4).collect().await;
    let [panicked, unbound, corrupt, good] = results.try_into().unwrap();
    assert_eq!(panicked.unwrap_err().kind(), ErrorKind::Panicked);
    assert_eq!(unbound.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_error(corrupt, ErrorKind::InvalidInput, "corrupt");
    assert_eq!(y(good), 3);
    assert!(executor.gauges().is_at_rest());
}

#[tokio::test(start_paused = true)]
async fn dropping_the_stream_cancels_its_runs() {
    let (executor, plan, [a, b]) = load(MockDevice::new).await;
    let gate = a.node("a").gate();
    let mut runs = plan.stream(stream::iter(0..).map(request), 3);
    assert!(poll!(runs.next()).is_pending());
    gate.reached(3).await;
    drop(runs);
    settle().await;
    let states: Vec<_> = a.calls().iter().map(|call| call.state).collect();
    assert_eq!(states, [CallState::Cancelled; 3]);
    assert!(b.calls().is_empty() && executor.gauges().is_at_rest());
}

#[tokio::test(start_paused = true)]
async fn the_next_run_works_while_the_caller_uses_a_result() {
    let (_, plan, [_, b]) = load(MockDevice::new).await;
    let mut runs = plan.stream(stream::iter(0..).map(request), 1);
    assert_eq!(y(runs.next().await.unwrap()), 0);
    settle().await;
    assert_eq!(b.calls().len(), 2);
}

#[tokio::test]
async fn a_bound_of_zero_is_an_error_and_not_a_hang() {
    let (_, plan, _) = load(MockDevice::new).await;
    let results: Vec<_> = plan.stream(stream::iter([request(0)]), 0).collect().await;
    let [only] = results.try_into().unwrap();
    assert_error(only, ErrorKind::InvalidOptions, "a stream needs at least 1 run in flight, not 0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_as_requests_keeps_its_order_and_ends_with_its_failure() {
    let ((_, plan, _), queue) = (load(MockDevice::new).await, queue(2));
    let producer = queue.producer("p").unwrap();
    std::thread::spawn(move || {
        (0..200).for_each(|number| producer.blocking_push(batch(number)).unwrap());
        producer.fail(anyhow::anyhow!("bad sector"));
    });
    let runs = plan.stream(queue.consumer().into_requests(), 8);
    let mut results: Vec<_> = tokio::spawn(runs.collect()).await.unwrap();
    assert_eq!(results.pop().unwrap().unwrap_err().kind(), ErrorKind::ProducerFailed);
    assert!(results.into_iter().map(y).eq(0..200));
}
