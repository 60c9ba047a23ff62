//! The four ways in which a wait ends without a batch, and the closing handshake.

use std::io;

use anyhow::anyhow;
use fanin::ErrorKind;
use futures::StreamExt;
use tokio::time::Instant;

use crate::support::*;

const CLOSED: &str = r#"queue "q" is closed"#;

#[tokio::test(start_paused = true)]
async fn a_waiting_consumer_hears_at_once_why_its_producer_failed() {
    let queue = queue(2);
    let [producer, other] = ["disk", "other"].map(|name| queue.producer(name).unwrap());
    let consumer = queue.consumer();
    let waiting = tokio::spawn(async move { consumer.recv_timeout(60 * SECOND).await });
    settle().await;

    let start = Instant::now();
    producer.fail(anyhow!(io::Error::other("bad sector")).context("cannot read"));
    let error = waiting.await.unwrap().unwrap_err();
    assert_eq!((error.kind(), start.elapsed().as_secs()), (ErrorKind::ProducerFailed, 0));
    let message = r#"producer "disk" of queue "q" failed: cannot read"#;
    assert_eq!(format!("{error:#}"), format!("{message}: bad sector"));
    assert!(error.downcast_ref::<io::Error>().is_some());
    assert_error(other.push(batch(1)).await, ErrorKind::ProducerFailed, message);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_producer_hears_at_once_why_its_consumer_failed() {
    let queue = queue(1);
    let producer = queue.producer("p").unwrap();
    producer.try_push(batch(1)).unwrap();
    let waiting = tokio::spawn(async move { producer.push_timeout(batch(2), 60 * SECOND).await });
    settle().await;

    queue.consumer().fail(anyhow!("disk full"));
    let failed_at = tokio::time::Instant::now();
    let refused = waiting.await.unwrap().unwrap_err();
    assert!(failed_at.elapsed().is_zero());
    assert_eq!(refused.kind(), ErrorKind::ConsumerFailed);
    assert_eq!(refused.to_string(), r#"a consumer of queue "q" failed: disk full"#);
    let in_a_kernel = fanin::Error::from(anyhow::Error::from(refused.clone()));
    assert_eq!(in_a_kernel.kind(), ErrorKind::ConsumerFailed);
    assert_eq!([number(&refused.into_batch()), next(&queue.consumer()).await], [2, 1]);
}

#[tokio::test]
async fn a_panic_is_a_failure_and_not_the_end_and_what_was_accepted_comes_first() {
    let queue = queue(2);
    let producer = queue.producer("p").unwrap();
    let loader = tokio::spawn(async move {
        producer.push(batch(1)).await.unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(loader.await.unwrap_err().is_panic());

    let mut items: Vec<_> = queue.consumer().collect().await;
    let message = r#"producer "p" of queue "q" failed: it panicked"#;
    assert_error(items.pop().unwrap(), ErrorKind::ProducerFailed, message);
    assert_eq!(items.into_iter().map(|item| number(&item.unwrap())).collect::<Vec<_>>(), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_time_out_takes_nothing_and_the_queue_goes_on() {
    let queue = queue(2);
    let consumer = queue.consumer();
    let message = r#"queue "q" had no batch for 1s"#;
    assert_error(consumer.recv_timeout(SECOND).await, ErrorKind::DeadlineExceeded, message);
    queue.producer("p").unwrap().try_push(batch(1)).unwrap();
    assert_eq!(next(&consumer).await, 1);
}

#[tokio::test(start_paused = true)]
async fn closing_wakes_everyone_and_returns_when_the_producers_have_answered() {
    let (full, empty) = (queue(1), queue(1));
    let [pusher, idler] = ["pusher", "idler"].map(|name| full.producer(name).unwrap());
    pusher.try_push(batch(1)).unwrap();
    let pushing = tokio::spawn(async move { pusher.push(batch(2)).await });
    let idling = tokio::spawn(async move { idler.stopped().await });
    let [receiver, peeker] = [empty.consumer(), empty.consumer()];
    let receiving = tokio::spawn(async move { receiver.recv().await });
    let peeking = tokio::spawn(async move { peeker.peek_specs().await });
    settle().await;

    let start = Instant::now();
    full.close_timeout(SECOND).await.unwrap();
    empty.close_timeout(SECOND).await.unwrap();
    assert!(start.elapsed().is_zero() && full.is_closed());
    assert_eq!(number(&pushing.await.unwrap().unwrap_err().into_batch()), 2);
    assert_eq!(idling.await.unwrap().kind(), ErrorKind::QueueClosed);
    assert_error(receiving.await.unwrap(), ErrorKind::QueueClosed, CLOSED);
    assert_error(peeking.await.unwrap(), ErrorKind::QueueClosed, CLOSED);

    let consumer = full.consumer();
    assert_eq!(next(&consumer).await, 1);
    assert_error(consumer.recv().await, ErrorKind::QueueClosed, CLOSED);
    assert_error(full.producer("late"), ErrorKind::QueueClosed, CLOSED);
    assert_error(full.restart(), ErrorKind::QueueClosed, CLOSED);
}

#[tokio::test(start_paused = true)]
async fn silent_producers_are_named_after_one_deadline_for_all() {
    let queue = queue(1);
    let [a, b, prompt] = ["a", "b", "prompt"].map(|name| queue.producer(name).unwrap());
    tokio::spawn(async move { prompt.stopped().await });

    let start = Instant::now();
    let silent = queue.close_timeout(5 * SECOND).await.unwrap_err();
    assert_eq!(start.elapsed(), 5 * SECOND);
    assert!(silent.producers().eq([("q", "a"), ("q", "b")]));
    assert_eq!(silent.to_string(), r#"no answer within 5s from "a", "b" of queue "q""#);
    assert!(a.is_stopped());

    drop((a, b));
    queue.close_timeout(SECOND).await.unwrap();
}

#[tokio::test]
async fn data_that_had_ended_before_the_close_still_ends() {
    let queue = queue(1);
    queue.producer("p").unwrap().try_push(batch(1)).unwrap();
    queue.close_timeout(SECOND).await.unwrap();
    let consumer = queue.consumer();
    assert_eq!(next(&consumer).await, 1);
    assert_eq!(consumer.recv().await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_producer_that_comes_after_the_end_is_refused_until_a_restart() {
    let queue = queue(1);
    let consumer = queue.consumer();
    drop(queue.producer("first").unwrap());
    assert_eq!(consumer.recv().await.unwrap(), None);
    let message = r#"producer "late" comes too late: the data of queue "q" has ended"#;
    assert_error(queue.producer("late"), ErrorKind::EndOfData, message);

    queue.restart().unwrap();
    assert_eq!(consumer.recv_timeout(MS).await.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    queue.producer("second").unwrap().fail(anyhow!("no"));
    queue.restart().unwrap();
    queue.producer("third").unwrap().try_push(batch(3)).unwrap();
    assert_eq!(next(&consumer).await, 3);
    assert_eq!(consumer.recv().await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_a_side_that_can_no_longer_exist() {
    let (queue, buffers) = (queue(1), Buffers::default());
    let producer = queue.producer("p").unwrap();
    producer.try_push(buffers.batch(1)).unwrap();
    let (pushed, ()) = tokio::join!(producer.push(batch(2)), async { drop(queue) });
    let message = r#"queue "q" and its consumers have been dropped"#;
    assert_error(pushed, ErrorKind::QueueClosed, message);
    assert_eq!(buffers.released(), [1]);

    let queue = crate::support::queue(1);
    let consumer = queue.consumer();
    let (received, ()) = tokio::join!(consumer.recv(), async { drop(queue) });
    assert_eq!(received.unwrap(), None);
}
