use fanin::queue::{Queue, QueueFactory, QueueManager, QueueOptions, Uploader};
use fanin::test::MockUploads;
use fanin::{ErrorKind, Spec};
use tokio::time::Instant;

use crate::support::*;

#[tokio::test]
async fn clones_share_created_and_adopted_queues() {
    let manager = QueueManager::new();
    manager.create("made", options()).unwrap().producer("p").unwrap().try_push(batch(1)).unwrap();
    manager.adopt(&queue(5)).unwrap();

    let clone = manager.clone();
    let figures = |queue: Queue| (queue.name().to_owned(), queue.len(), queue.capacity());
    let all: Vec<_> = clone.queues().into_iter().map(figures).collect();
    assert_eq!(all, [("made".into(), 1, 2), ("q".into(), 0, 5)]);
    assert!(clone.contains("q") && !clone.contains("other"));
    assert_eq!(next(&clone.get("made").unwrap().consumer()).await, 1);
}

struct Refusing;

impl QueueFactory for Refusing {
    fn create(&self, options: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        anyhow::bail!("no room for {} batches", options.max_batches())
    }
}

#[tokio::test]
async fn mistakes_are_clear_errors_that_leave_the_queue_usable() {
    use ErrorKind::{InvalidOptions, LoadFailed, UnknownDevice, UnknownQueue};
    let manager = QueueManager::new();
    manager.register("gpu", Refusing).unwrap();
    let producer = manager.create("q", options()).unwrap().producer("p").unwrap();

    let cases = [
        ("q", options(), InvalidOptions, r#"there is a queue named "q" already"#),
        ("", options(), InvalidOptions, "a queue has an empty name"),
        (
            "r",
            options().capacity(0),
            InvalidOptions,
            r#"queue "r": its capacity must be at least 1"#,
        ),
        ("r", QueueOptions::new(), InvalidOptions, r#"queue "r": it declares no tensor"#),
        (
            "r",
            options().tensor("x", Spec::any()),
            InvalidOptions,
            r#"queue "r": two tensors are named "x""#,
        ),
        (
            "r",
            options().on("tpu"),
            UnknownDevice,
            r#"device "tpu" has no queue factory (devices: "gpu", "host")"#,
        ),
        ("r", options().on("gpu"), LoadFailed, r#"cannot create queue "r": no room for 2 batches"#),
    ];
    for (name, options, kind, message) in cases {
        assert_error(manager.create(name, options), kind, message);
    }
    assert_error(manager.adopt(&queue(1)), InvalidOptions, r#"there is a queue named "q" already"#);
    assert_error(manager.get("r"), UnknownQueue, r#"there is no queue "r" (queues: "q")"#);
    assert_error(manager.remove("r"), UnknownQueue, r#"there is no queue "r" (queues: "q")"#);
    assert_eq!(Queue::new("r", options().on("gpu")).unwrap_err().kind(), UnknownDevice);

    let taken = r#"device "gpu" has a queue factory already"#;
    assert_error(manager.register("gpu", MockUploads::new()), InvalidOptions, taken);
    manager.unregister("gpu").unwrap();
    assert_eq!(manager.unregister("gpu").unwrap_err().kind(), UnknownDevice);
    manager.register("gpu", MockUploads::new()).unwrap();

    producer.push(batch(1)).await.unwrap();
    assert_eq!(next(&manager.get("q").unwrap().consumer()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn removing_wakes_waiters_frees_the_name_and_loses_nothing() {
    let (manager, buffers) = (QueueManager::new(), Buffers::default());
    let producer = manager.create("q", options()).unwrap().producer("p").unwrap();
    (1..=2).for_each(|number| producer.try_push(buffers.batch(number)).unwrap());
    let (pushed, removed) = tokio::join!(producer.push(batch(3)), async { manager.remove("q") });
    assert_eq!(pushed.unwrap_err().kind(), ErrorKind::QueueClosed);
    let removed = removed.unwrap();
    assert_eq!(next(&removed.consumer()).await, 1);
    drop(removed);
    assert_eq!(buffers.released(), [1, 2]);

    let consumer = manager.create("q", options()).unwrap().consumer();
    let (received, removed) = tokio::join!(consumer.recv(), async { manager.remove_all() });
    assert_eq!((received.unwrap_err().kind(), removed.len()), (ErrorKind::QueueClosed, 1));
    assert!(manager.queues().is_empty());
}

#[tokio::test(start_paused = true)]
async fn shutdown_has_one_deadline_and_stops_each_factory_once_after_its_uploads() {
    let (manager, gpu) = (QueueManager::new(), MockUploads::new());
    manager.register("gpu", gpu.clone()).unwrap();
    let staged = manager.create("staged", options().on("gpu")).unwrap();
    let plain = manager.create("plain", options()).unwrap();
    let producers = [staged.producer("a").unwrap(), plain.producer("b").unwrap()];
    producers[0].try_push(batch(1)).unwrap();

    let start = Instant::now();
    let silent = manager.shutdown_timeout(SECOND).await.unwrap_err();
    assert_eq!((start.elapsed(), gpu.shutdowns()), (SECOND, 0));
    assert_eq!(
        silent.to_string(),
        r#"no answer within 1s from "b" of queue "plain"; "a" of queue "staged"; the factory of device "gpu""#
    );
    assert!(manager.is_shut_down());
    let message = "the queue manager has been shut down";
    assert_error(manager.create("new", options()), ErrorKind::ShuttingDown, message);

    let answer = async {
        drop(producers);
        gpu.finish(0);
    };
    let (first, second, ()) =
        tokio::join!(manager.shutdown_timeout(SECOND), manager.shutdown_timeout(SECOND), answer);
    first.and(second).unwrap();
    assert_eq!((start.elapsed(), gpu.shutdowns(), manager.queues().len()), (SECOND, 1, 0));
    assert_eq!(next(&staged.consumer()).await, 1);
    QueueManager::new().create("staged", options()).unwrap();
}

#[test]
fn threads_may_create_push_and_remove_at_once() {
    let (manager, buffers) = (QueueManager::new(), Buffers::default());
    let work = |thread: u32| {
        for number in thread * 500..(thread + 1) * 500 {
            let batch = buffers.batch(number);
            let queue = manager.create("q", options()).or_else(|_| manager.get("q"));
            if let Ok(producer) = queue.and_then(|queue| queue.producer("p")) {
                _ = producer.try_push(batch);
            }
            _ = manager.remove("q");
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
    let mut released = buffers.released();
    released.sort_unstable();
    assert!(released.into_iter().eq(0..2000));
}

#[tokio::test(start_paused = true)]
async fn a_factory_outlasts_the_uploads_of_removed_and_adopted_queues() {
    let (manager, gpu) = (QueueManager::new(), MockUploads::new());
    manager.register("gpu", gpu.clone()).unwrap();
    let adopted = Queue::with_factory("adopted", options(), &gpu).unwrap();
    manager.adopt(&adopted).unwrap();
    for queue in [manager.create("removed", options().on("gpu")).unwrap(), adopted] {
        queue.producer("p").unwrap().try_push(batch(1)).unwrap();
    }
    manager.remove("removed").unwrap();
    for _ in 0..2 {
        assert!(manager.shutdown_timeout(SECOND).await.unwrap_err().devices().eq(["gpu"]));
        gpu.finish(0);
    }
    manager.shutdown_timeout(SECOND).await.unwrap();
}

struct SlowToStop;

#[fanin::async_trait]
impl QueueFactory for SlowToStop {
    fn create(&self, _: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        Ok(None)
    }

    async fn stop(&self) {
        tokio::time::sleep(3 * SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_shutdown_goes_on_where_the_first_gave_up() {
    let manager = QueueManager::new();
    manager.register("gpu", SlowToStop).unwrap();
    assert!(manager.shutdown_timeout(2 * SECOND).await.is_err());
    manager.shutdown_timeout(2 * SECOND).await.unwrap();
}
