//! Pushing and receiving.

use std::pin::pin;
use std::time::Duration;

use fanin::queue::{Batch, Queue, QueueOptions};
use fanin::{BufferPool, DType, ErrorKind, Spec, Tensor};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, poll, stream};
use tokio::time::Instant;

use crate::support::*;

#[tokio::test]
async fn batches_arrive_in_order_without_a_copy_and_then_the_data_ends() {
    let queue = Queue::new("q", options()).unwrap();
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    let first = batch(1);
    let address = first[0].as_slice::<f32>().unwrap().as_ptr();
    producer.push(first).await.unwrap();
    producer.push(batch(2)).await.unwrap();
    assert_eq!((queue.len(), queue.capacity()), (2, 2));
    drop(producer);

    let received = consumer.recv().await.unwrap().unwrap();
    assert_eq!(received[0].as_slice::<f32>().unwrap().as_ptr(), address);
    assert_eq!(next(&consumer).await, 2);
    assert_eq!(consumer.recv().await.unwrap(), None);
    assert_eq!(consumer.recv().await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_or_after_the_time_asked_and_returns_the_batch() {
    let queue = queue(1);
    let producer = queue.producer("p").unwrap();
    producer.try_push(batch(1)).unwrap();

    let refused = producer.try_push(batch(2)).unwrap_err();
    assert_eq!(
        (refused.kind(), refused.to_string()),
        (ErrorKind::QueueFull, r#"queue "q" is full"#.into())
    );

    let start = Instant::now();
    let refused = producer.push_timeout(refused.into_batch(), 7 * SECOND).await.unwrap_err();
    assert_eq!((refused.kind(), start.elapsed()), (ErrorKind::DeadlineExceeded, 7 * SECOND));
    assert_eq!(refused.to_string(), r#"queue "q" had no room for 7s"#);

    let consumer = queue.consumer();
    let (pushed, first) =
        tokio::join!(producer.push_timeout(refused.into_batch(), Duration::MAX), next(&consumer));
    pushed.unwrap();
    assert_eq!([first, next(&consumer).await], [1, 2]);
}

#[tokio::test]
async fn a_batch_of_the_wrong_size_or_type_is_refused_and_the_queue_goes_on() {
    let options = QueueOptions::new()
        .tensor("ids", Spec::i64().dim("rows").dim(2))
        .tensor("labels", Spec::f32().dim("rows"));
    let queue = Queue::new("q", options).unwrap();
    let producer = queue.producer("p").unwrap();
    let ids =
        |rows: usize, width: usize| Tensor::new([rows, width], vec![0_i64; rows * width]).unwrap();
    let labels = |rows| Tensor::from(vec![0.0_f32; rows]);

    let wrong: [(Batch, &str); 4] = [
        (ids(1, 2).into(), r#"expected 2 tensors ("ids", "labels"), got 1"#),
        ([ids(1, 3), labels(1)].into(), r#"tensor "ids": expected i64[rows, 2], got i64[1, 3]"#),
        ([ids(1, 2), [0_i64].into()].into(), r#"tensor "labels": expected f32[rows], got i64[1]"#),
        (
            [ids(1, 2), labels(2)].into(),
            r#"tensor "labels": expected f32[rows] with rows = 1 as in "ids", got f32[2]"#,
        ),
    ];
    for (batch, message) in wrong {
        let refused = producer.push(batch.clone()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
        assert_eq!(refused.to_string(), format!(r#"queue "q": {message}"#));
        assert_eq!((refused.into_batch(), queue.len()), (batch, 0));
    }

    let consumer = queue.consumer();
    for rows in [3, 0] {
        producer.push([ids(rows, 2), labels(rows)]).await.unwrap();
        assert_eq!(consumer.recv().await.unwrap().unwrap()[1].shape(), [rows]);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_pushes_are_served_in_order_and_newcomers_do_not_overtake() {
    let queue = queue(1);
    let (late, consumer) = (queue.producer("late").unwrap(), queue.consumer());
    for number in 0..5 {
        let producer = queue.producer("p").unwrap();
        tokio::spawn(async move { producer.push(batch(number)).await.unwrap() });
        settle().await;
    }
    for number in 0..4 {
        assert_eq!(next(&consumer).await, number);
        assert_eq!(late.try_push(batch(9)).unwrap_err().kind(), ErrorKind::QueueFull);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_dropped_just_as_its_turn_comes_passes_it_on() {
    let queue = queue(1);
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());

    let mut abandoned = consumer.recv().boxed();
    assert!(poll!(&mut abandoned).is_pending());
    let other = consumer.clone();
    let second = tokio::spawn(async move { next(&other).await });
    settle().await;
    producer.try_push(batch(1)).unwrap();
    drop(abandoned);
    assert_eq!(second.await.unwrap(), 1);

    producer.try_push(batch(2)).unwrap();
    let mut abandoned = producer.push(batch(3)).boxed();
    assert!(poll!(&mut abandoned).is_pending());
    let other = queue.producer("other").unwrap();
    tokio::spawn(async move { other.push(batch(4)).await.unwrap() });
    settle().await;
    assert_eq!(next(&consumer).await, 2);
    drop(abandoned);
    assert_eq!(next(&consumer).await, 4);
}

#[tokio::test(start_paused = true)]
async fn a_stream_or_sink_that_is_no_longer_polled_holds_nobody_up() {
    let queue = queue(1);
    let (mut producer, mut idle) = (queue.producer("p").unwrap(), queue.consumer());
    assert!(poll!(idle.next()).is_pending());
    producer.try_push(batch(1)).unwrap();
    assert!(poll!(producer.send(batch(2))).is_pending());

    assert_eq!(next(&queue.consumer()).await, 1);
    producer.try_push(batch(3)).unwrap();
    assert_eq!(next(&idle).await, 3);
}

#[tokio::test]
async fn a_front_keeps_its_place_until_it_is_popped() {
    let (queue, buffers) = (queue(2), Buffers::default());
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    (1..=2).for_each(|number| producer.try_push(buffers.batch(number)).unwrap());

    let first = consumer.front().await.unwrap().unwrap();
    let second = consumer.front().await.unwrap().unwrap();
    assert_eq!([number(&first), number(&second)], [1, 2]);
    assert_eq!(producer.try_push(batch(3)).unwrap_err().kind(), ErrorKind::QueueFull);
    drop((first, second));
    assert_eq!((queue.len(), buffers.released()), (2, vec![]));

    drop(consumer.front().await.unwrap().unwrap().pop());
    assert_eq!((queue.len(), buffers.released()), (1, vec![1]));

    // The data has not ended while a batch may still come back.
    drop(producer);
    let front = consumer.front().await.unwrap().unwrap();
    let mut waiting = pin!(next(&consumer));
    assert!(poll!(&mut waiting).is_pending());
    drop(front);
    assert_eq!(waiting.await, 2);
    assert_eq!(buffers.released(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn clearing_releases_each_buffer_once_and_wakes_a_producer() {
    let (queue, buffers) = (queue(2), Buffers::default());
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    (1..=2).for_each(|number| producer.try_push(buffers.batch(number)).unwrap());
    let front = consumer.front().await.unwrap();
    let waiting = tokio::spawn(async move { producer.push(batch(3)).await });
    settle().await;

    assert_eq!((queue.clear(), buffers.released()), (1, vec![2]));
    waiting.await.unwrap().unwrap();
    drop(front);
    assert_eq!(buffers.released(), [2, 1]);
    assert_eq!(next(&consumer).await, 3);
}

#[tokio::test]
async fn a_producer_recycles_its_buffers_through_a_pool() {
    let queue = Queue::new("q", QueueOptions::new().tensor("x", Spec::f32().dim(1024))).unwrap();
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    let pool = BufferPool::new(1 << 20);
    for _ in 0..10 {
        producer.push(pool.zeros(DType::F32, [1024]).unwrap()).await.unwrap();
        consumer.recv().await.unwrap();
    }
    assert_eq!((pool.stats().misses, pool.stats().hits), (1, 9));
}

#[tokio::test]
async fn a_producer_is_a_sink_and_a_consumer_a_stream() {
    let queue = queue(2);
    let mut producer = queue.producer("p").unwrap();
    let refused = producer.send(Tensor::from([1_i64]).into()).await.unwrap_err();
    assert_eq!((refused.kind(), refused.into_batch().len()), (ErrorKind::InvalidInput, 1));

    let sending = stream::iter(0..500).map(batch).map(Ok).forward(&mut producer);
    let receiving = queue.consumer().map_ok(|batch| number(&batch)).try_collect::<Vec<_>>();
    let (sent, received) = tokio::join!(sending, receiving);
    sent.unwrap();
    assert!(received.unwrap().into_iter().eq(0..500));

    let message = r#"producer "p" of queue "q" is closed"#;
    assert_error(producer.send(batch(0)).await, ErrorKind::QueueClosed, message);
}

#[test]
fn threads_push_and_receive_without_a_runtime() {
    let queue = queue(1);
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    let message = r#"queue "q" had no batch for 1ms"#;
    assert_error(consumer.blocking_recv_timeout(MS), ErrorKind::DeadlineExceeded, message);
    producer.blocking_push(batch(0)).unwrap();
    let refused = producer.blocking_push_timeout(batch(1), MS).unwrap_err();
    assert_eq!((refused.kind(), number(&refused.into_batch())), (ErrorKind::DeadlineExceeded, 1));

    std::thread::spawn(move || (1..500).try_for_each(|n| producer.blocking_push(batch(n))));
    let received = std::iter::from_fn(|| consumer.blocking_recv().unwrap());
    assert!(received.map(|batch| number(&batch)).eq(0..500));
}

#[tokio::test]
async fn a_loop_over_a_ready_queue_lets_other_tasks_run() {
    let queue = queue(1);
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    let other = tokio::spawn(async {});
    for number in 0..200 {
        producer.push(batch(number)).await.unwrap();
        next(&consumer).await;
    }
    assert!(other.is_finished());
}

#[tokio::test]
async fn a_sink_keeps_no_room_after_a_flush_and_alternates_with_waiting_pushes() {
    let queue = queue(1);
    let [mut sink, pusher] = ["sink", "pusher"].map(|name| queue.producer(name).unwrap());
    std::future::poll_fn(|cx| sink.poll_ready_unpin(cx)).await.unwrap();
    sink.flush().await.unwrap();
    pusher.try_push(batch(0)).unwrap();

    let (consumer, mut pushing) = (queue.consumer(), pin!(pusher.push(batch(2))));
    assert!(poll!(&mut pushing).is_pending());
    assert_eq!(next(&consumer).await, 0);
    sink.send(batch(1)).await.unwrap();
    assert_eq!(next(&consumer).await, 1);
    assert!(poll!(sink.send(batch(3))).is_pending());
    pushing.await.unwrap();
    assert_eq!(next(&consumer).await, 2);
}
