//! A light tenant's 99th percentile, while another keeps 500 requests in flight. One slot serves calls of 1 ms.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fanin::{Executor, Graph, Host, Inputs, Request};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::measure::{Bench, Sampler};

const CALL: Duration = Duration::from_millis(1);
const FLOOD: usize = 500;
const LIGHT_REQUESTS: usize = 100;

#[derive(Clone, Copy)]
enum Tenant {
    Light,
    Heavy,
}

fn compute() {
    let start = Instant::now();
    while start.elapsed() < CALL {}
}

pub(super) fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let mut graph = Graph::builder("model");
    let done = graph.blocking("model", ().with(|node| node.on("device")), |(), _| {
        compute();
        Ok(())
    });
    graph.output("done", done);
    let executor = Executor::builder().device("device", Host::new().slots(1)).build()?;
    let plan = bench.runtime.block_on(executor.load(&graph.build()?))?;
    let ours = move |tenant| {
        let run = plan.run(Request::new().tenant(["light", "heavy"][tenant as usize]));
        async move { Ok(run.await.map(drop)?) }
    };

    // Each tenant lets one request at a time into the device's queue.
    let semaphores = Arc::new([(); 3].map(|()| Semaphore::new(1)));
    let theirs = move |tenant| {
        let semaphores = semaphores.clone();
        async move {
            let _turn = semaphores[tenant as usize].acquire().await?;
            let _slot = semaphores[2].acquire().await?;
            Ok(tokio::task::spawn_blocking(compute).await?)
        }
    };

    let runtime = &*bench.runtime.clone();
    let contenders: Vec<(&str, Sampler<'_>)> = vec![
        ("fanin", Box::new(|| slowest(runtime, FLOOD, ours.clone()))),
        ("alone", Box::new(|| slowest(runtime, 0, ours.clone()))),
        ("lean-tokio", Box::new(|| slowest(runtime, FLOOD, theirs.clone()))),
    ];
    bench.compare("tenants", "ms", contenders)
}

fn slowest<F>(
    runtime: &Runtime,
    flood: usize,
    request: impl Fn(Tenant) -> F + Clone + Send + 'static,
) -> anyhow::Result<f64>
where
    F: Future<Output = anyhow::Result<()>> + Send,
{
    runtime.block_on(runtime.spawn(async move {
        let mut callers = JoinSet::new();
        for _ in 0..flood {
            let request = request.clone();
            callers.spawn(async move { while request(Tenant::Heavy).await.is_ok() {} });
        }
        let mut times = Vec::new();
        for _ in 0..LIGHT_REQUESTS {
            tokio::time::sleep(CALL).await;
            let start = Instant::now();
            request(Tenant::Light).await?;
            times.push(start.elapsed());
        }
        anyhow::ensure!(callers.try_join_next().is_none(), "a request of the flood has failed");
        callers.shutdown().await;
        times.sort();
        Ok(times[LIGHT_REQUESTS * 99 / 100 - 1].as_secs_f64() * 1e3)
    }))?
}
