//! Classifies made-up images on a GPU, and checks the answers on the CPU.
//!
//! ```sh
//! cargo run --release --example gpu_pipeline
//! ```
//!
//! A thread fills pinned batches, a queue uploads them while the last one computes, and five nodes run
//! on the GPU with no visit to the host between them. Only the best three classes come back.

mod programs;

use anyhow::ensure;
use fanin::queue::{Producer, Queue, QueueOptions};
use fanin::{DType, Executor, Graph, Spec, Tensor};
use fanin_cuda::Cuda;
use futures::TryStreamExt;

const BATCHES: usize = 20;
const ROWS: usize = 32;
const PIXELS: usize = 28 * 28;
const HIDDEN: usize = 128;
const CLASSES: usize = 10;
const BEST: usize = 3;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let cuda = Cuda::open(0)?;
    let layers = [weights(PIXELS, HIDDEN)?, weights(HIDDEN, CLASSES)?];
    let executor = Executor::builder().device("gpu", cuda.clone()).build()?;
    let plan = executor.load(&graph(&layers)?).await?;

    let queue =
        Queue::with_factory("images", QueueOptions::new().tensor("images", images()), &cuda)?;
    let (producer, gpu) = (queue.producer("loader")?, cuda.clone());
    std::thread::spawn(move || load(&gpu, &producer).map_err(|cause| producer.fail(cause)));

    let (mut results, mut image) = (plan.stream(queue.consumer().into_requests(), 2), 0);
    while let Some(outputs) = results.try_next().await? {
        let scores = outputs.slice::<f32>("scores")?.chunks(BEST);
        for (scores, classes) in scores.zip(outputs.slice("classes")?.chunks(BEST)) {
            check(scores, classes, &on_the_cpu(image, &layers)?)?;
            image += 1;
        }
    }
    ensure!(image == BATCHES * ROWS, "only {image} images came back");
    let fanin_cuda::CudaStats { uploads, downloads, .. } = cuda.stats();
    println!("{}: {image} images agree with the CPU", cuda.gpu().name);
    println!("{uploads} uploads and {downloads} downloads for {BATCHES} batches");
    executor.shutdown().await;
    Ok(())
}

fn images() -> Spec {
    Spec::of(DType::U8).shape([ROWS, PIXELS])
}

fn graph([first, second]: &[Tensor; 2]) -> fanin::Result<Graph> {
    let mut graph = Graph::builder("classify");
    let images = graph.input("images", images());
    let (first, second) =
        (graph.constant("w1", first.clone()), graph.constant("w2", second.clone()));
    let x = graph.node("normalize", programs::normalize()).on("gpu").input(images).output();
    let x = graph.node("hidden", programs::dense()).on("gpu").inputs([x, first]).output();
    let x = graph.node("relu", programs::relu()).on("gpu").input(x).output();
    let x = graph.node("logits", programs::dense()).on("gpu").inputs([x, second]).output();
    let best = graph.node("best", programs::top_k(BEST as u32)).on("gpu").input(x);
    let [scores, classes] = best.outputs(["scores", "classes"]);
    graph.output("scores", scores);
    graph.output("classes", classes);
    graph.build()
}

fn load(cuda: &Cuda, producer: &Producer) -> anyhow::Result<()> {
    for first in (0..BATCHES).map(|batch| batch * ROWS * PIXELS) {
        let mut batch = cuda.pinned(DType::U8, [ROWS, PIXELS])?;
        batch.as_mut_slice()?.iter_mut().zip(first..).for_each(|(pixel, at)| *pixel = noise(at));
        producer.blocking_push(batch)?;
    }
    Ok(())
}

fn noise(index: usize) -> u8 {
    ((index as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

fn weights(height: usize, width: usize) -> anyhow::Result<Tensor> {
    let weight = |index| (f32::from(noise(index + width)) / 127.5 - 1.0) / (height as f32).sqrt();
    Ok(Tensor::new([height, width], (0..height * width).map(weight).collect())?)
}

/// Every class's score.
fn on_the_cpu(image: usize, [first, second]: &[Tensor; 2]) -> anyhow::Result<Vec<f32>> {
    let dense = |x: Vec<f32>, weights: &Tensor| {
        let (width, weights) = (weights.shape()[1], weights.as_slice::<f32>()?);
        let column = |c| x.iter().zip(weights.chunks(width)).map(|(x, row)| x * row[c]).sum();
        anyhow::Ok((0..width).map(column).collect::<Vec<f32>>())
    };
    let pixels = (image * PIXELS..).take(PIXELS).map(|at| f32::from(noise(at)) / 127.5 - 1.0);
    dense(dense(pixels.collect(), first)?.iter().map(|x| x.max(0.0)).collect(), second)
}

/// Scores that are nearly equal may come in either order.
fn check(scores: &[f32], classes: &[u32], expected: &[f32]) -> anyhow::Result<()> {
    let mut ranked = expected.to_vec();
    ranked.sort_by(|a, b| b.total_cmp(a));
    for ((score, &class), best) in scores.iter().zip(classes).zip(ranked) {
        let is_close = |other: &f32| (score - other).abs() < 1e-3;
        let agrees = is_close(&best) && expected.get(class as usize).is_some_and(is_close);
        ensure!(agrees, "the GPU gave {scores:?} for {classes:?}, and the CPU {expected:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_answers_agree_with_the_cpu() {
    main().unwrap();
}
