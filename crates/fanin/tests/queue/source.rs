//! A node that takes its outputs from a queue.

use std::iter::repeat_with;

use fanin::queue::{Queue, QueueOptions};
use fanin::test::MockDevice;
use fanin::{
    CancellationToken, ErrorKind, Executor, Graph, Outputs, Plan, Program, Request, Spec, Tensor,
};
use futures::{StreamExt, stream};

use crate::support::*;

/// The source `next`, then the mocked node `model`.
async fn load(queue: &Queue) -> (Plan, MockDevice) {
    let mut graph = Graph::builder("test");
    let [x] = graph.node("next", queue.consumer().into_source()).outputs(["x"]);
    let y = graph.node("model", Program::new("model", ())).on("mock").input(x).output();
    graph.output("y", y);
    let mock = MockDevice::new();
    let executor = Executor::builder().device("mock", mock.clone()).build().unwrap();
    (executor.load(&graph.build().unwrap()).await.unwrap(), mock)
}

fn y(outputs: fanin::Result<Outputs>) -> u32 {
    number(&outputs.unwrap().take::<Tensor>("y").unwrap().into())
}

#[tokio::test]
async fn each_run_takes_one_batch_with_its_shape_until_the_data_ends() {
    let options =
        QueueOptions::new().tensor("unused", Spec::u8()).tensor("x", Spec::f32().dim("n"));
    let queue = Queue::new("q", options).unwrap();
    let ((plan, _), producer) = (load(&queue).await, queue.producer("p").unwrap());
    for length in [3, 5] {
        let run = plan.run(Request::new());
        producer.push([Tensor::from([0_u8]), vec![0.0_f32; length].into()]).await.unwrap();
        assert_eq!(run.await.unwrap().tensor("y").unwrap().shape(), [length]);
    }
    drop(producer);
    let message = r#"node "next": the data of queue "q" has ended"#;
    assert_error(plan.run(Request::new()).await, ErrorKind::EndOfData, message);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_ends_while_it_waits_takes_nothing_even_if_a_batch_comes_just_then() {
    let queue = queue(2);
    let ((plan, _), producer) = (load(&queue).await, queue.producer("p").unwrap());
    let expired = plan.run(Request::new().timeout(SECOND)).await;
    assert_error(expired, ErrorKind::DeadlineExceeded, r#"node "next": the run's deadline passed"#);

    let token = CancellationToken::new();
    let [dropped, cancelled] =
        [Request::new(), Request::new().cancel_on(token.clone())].map(|request| plan.run(request));
    settle().await;
    (1..=2).for_each(|number| producer.try_push(batch(number)).unwrap());
    drop(dropped);
    token.cancel();
    assert_eq!(cancelled.await.unwrap_err().kind(), ErrorKind::Cancelled);
    settle().await;
    assert_eq!([y(plan.run(Request::new()).await), y(plan.run(Request::new()).await)], [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_whose_run_is_cancelled_later_is_released_once_and_not_delivered_again() {
    let (queue, buffers) = (queue(2), Buffers::default());
    let ((plan, mock), producer) = (load(&queue).await, queue.producer("p").unwrap());
    (1..=2).for_each(|number| producer.try_push(buffers.batch(number)).unwrap());
    let gate = mock.node("model").gate();
    let run = plan.run(Request::new());
    gate.reached(1).await;
    drop(run);
    settle().await;
    assert_eq!(buffers.released(), [1]);

    gate.open();
    assert_eq!(y(plan.run(Request::new()).await), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_until_drained_yields_every_batch_in_order_and_then_any_failure() {
    for fails in [false, true] {
        let queue = queue(2);
        let ((plan, _), producer) = (load(&queue).await, queue.producer("p").unwrap());
        std::thread::spawn(move || {
            (0..200).for_each(|number| producer.blocking_push(batch(number)).unwrap());
            if fails {
                producer.fail(anyhow::anyhow!("bad sector"));
            }
        });
        let runs = plan.stream(stream::iter(repeat_with(Request::new)), 8).until_drained();
        let mut results: Vec<_> = runs.collect().await;
        if fails {
            let message = r#"node "next": producer "p" of queue "q" failed: bad sector"#;
            assert_error(results.pop().unwrap(), ErrorKind::ProducerFailed, message);
        }
        assert!(results.into_iter().map(y).eq(0..200));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_runs_take_matching_batches_from_two_sources() {
    let mut graph = Graph::builder("pairs");
    for name in ["a", "b"] {
        let queue = queue(2);
        let producer = queue.producer("p").unwrap();
        std::thread::spawn(move || (0..500).try_for_each(|n| producer.blocking_push(batch(n))));
        let [x] = graph.node(name, queue.consumer().into_source()).outputs(["x"]);
        graph.output(name, x);
    }
    let plan = Executor::builder().build().unwrap().load(&graph.build().unwrap()).await.unwrap();
    let runs = plan.stream(stream::repeat_with(Request::new), 4).until_drained();
    let results: Vec<_> = runs.map(Result::unwrap).collect().await;
    assert_eq!(results.len(), 500);
    assert!(results.iter().all(|pair| pair.tensor("a").unwrap() == pair.tensor("b").unwrap()));
}

#[tokio::test]
async fn a_stream_until_drained_ends_when_its_executor_does() {
    let executor = Executor::builder().build().unwrap();
    let plan = executor.load(&Graph::builder("empty").build().unwrap()).await.unwrap();
    executor.shutdown().await;
    let runs = plan.stream(stream::repeat_with(Request::new), 4).until_drained();
    let [only] = runs.collect::<Vec<_>>().await.try_into().unwrap();
    assert_eq!(only.unwrap_err().kind(), ErrorKind::ShuttingDown);
}
