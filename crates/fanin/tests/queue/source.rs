//! A node that takes its outputs from a queue.

use std::iter::repeat_with;

use fanin::queue::{Queue, QueueManager, QueueOptions};
use fanin::test::{MockDevice, MockUploads};
use fanin::{
    CancellationToken, ErrorKind, Executor, Graph, Host, Outputs, Plan, Program, Request, Spec,
    Tensor,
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
    let queues = [queue(2), queue(2)];
    let plan = load_pair(queues.each_ref()).await;
    for producer in queues.iter().map(|queue| queue.producer("p").unwrap()) {
        std::thread::spawn(move || (0..500).try_for_each(|n| producer.blocking_push(batch(n))));
    }
    let runs = plan.stream(stream::repeat_with(Request::new), 4).until_drained();
    let results: Vec<_> = runs.map(Result::unwrap).collect().await;
    assert_eq!(results.len(), 500);
    assert!(results.iter().all(|pair| pair.tensor("a").unwrap() == pair.tensor("b").unwrap()));
}

/// The sources `a` and `b`, each as an output.
async fn load_pair([a, b]: [&Queue; 2]) -> Plan {
    let mut graph = Graph::builder("pairs");
    for (name, queue) in [("a", a), ("b", b)] {
        let [x] = graph.node(name, queue.consumer().into_source()).outputs(["x"]);
        graph.output(name, x);
    }
    Executor::builder().build().unwrap().load(&graph.build().unwrap()).await.unwrap()
}

fn pair(outputs: fanin::Result<Outputs>) -> [u32; 2] {
    let mut outputs = outputs.unwrap();
    ["a", "b"].map(|name| number(&outputs.take::<Tensor>(name).unwrap().into()))
}

#[tokio::test(start_paused = true)]
async fn a_run_that_lacks_a_batch_from_one_source_takes_none_from_the_other() {
    let (a, b) = (queue(3), queue(3));
    let (plan, to_a, to_b) =
        (load_pair([&a, &b]).await, a.producer("p").unwrap(), b.producer("p").unwrap());
    (1..=3).for_each(|number| to_a.try_push(batch(number)).unwrap());
    let [expired, dropped] =
        [Request::new().timeout(SECOND), Request::new()].map(|request| plan.run(request));
    assert_eq!(expired.await.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    settle().await;
    to_b.try_push(batch(1)).unwrap();
    drop(dropped);
    assert_eq!(pair(plan.run(Request::new()).await), [1, 1]);

    drop(to_b);
    assert_eq!(plan.run(Request::new()).await.unwrap_err().kind(), ErrorKind::EndOfData);
    assert_eq!(next(&a.consumer()).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_ends_during_an_upload_takes_that_batch_with_the_other() {
    let (uploads, queues) = (MockUploads::new(), QueueManager::new());
    queues.register("mock", uploads.clone()).unwrap();
    let (a, b) = (queue(2), queues.create("b", options().on("mock")).unwrap());
    let plan = load_pair([&a, &b]).await;
    for queue in [&a, &b] {
        let producer = queue.producer("p").unwrap();
        (1..=2).for_each(|number| producer.try_push(batch(number)).unwrap());
    }
    let expired = plan.run(Request::new().timeout(SECOND)).await;
    assert_eq!(expired.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    settle().await;
    (0..2).for_each(|_| uploads.finish(0));
    assert_eq!(pair(plan.run(Request::new()).await), [2, 2]);
}

#[tokio::test(start_paused = true)]
async fn two_sources_can_share_a_queue_of_one_batch() {
    let queue = queue(1);
    let (plan, producer) = (load_pair([&queue, &queue]).await, queue.producer("p").unwrap());
    let run = plan.run(Request::new());
    for number in 1..=2 {
        producer.push(batch(number)).await.unwrap();
    }
    assert_eq!(pair(run.await).iter().sum::<u32>(), 3);
}

#[tokio::test(start_paused = true)]
async fn no_source_waits_for_one_that_a_slot_or_a_layer_could_hold_back() {
    let stub = || fanin::layer::from_fn(async |_, _| Ok(batch(1).into_iter().collect()));
    for has_slot in [true, false] {
        let mut graph = Graph::builder("pairs");
        for name in ["a", "b"] {
            let queue = queue(1);
            queue.producer("p").unwrap().try_push(batch(1)).unwrap();
            let node = graph.node(name, queue.consumer().into_source());
            let node = match name {
                _ if has_slot => node.on("io"),
                "a" => node.layer(stub()),
                _ => node,
            };
            let [x] = node.outputs(["x"]);
            graph.output(name, x);
        }
        let executor = Executor::builder().device("io", Host::new().slots(1)).build().unwrap();
        let plan = executor.load(&graph.build().unwrap()).await.unwrap();
        assert_eq!(pair(plan.run(Request::new().timeout(SECOND)).await), [1, 1]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_sources_stay_in_step_however_their_runs_are_dropped() {
    let queues = [queue(2), queue(2)];
    let plan = load_pair(queues.each_ref()).await;
    for producer in queues.iter().map(|queue| queue.producer("p").unwrap()) {
        std::thread::spawn(move || (0..).try_for_each(|n| producer.blocking_push(batch(n))));
    }
    for round in 0..2000 {
        let dropped = plan.run(Request::new());
        let kept = plan.run(Request::new());
        for _ in 0..round % 8 {
            std::thread::yield_now();
        }
        drop(dropped);
        let [a, b] = pair(kept.await);
        assert_eq!(a, b);
    }
    queues.iter().for_each(Queue::close);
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
