//! Every way of pushing and receiving at once, with a close in the middle.

use fanin::queue::{Consumer, Producer};
use futures::{FutureExt, SinkExt, StreamExt};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::yield_now;

use crate::support::*;

const EACH: u32 = 150;

/// The numbers that the queue accepted.
async fn produce(
    mut producer: Producer,
    first: u32,
    buffers: Buffers,
    mut rng: StdRng,
) -> Vec<u32> {
    let mut accepted = Vec::new();
    for number in first..first + EACH {
        let batch = buffers.batch(number);
        let is_accepted = match rng.random_range(0..5) {
            0 => producer.try_push(batch).is_ok(),
            1 => producer.send(batch).await.is_ok(),
            2 => producer.push_timeout(batch, MS).await.is_ok(),
            3 => tokio::select! {
                pushed = producer.push(batch) => pushed.is_ok(),
                () = yield_now() => false,
            },
            _ => producer.push(batch).await.is_ok(),
        };
        accepted.extend(is_accepted.then_some(number));
    }
    accepted
}

async fn consume(mut consumer: Consumer, mut rng: StdRng) -> Vec<u32> {
    let mut received = Vec::new();
    loop {
        let result = match rng.random_range(0..5) {
            0 => consumer.next().await.transpose(),
            1 => consumer.front().await.map(|front| front.map(|front| front.pop())),
            2 => {
                let _front = consumer.front().now_or_never();
                yield_now().await;
                continue;
            }
            3 => tokio::select! {
                result = consumer.recv() => result,
                () = yield_now() => continue,
            },
            _ => consumer.recv().await,
        };
        let Ok(Some(batch)) = result else { return received };
        received.push(number(&batch));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn what_is_accepted_is_delivered_once_and_every_buffer_is_released_once() {
    for seed in 0..60 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (queue, buffers) = (queue(rng.random_range(1..5)), Buffers::default());
        let mut fork = || StdRng::seed_from_u64(rng.random());
        let producers = [0, 1, 2].map(|index| (index * EACH, queue.producer("p").unwrap()));
        let producers = producers.map(|(first, producer)| {
            tokio::spawn(produce(producer, first, buffers.clone(), fork()))
        });
        let consumers = [(); 3].map(|()| tokio::spawn(consume(queue.consumer(), fork())));
        if seed % 2 == 0 {
            let closing_point = rng.random_range(0..3 * EACH) as usize;
            while buffers.released().len() < closing_point {
                yield_now().await;
            }
            queue.close_timeout(60 * SECOND).await.unwrap();
        }

        let sorted = async |tasks: [tokio::task::JoinHandle<Vec<u32>>; 3]| {
            let mut numbers = futures::future::try_join_all(tasks).await.unwrap().concat();
            numbers.sort_unstable();
            numbers
        };
        assert_eq!(sorted(producers).await, sorted(consumers).await, "seed {seed}");
        let mut released = buffers.released();
        released.sort_unstable();
        assert!(released.into_iter().eq(0..3 * EACH), "seed {seed}");
    }
}
