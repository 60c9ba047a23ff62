//! `fanin-bench queue`: the cost of a hop, and how well loading overlaps computing.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fanin::queue::{Batch, Queue, QueueOptions};
use fanin::{Executor, Graph, Plan, Request, Spec, Tensor};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::measure::{Bench, Sampler, per_operation};

const SHAPE: [usize; 2] = [8, 128];
/// Batches in one sample of `overlap`.
const BATCHES: usize = 100;

pub fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    for capacity in [2, 64] {
        let case = format!("hop-{capacity}");
        if bench.wants_case(&case) {
            let contenders = vec![
                ("fanin", per_operation(1, |items| runtime.block_on(hop(capacity, items)))?),
                (
                    "tokio-mpsc",
                    per_operation(1, |items| runtime.block_on(mpsc_hop(capacity, items)))?,
                ),
            ];
            bench.compare(&case, "ns", contenders)?;
        }
    }
    if bench.wants_case("overlap") {
        overlap(bench, &runtime)?;
    }
    Ok(())
}

fn queue(capacity: usize) -> fanin::Result<Queue> {
    Queue::new(
        "bench",
        QueueOptions::new().tensor("x", Spec::f32().shape(SHAPE)).capacity(capacity),
    )
}

fn tensor() -> anyhow::Result<Tensor> {
    Ok(Tensor::new(SHAPE, vec![0.5_f32; SHAPE[0] * SHAPE[1]])?)
}

/// The time for one task to send `items` to another, which returns how many it got.
async fn time_hops(
    items: usize,
    sending: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    receiving: impl Future<Output = anyhow::Result<usize>> + Send + 'static,
) -> anyhow::Result<Duration> {
    let start = Instant::now();
    let (sent, received) = tokio::try_join!(tokio::spawn(sending), tokio::spawn(receiving))?;
    sent?;
    ensure!(received? == items, "an item was lost");
    Ok(start.elapsed())
}

async fn hop(capacity: usize, items: usize) -> anyhow::Result<Duration> {
    let (queue, batch) = (queue(capacity)?, Batch::from(tensor()?));
    let (producer, consumer) = (queue.producer("bench")?, queue.consumer());
    let sending = async move {
        for _ in 0..items {
            producer.push(batch.clone()).await?;
        }
        Ok(())
    };
    let receiving = async move {
        let mut count = 0;
        while let Some(batch) = consumer.recv().await? {
            count += black_box(batch).len();
        }
        Ok(count)
    };
    time_hops(items, sending, receiving).await
}

async fn mpsc_hop(capacity: usize, items: usize) -> anyhow::Result<Duration> {
    let ((sender, mut receiver), batch) = (mpsc::channel(capacity), Batch::from(tensor()?));
    let sending = async move {
        for _ in 0..items {
            sender.send(batch.clone()).await?;
        }
        Ok(())
    };
    let receiving = async move {
        let mut count = 0;
        while let Some(batch) = receiver.recv().await {
            count += black_box(batch).len();
        }
        Ok(count)
    };
    time_hops(items, sending, receiving).await
}

/// About a millisecond of arithmetic. Not a timed loop, which would hide time lost to other threads.
fn churn(tensor: Tensor) -> anyhow::Result<Tensor> {
    let mut tensor = tensor.into_mut()?;
    for element in tensor.as_mut_slice::<f32>()? {
        *element = (0..400).fold(*element, |x, _| x * 0.5 + 0.25);
    }
    Ok(black_box(tensor).freeze())
}

fn load_batch() -> anyhow::Result<Tensor> {
    churn(tensor()?)
}

fn overlap(bench: &mut Bench, runtime: &Runtime) -> anyhow::Result<()> {
    let mut graph = Graph::builder("overlap");
    let x = graph.input("x", Spec::f32());
    let y = graph.blocking("compute", x, |x: Tensor, _| churn(x));
    graph.output("y", y);
    // One thread, so that the graph is one stage and the loader has the other core.
    let plan = runtime.block_on(Executor::builder().threads(1).build()?.load(&graph.build()?))?;

    let loaded = || (0..BATCHES).map(|_| load_batch()).collect::<anyhow::Result<Vec<_>>>();
    let graph_alone = |batches: Vec<Tensor>| {
        let requests = stream::iter(batches).map(move |batch| Ok(Request::new().input(x, batch)));
        drain(runtime, &plan, requests)
    };
    let stages_alone = || {
        let (loader, batches) = timed(loaded)?;
        anyhow::Ok([loader, timed(|| graph_alone(batches))?.0])
    };
    let together = || {
        let queue = queue(2)?;
        let producer = queue.producer("loader")?;
        let loader = std::thread::spawn(move || {
            (0..BATCHES).try_for_each(|_| anyhow::Ok(producer.blocking_push(load_batch()?)?))
        });
        drain(runtime, &plan, queue.consumer().into_requests())?;
        loader.join().expect("the loader does not panic")
    };
    let contenders: Vec<(&str, Sampler<'_>)> = vec![
        ("fanin", Box::new(|| Ok(timed(together)?.0))),
        ("slower-stage", Box::new(|| stages_alone().map(|[loader, graph]| loader.max(graph)))),
        ("in-series", Box::new(|| stages_alone().map(|[loader, graph]| loader + graph))),
    ];
    bench.compare("overlap", "us", contenders)
}

fn drain(
    runtime: &Runtime,
    plan: &Plan,
    requests: impl futures::Stream<Item = fanin::Result<Request>> + Send + 'static,
) -> anyhow::Result<()> {
    let counting = plan.stream(requests, 2).try_fold(0, async |count, _| Ok(count + 1));
    ensure!(runtime.block_on(runtime.spawn(counting))?? == BATCHES, "a batch was lost");
    Ok(())
}

/// Microseconds for each batch, and the result.
fn timed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(f64, T)> {
    let start = Instant::now();
    let output = work()?;
    Ok((start.elapsed().as_secs_f64() * 1e6 / BATCHES as f64, output))
}
