//! What runs allocate and keep, under a counting allocator.
//!
//! The counts are process-wide, so this file has one test.

use std::alloc::System;

use fanin::{Call, Executor, Graph, Host, Plan, Program, Request, Spec, Tensor, Value};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

const MS: std::time::Duration = std::time::Duration::from_millis(1);

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Layers of `width` nodes that each read the whole layer before. If they wait, it is for a
/// slot and then for a timer.
async fn layers(executor: &Executor, depth: usize, width: usize, waits: bool) -> (Plan, Value) {
    let mut graph = Graph::builder("layers");
    let x = graph.input("x", Spec::f32().dim("n"));
    let forward = Program::task(async move |mut call: Call| {
        if waits {
            tokio::time::sleep(MS).await;
        }
        Ok(call.take_input(0)?)
    });
    let device = if waits { "narrow" } else { "async" };
    let mut layer = vec![x];
    for level in 0..depth {
        let width = if level + 1 == depth { 1 } else { width };
        let node = |index| {
            graph
                .node(format!("{level}/{index}"), forward.clone())
                .on(device)
                .inputs(layer.clone())
                .output()
        };
        layer = (0..width).map(node).collect();
    }
    graph.output("y", layer[0]);
    (executor.load(&graph.build().unwrap()).await.unwrap(), x)
}

fn live_bytes(region: &Region<'_, System>) -> isize {
    let change = region.change();
    change.bytes_allocated as isize - change.bytes_deallocated as isize
}

async fn a_node_takes_at_most_three_allocations(executor: &Executor, input: &Tensor) {
    const RUNS: usize = 100;
    // A chain, a diamond, a fan and a mesh. The count includes each run's own allocations, and the
    // kernel's boxed future.
    let shapes = [(16, 1), (2, 3), (2, 64), (8, 2), (8, 4)];
    for ((depth, width), waits) in
        shapes.into_iter().flat_map(|shape| [(shape, false), (shape, true)])
    {
        let (plan, x) = layers(executor, depth, width, waits).await;
        plan.run(Request::new().input(x, input.clone())).await.unwrap();
        let region = Region::new(ALLOCATOR);
        for _ in 0..RUNS {
            plan.run(Request::new().input(x, input.clone())).await.unwrap();
        }
        let allocations = region.change().allocations + region.change().reallocations;
        let per_node = allocations as f64 / (RUNS * ((depth - 1) * width + 1)) as f64;
        println!("{per_node:.2} allocations a node in {depth} layers of {width}, waiting: {waits}");
        assert!(per_node <= 3.0);
        plan.unload().await;
    }
}

async fn memory_and_tasks_return_to_their_warm_level(
    executor: &Executor,
    input: &Tensor,
    waits: bool,
) {
    let (plan, x) = layers(executor, 2, 2, waits).await;
    // Bursts above the cap on idle states, with a third of the runs abandoned: before they start, or
    // if they wait, in a kernel or in line for it.
    let traffic = async |bursts| {
        for _ in 0..bursts {
            let runs: Vec<_> =
                (0..30).map(|_| plan.run(Request::new().input(x, input.clone()))).collect();
            if waits {
                tokio::time::sleep(MS / 2).await;
            }
            let kept: Vec<_> =
                runs.into_iter().enumerate().filter(|(index, _)| index % 3 != 0).collect();
            for (_, run) in kept {
                run.await.unwrap();
            }
        }
        executor.gauges().idle_states
    };
    let settled_tasks = async || {
        plan.warm(8).unwrap();
        tokio::time::sleep(MS).await;
        tokio::runtime::Handle::current().metrics().num_alive_tasks()
    };
    traffic(10).await;
    assert!(settled_tasks().await <= 8 * 3);
    let region = Region::new(ALLOCATOR);
    assert_eq!(traffic(1000).await, 8);
    assert!(settled_tasks().await <= 8 * 3);
    assert!(live_bytes(&region) < 32 << 10, "{} bytes more after 30,000 runs", live_bytes(&region));
    plan.unload().await;
}

async fn bad_samples_leave_nothing(executor: &Executor) {
    let picky = Program::task(async |mut call: Call| {
        anyhow::ensure!(!call.input(0)?.as_slice::<f32>()?.contains(&3.0), "corrupt");
        Ok(call.take_input(0)?)
    });
    let mut graph = Graph::builder("picky");
    let x = graph.input("x", Spec::f32().dim("n"));
    let y = graph
        .node("a", picky)
        .on("narrow")
        .batch(fanin::Batching::new(8).wait(MS))
        .input(x)
        .output();
    graph.output("y", y);
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    let rounds = async |count| {
        for _ in 0..count {
            let runs = (0..8_u8).map(|n| plan.run(Request::new().input(x, [f32::from(n)])));
            let results = futures::future::join_all(runs).await;
            assert!(results.iter().map(Result::is_err).eq((0..8).map(|n| n == 3)));
        }
    };
    rounds(10).await;
    let region = Region::new(ALLOCATOR);
    rounds(1000).await;
    assert!(live_bytes(&region) < 32 << 10);
    plan.unload().await;
}

async fn idle_tenants_leave_nothing(executor: &Executor, input: &Tensor) {
    let (plan, x) = layers(executor, 1, 1, true).await;
    let burst = async |tenants: std::ops::Range<u32>| {
        let runs = tenants
            .map(|it| plan.run(Request::new().input(x, input.clone()).tenant(it.to_string())));
        futures::future::try_join_all(runs).await.unwrap();
    };
    burst(0..2000).await;
    let region = Region::new(ALLOCATOR);
    for start in (2000..20_000).step_by(2000) {
        burst(start..start + 2000).await;
    }
    assert!(live_bytes(&region) < 32 << 10, "{} bytes more", live_bytes(&region));
    plan.unload().await;
}

async fn memory_is_linear_in_graph_size(executor: &Executor, input: &Tensor) {
    let mut per_node = Vec::new();
    for nodes in [1000, 100_000] {
        let region = Region::new(ALLOCATOR);
        let (plan, x) = layers(executor, nodes, 1, false).await;
        plan.run(Request::new().input(x, input.clone())).await.unwrap();
        per_node.push(live_bytes(&region) / nodes as isize);
        plan.unload().await;
    }
    println!("bytes a node: {per_node:?}");
    assert!(per_node[1] < per_node[0] * 5 / 4);
}

#[tokio::test(start_paused = true)]
async fn runs_allocate_little_and_keep_nothing() {
    let executor = Executor::builder()
        .device("narrow", Host::new().slots(1))
        .max_idle_states(8)
        .build()
        .unwrap();
    let input = Tensor::from([1.0_f32; 4]);
    a_node_takes_at_most_three_allocations(&executor, &input).await;
    for waits in [false, true] {
        memory_and_tasks_return_to_their_warm_level(&executor, &input, waits).await;
    }
    bad_samples_leave_nothing(&executor).await;
    idle_tenants_leave_nothing(&executor, &input).await;
    memory_is_linear_in_graph_size(&executor, &input).await;
}
