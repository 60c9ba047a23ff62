//! Nodes and the compute pool.

use std::sync::{Arc, Barrier};

use fanin::pool::Pool;
use fanin::test::MockDevice;
use fanin::{Executor, Tensor};

use crate::support::*;

#[tokio::test]
async fn closures_of_both_kinds_fork_over_the_pool() {
    let graph = from_x_to_y(|graph, x| {
        let forked = graph.blocking("blocking", x, |x: Tensor, call| {
            let all_threads = Barrier::new(3);
            call.pool()?.launch(3, |_| _ = all_threads.wait());
            Ok(x)
        });
        graph.task("async", forked, async |x: Tensor, call| {
            let all_threads = Barrier::new(3);
            call.pool()?.launch_async(3, move |_| _ = all_threads.wait()).await?;
            Ok(x)
        })
    });
    for use_spawn_blocking in [false, true] {
        let builder = Executor::builder().threads(3).use_spawn_blocking(use_spawn_blocking);
        let rig = Rig::with(builder, MockDevice::new(), &graph).await;
        rig.assert_healthy().await;
        rig.executor.shutdown().await;
    }
}

#[tokio::test]
async fn loops_nest_inside_nodes_on_a_single_thread() {
    let graph = from_x_to_y(|graph, x| {
        let nested = ["a", "b"].map(|name| {
            graph.blocking(name, x, |x: Tensor, call| {
                let pool = call.pool()?;
                pool.launch(4, |_| pool.launch(4, |_| assert_eq!(pool.current_worker(), Some(0))));
                Ok(x)
            })
        });
        mocked(graph, "join").inputs(nested).output()
    });
    Rig::with(Executor::builder().threads(1), MockDevice::new(), &graph)
        .await
        .assert_healthy()
        .await;
}

#[tokio::test]
async fn the_applications_pool_runs_the_closures_and_outlives_the_executor() {
    let pool = Pool::builder().threads(1).build().unwrap();
    let graph = from_x_to_y(|graph, x| {
        let pool = pool.clone();
        graph.blocking("work", x, move |x: Tensor, call| {
            assert_eq!((pool.current_worker(), call.pool()?.current_worker()), (Some(0), Some(0)));
            Ok(x)
        })
    });
    let rig = Rig::with(Executor::builder().pool(pool.clone()), MockDevice::new(), &graph).await;
    rig.assert_healthy().await;
    rig.executor.shutdown().await;
    assert_eq!(pool.spawn(|| 1).await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_nodes_detached_job_but_not_past_its_limit() {
    let barrier = Arc::new(Barrier::new(2));
    let graph = from_x_to_y(|graph, x| {
        let barrier = barrier.clone();
        graph.task("detach", x, async move |x: Tensor, call| {
            call.pool()?.spawn_detached(move || _ = barrier.wait())?;
            Ok(x)
        })
    });
    let rig = Rig::new(&graph).await;
    rig.assert_healthy().await;
    assert!(rig.executor.shutdown_timeout(MS).await.unwrap_err().runs().is_empty());
    barrier.wait();
    rig.executor.shutdown().await;
}
