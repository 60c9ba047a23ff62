//! Queues whose factory copies batches in the background.

use std::pin::pin;

use fanin::queue::{Batch, Queue, QueueFactory, QueueOptions, Upload, Uploader};
use fanin::test::MockUploads;
use fanin::{ErrorKind, Spec, Tensor};
use futures::{StreamExt, poll};

use crate::support::*;

fn staged(options: QueueOptions) -> (Queue, MockUploads) {
    let uploads = MockUploads::new();
    (Queue::with_factory("q", options, &uploads).unwrap(), uploads)
}

#[tokio::test]
async fn shapes_can_be_read_during_the_upload_and_the_batch_only_after_it() {
    let (queue, uploads) = staged(QueueOptions::new().tensor("x", Spec::f32().dim("n")));
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    let (shapes, pushed) =
        tokio::join!(consumer.peek_specs(), producer.push(Tensor::from([1.0_f32; 3])));
    pushed.unwrap();
    assert_eq!(shapes.unwrap().unwrap(), [Spec::f32().dim(3)]);

    let mut receiving = pin!(consumer.recv());
    assert!(poll!(&mut receiving).is_pending());
    uploads.finish(0);
    assert_eq!(consumer.peek_specs().await.unwrap().unwrap(), [Spec::f32().dim(3)]);
    assert_eq!(receiving.await.unwrap().unwrap()[0], Tensor::from([1.0_f32; 3]));
}

#[tokio::test]
async fn host_buffers_are_released_as_uploads_end_and_order_is_kept() {
    let ((queue, uploads), buffers) = (staged(options()), Buffers::default());
    let (producer, consumer) = (queue.producer("p").unwrap(), queue.consumer());
    (1..=2).for_each(|number| producer.try_push(buffers.batch(number)).unwrap());
    assert_eq!(producer.try_push(batch(3)).unwrap_err().kind(), ErrorKind::QueueFull);
    assert_eq!(uploads.pending(), 2);

    uploads.finish(1);
    assert_eq!(buffers.released(), [2]);
    assert!(poll!(pin!(consumer.recv())).is_pending());
    uploads.finish(0);
    assert_eq!([next(&consumer).await, next(&consumer).await], [1, 2]);
    assert_eq!(buffers.released(), [2, 1]);
}

#[tokio::test]
async fn an_upload_keeps_its_buffer_through_a_clear_and_is_never_delivered() {
    let ((queue, uploads), buffers) = (staged(options()), Buffers::default());
    let producer = queue.producer("p").unwrap();
    producer.try_push(buffers.batch(1)).unwrap();
    assert_eq!((queue.clear(), buffers.released()), (1, vec![]));
    producer.try_push(buffers.batch(2)).unwrap();
    uploads.finish(0);
    uploads.finish(0);
    assert_eq!((next(&queue.consumer()).await, queue.len()), (2, 0));

    producer.try_push(buffers.batch(3)).unwrap();
    drop((queue, producer));
    uploads.finish(0);
    assert_eq!(buffers.released(), [1, 2, 3]);
}

#[tokio::test]
async fn a_failed_upload_fails_alone() {
    let (queue, uploads) = staged(options());
    let producer = queue.producer("p").unwrap();
    (1..=2).for_each(|number| producer.try_push(batch(number)).unwrap());
    uploads.fail(0, "out of memory");
    uploads.finish(0);
    drop(producer);

    let [failed, second] = queue.consumer().collect::<Vec<_>>().await.try_into().unwrap();
    let message = r#"queue "q" could not upload a batch: out of memory"#;
    assert_error(failed, ErrorKind::UploadFailed, message);
    assert_eq!(number(&second.unwrap()), 2);
}

#[derive(Clone, Copy)]
struct Faulty(fn(Upload));

impl QueueFactory for Faulty {
    fn create(&self, _: &QueueOptions) -> anyhow::Result<Option<Box<dyn Uploader>>> {
        Ok(Some(Box::new(*self)))
    }
}

impl Uploader for Faulty {
    fn start(&self, _: Batch, upload: Upload) {
        self.0(upload);
    }
}

#[tokio::test]
async fn a_faulty_uploader_gives_an_error_and_no_hang_or_wrong_batch() {
    let cases = [
        (Faulty(drop), "the uploader dropped it unfinished"),
        (
            Faulty(|upload| upload.finish(Ok(Tensor::from([1_u8]).into()))),
            "the uploader returned other types or shapes: Batch(u8[1])",
        ),
    ];
    for (factory, cause) in cases {
        let queue = Queue::with_factory("q", options(), &factory).unwrap();
        queue.producer("p").unwrap().try_push(batch(1)).unwrap();
        let message = format!(r#"queue "q" could not upload a batch: {cause}"#);
        assert_error(queue.consumer().recv().await, ErrorKind::UploadFailed, &message);
    }
}
