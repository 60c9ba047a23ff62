//! Batches that are uploaded ahead of a graph.

use fanin::ErrorKind;
use fanin::queue::{Queue, QueueOptions};
use futures::{FutureExt, StreamExt};

use super::sim::MEMORY;
use super::*;

fn queue(cuda: &Cuda, spec: Spec) -> fanin::Result<Queue> {
    Queue::with_factory("batches", QueueOptions::new().tensor("x", spec), cuda)
}

#[tokio::test]
async fn a_fixed_queue_has_its_slots_ahead_and_uploads_while_every_call_is_stuck() {
    let rig = Rig::new(&twice("add")).await;
    let queue = queue(&rig.cuda, Spec::f32().dim(256)).unwrap();
    assert_eq!((rig.cuda.stats().allocations, rig.cuda.stats().idle_bytes), (4, 4096));
    rig.sim.lock().held.extend(0..rig.cuda.0.options.streams);
    let (producer, consumer) = (queue.producer("loader").unwrap(), queue.consumer());
    for _ in 0..20 {
        producer.push(Tensor::from(vec![1.0_f32; 256])).await.unwrap();
        assert_eq!(consumer.recv().await.unwrap().unwrap()[0].space(), Some(rig.cuda.space()));
    }
    assert_eq!(rig.cuda.stats().allocations, 4);
}

#[tokio::test]
async fn batches_of_any_shape_reach_a_graph_in_order_and_are_uploaded_once() {
    let rig = Rig::new(&twice("add")).await;
    let queue = queue(&rig.cuda, Spec::f32().dim("n")).unwrap();
    let producer = queue.producer("loader").unwrap();
    let batch = |n: u8| Tensor::from(vec![f32::from(n); usize::from(n) * 50]);
    std::thread::spawn(move || (0..30).try_for_each(|n| producer.blocking_push(batch(n))));
    let sums: Vec<_> = rig.plan.stream(queue.consumer().into_requests(), 3).map(y).collect().await;
    assert!(sums.into_iter().eq((0..30_u8).map(|n| vec![f32::from(2 * n); usize::from(n) * 50])));
    assert_eq!(rig.cuda.stats().uploads, 30);
}

#[tokio::test]
async fn a_batch_is_neither_delivered_nor_released_before_its_copy_has_ended() {
    let rig = Rig::new(&twice("add")).await;
    let queue = queue(&rig.cuda, Spec::f32()).unwrap();
    rig.sim.lock().is_paused = true;
    let (producer, consumer) = (queue.producer("loader").unwrap(), queue.consumer());
    producer.push(rig.cuda.pinned(DType::F32, [256]).unwrap()).await.unwrap();
    until(|| rig.sim.lock().polls > 20).await;
    assert!(consumer.recv().now_or_never().is_none() && rig.cuda.stats().pinned_bytes == 1024);
    rig.sim.lock().is_paused = false;
    consumer.recv().await.unwrap().unwrap();
    assert_eq!(rig.cuda.stats().pinned_bytes, 0);
}

#[tokio::test]
async fn what_does_not_fit_fails_its_queue_or_its_batch_alone() {
    let rig = Rig::new(&twice("add")).await;
    for (spec, cause) in [(Spec::f32().dim(MEMORY / 8), "no room"), (Spec::bytes(), "byte strings")]
    {
        let error = format!("{:#}", queue(&rig.cuda, spec).unwrap_err());
        assert!(error.contains(r#"tensor "x""#) && error.contains(cause), "{error}");
    }
    let queue = queue(&rig.cuda, Spec::f32()).unwrap();
    let (producer, consumer) = (queue.producer("loader").unwrap(), queue.consumer());
    let upload = async |len| {
        producer.push(Tensor::from(vec![0.0_f32; len])).await.unwrap();
        consumer.recv().await.map(drop).map_err(|error| error.kind())
    };
    assert_eq!((upload(MEMORY).await, upload(1).await), (Err(ErrorKind::UploadFailed), Ok(())));
    rig.sim.lock().is_lost = true;
    assert_eq!(upload(1).await, Err(ErrorKind::UploadFailed));
}
