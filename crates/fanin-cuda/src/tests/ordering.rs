//! Which stream work goes to, and what it waits for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use fanin::{Batching, Inputs};
use futures::FutureExt;
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

#[tokio::test]
async fn a_chain_is_enqueued_whole_on_one_stream_before_any_of_it_has_run() {
    let rig = Rig::new(&chain(16)).await;
    let (before, records) = (rig.cuda.stats(), rig.sim.lock().records);
    rig.sim.lock().is_paused = true;
    let mut run = rig.plan.run(x([1.0_f32]));
    let streams = rig.launched(16).await;
    assert!(streams.iter().all(|&stream| stream == streams[0]));
    assert!((&mut run).now_or_never().is_none());

    until(|| rig.cuda.stats().downloads == 1).await;
    rig.sim.lock().is_paused = false;
    assert_eq!(y(run.await), [17.0]);
    let (after, machine) = (rig.cuda.stats(), rig.sim.lock());
    assert_eq!((before.uploads, after.uploads, after.downloads), (1, 2, 1));
    assert!(machine.waits == 0 && machine.records - records <= 3, "{} events", machine.records);
}

#[tokio::test]
async fn siblings_run_on_separate_streams_and_neither_waits_for_the_other() {
    let graph = from_x_to_y(|graph, x| {
        let parent = adder(graph, "parent").inputs([x, x]).output();
        let both = ["left", "right"].map(|it| adder(graph, it).inputs([parent, parent]).output());
        adder(graph, "join").inputs(both).output()
    });
    let rig = Rig::new(&graph).await;
    rig.sim.lock().is_paused = true;
    let run = rig.plan.run(x([1.0_f32]));
    let streams = rig.launched(4).await;
    assert!(streams[1] == streams[0] && streams[2] != streams[0], "{streams:?}");
    // The event that the second sibling waits for comes before the first in the parent's stream.
    assert_eq!(rig.sim.lock().launches_before_first_record(streams[0]), 1);
    rig.sim.lock().is_paused = false;
    assert_eq!(y(run.await), [8.0]);
}

#[tokio::test]
async fn a_run_is_not_held_up_by_another_on_another_stream() {
    let rig = Rig::new(&chain(2)).await;
    rig.sim.lock().held.push(0);
    let stuck = rig.plan.run(x([1.0_f32]));
    assert_eq!(rig.launched(2).await, [0, 0]);
    assert_eq!(y(rig.plan.run(x([5.0_f32])).await), [7.0]);
    rig.sim.lock().held.clear();
    assert_eq!(y(stuck.await), [3.0]);
}

#[tokio::test]
async fn a_node_that_only_waits_for_another_starts_after_its_work_has_ended() {
    let has_started = Arc::new(AtomicBool::new(false));
    let flag = has_started.clone();
    let graph = from_x_to_y(|graph, x| {
        let sum = adder(graph, "add").inputs([x, x]).output();
        graph.task("after", x.after(sum), async move |x, _| {
            flag.store(true, SeqCst);
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    rig.sim.lock().is_paused = true;
    let run = rig.plan.run(x([1.0_f32]));
    until(|| rig.sim.lock().polls > 20).await;
    assert!(!has_started.load(SeqCst));
    rig.sim.lock().is_paused = false;
    assert_eq!(y(run.await), [1.0]);
}

#[tokio::test]
async fn a_batch_forms_while_the_gpu_is_busy() {
    let graph =
        from_x_to_y(|graph, x| adder(graph, "add").batch(Batching::new(8)).inputs([x, x]).output());
    let rig = Rig::with(Cuda::builder().slots(1), &graph).await;
    rig.sim.lock().is_paused = true;
    let runs: Vec<_> = (0..9_u8).map(|n| rig.plan.run(x([f32::from(n)]))).collect();
    until(|| rig.executor.gauges().queued_calls == 8).await;
    rig.sim.lock().is_paused = false;
    assert!(join_all(runs).await.into_iter().map(y).eq((0..9_u8).map(|n| [f32::from(2 * n)])));
    assert_eq!((rig.sim.lock().launches.len(), rig.cuda.stats().downloads), (2, 2));
}

#[tokio::test]
async fn tensors_go_peer_to_peer_where_that_is_allowed_and_otherwise_by_the_host() {
    let graph = from_x_to_y(|graph, x| {
        let first = adder(graph, "first").inputs([x, x]).output();
        adder(graph, "second").on("other").inputs([first, x]).output()
    });
    for allows_peers in [true, false] {
        let sim = Sim::new(0);
        sim.lock().allows_peers = allows_peers;
        let [first, second] = [(); 2].map(|()| sim.gpu(Cuda::builder()));
        assert_eq!(second.connect(&first).unwrap(), allows_peers);
        let executor = Executor::builder().device("gpu", first.clone());
        let plan = executor.device("other", second.clone()).build().unwrap().load(&graph).await;
        assert_eq!(y(plan.unwrap().run(x([1.0_f32])).await), [3.0]);
        let crossings = (second.stats().peer_copies, first.stats().downloads);
        assert_eq!(crossings, if allows_peers { (1, 0) } else { (0, 1) });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_graphs_on_two_gpus_are_right_while_runs_are_dropped_around_them() {
    for seed in 0..40 {
        let (mut random, mut factor) = (StdRng::seed_from_u64(seed), 0.0);
        let graph = from_x_to_y(|graph, x| {
            let mut values = vec![(x, 1.0_f32)];
            for node in 0..12 {
                let [a, b] =
                    [values[values.len().saturating_sub(2)], *values.choose(&mut random).unwrap()];
                let device = ["gpu", "gpu", "other"].choose(&mut random).unwrap();
                let sum = adder(graph, &node.to_string()).on(*device).inputs([a.0, b.0]).output();
                values.push((sum, a.1 + b.1));
            }
            factor = values[11].1 + values[12].1;
            adder(graph, "last").inputs([values[11].0, values[12].0]).output()
        });
        let sim = Sim::new(seed);
        let options = Cuda::builder().streams(random.random_range(1..5));
        let options = options.slots(random.random_range(1..20)).max_idle_bytes(2048);
        let [first, second] = [(); 2].map(|()| sim.gpu(options.clone()));
        second.connect(&first).unwrap();
        let executor = Executor::builder().device("gpu", first).device("other", second);
        let executor = executor.build().unwrap();
        let plan = executor.load(&graph).await.unwrap();

        let mut runs = Vec::new();
        for number in (1..20_u8).map(f32::from) {
            runs.push((number, plan.run(x([number; 3]))));
            tokio::task::yield_now().await;
            if random.random_bool(0.3) {
                drop(runs.swap_remove(random.random_range(0..runs.len())));
            }
        }
        for (number, run) in runs {
            assert_eq!(y(run.await), [number * factor; 3], "seed {seed}");
        }
        executor.shutdown().await;
    }
}
