//! Batches of unequal lengths.

use fanin::test::MockDevice;
use fanin::{Batching, Dim, ErrorKind, Graph, Program, Reply, Request, Signature, Spec, Tensor};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::batching::behind;
use crate::support::*;

fn tokens() -> Spec {
    Spec::f32().dim("batch").dim("length")
}

fn graph(output: Spec, batching: Batching) -> Graph {
    let signature = Signature::new()
        .input("x", tokens())
        .output("y", output)
        .output("sum", Spec::f32().dim("batch"));
    let mut graph = Graph::builder("test");
    let x = graph.input("x", tokens());
    let node = graph.node("a", Program::new("anything", ()).with_signature(signature));
    let [y, sum] = node.on("mock").batch(batching).input(x).outputs(["y", "sum"]);
    graph.output("y", y);
    graph.output("sum", sum);
    graph.build().unwrap()
}

fn sums(tensor: &Tensor) -> Tensor {
    let [rows, length] = tensor.dims().unwrap();
    let numbers = numbers(tensor);
    (0..rows).map(|row| numbers[row * length..][..length].iter().sum()).collect::<Vec<f32>>().into()
}

/// A node that returns its input, and the sum of each row.
async fn rig(mock: MockDevice, batching: Batching) -> Rig {
    let rig = Rig::on(mock, &graph(tokens(), batching)).await;
    rig.mock.node("a").reply(|call| {
        let input = call.take_input(0)?;
        Ok([input.clone(), sums(&input)].into_iter().collect::<Reply>())
    });
    rig
}

fn row(length: usize) -> Tensor {
    Tensor::new([1, length], vec![length as f32; length]).unwrap()
}

/// The batches that rows of these lengths go in.
async fn formed(batching: Batching, lengths: &[usize]) -> Vec<Tensor> {
    let rig = rig(MockDevice::new().slots(1), batching).await;
    let request = |&length: &usize| Request::new().input("x", row(length));
    let (gate, runs) = behind(&rig, request(&1), lengths.iter().map(request).collect()).await;
    gate.open();
    for (outputs, &length) in join_all(runs).await.into_iter().zip(lengths) {
        assert_eq!(outputs.unwrap().tensor("y").unwrap(), &row(length));
    }
    rig.mock.calls()[1..].iter().map(|call| call.inputs[0].get().cloned().unwrap()).collect()
}

fn shapes(batches: &[Tensor]) -> Vec<&[usize]> {
    batches.iter().map(Tensor::shape).collect()
}

#[tokio::test(start_paused = true)]
async fn nothing_is_padded_unless_asked() {
    assert_eq!(shapes(&formed(Batching::new(8), &[2, 3, 2]).await), [[2, 2], [1, 3]]);
}

#[tokio::test(start_paused = true)]
async fn rows_are_padded_at_the_end_and_trimmed_again() {
    let padded = || Batching::new(8).pad(["length"], 100);
    assert_eq!(numbers(&formed(padded(), &[1, 3]).await[0]), [1.0, 0.0, 0.0, 3.0, 3.0, 3.0]);
    let filled = formed(padded().pad_with("x", -1.0_f32), &[2, 1]).await;
    assert_eq!(numbers(&filled[0]), [2.0, 2.0, 1.0, -1.0]);
}

#[tokio::test(start_paused = true)]
async fn the_budget_keeps_long_rows_from_short_ones() {
    let batches = formed(Batching::new(8).pad(["length"], 8), &[10, 128, 12, 9, 125, 11, 16]).await;
    assert_eq!(shapes(&batches), [[4, 12], [2, 128], [1, 16]]);
}

#[tokio::test]
async fn an_output_that_could_not_be_trimmed_is_refused_at_load() {
    let rig = Rig::new(&chain(&["a"])).await;
    let unnamed = Spec::f32().dim("batch").dim(Dim::Free);
    let loaded = rig.executor.load(&graph(unnamed, Batching::new(8).pad(["length"], 8))).await;
    let message = "node \"a\": output \"y\" could not be trimmed after padding: it is f32[batch, ?], \
                   and each axis after the first must be fixed or named like an input's";
    assert_error(loaded, ErrorKind::InvalidGraph, message);
}

#[tokio::test(flavor = "multi_thread")]
async fn under_random_traffic_every_caller_gets_what_it_would_alone() {
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let (limit, budget) = (random.random_range(1..9), random.random_range(0..30));
        let mock = MockDevice::new().slots(random.random_range(1..3)).uninterruptible();
        let rig = rig(mock, Batching::new(limit).pad(["length"], budget)).await;
        let mut runs = Vec::new();
        for _ in 0..100 {
            let shape = [random.random_range(0..12), random.random_range(0..7)];
            let numbers = (0..shape[0] * shape[1]).map(|_| f32::from(random.random::<u8>()) + 1.0);
            let input = Tensor::new(shape, numbers.collect::<Vec<_>>()).unwrap();
            runs.push((rig.plan.run(Request::new().input("x", input.clone())), input));
            if random.random_bool(0.2) {
                drop(runs.swap_remove(random.random_range(0..runs.len())));
            }
        }
        for (run, input) in runs {
            let outputs = run.await.unwrap();
            assert_eq!(outputs.tensor("y").unwrap(), &input, "seed {seed}");
            assert_eq!(outputs.tensor("sum").unwrap(), &sums(&input), "seed {seed}");
        }
        rig.executor.shutdown().await;
        for call in rig.mock.calls() {
            let batch: &Tensor = call.inputs[0].get().unwrap();
            let padding = numbers(batch).iter().filter(|&&number| number == 0.0).count();
            assert!((1..=limit).contains(&batch.shape()[0]) && padding <= budget, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rows_can_be_padded_and_trimmed_at_the_start() {
    let batches = formed(Batching::new(8).pad(["length"], 100).pad_at_start(), &[1, 3, 2]).await;
    assert_eq!(numbers(&batches[0]), [0.0, 0.0, 1.0, 0.0, 2.0, 2.0, 3.0, 3.0, 3.0]);
}
