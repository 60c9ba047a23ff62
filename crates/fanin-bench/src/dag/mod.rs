//! `fanin-bench dag`: what it costs to schedule a node that only forwards a small tensor.

mod on_dagrs;
mod on_dagx;
mod on_fanin;
mod on_tbb;
mod on_tokio;
mod probe;
mod shape;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fanin::Tensor;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

pub use on_fanin::{Fanin, forwarding_graph};
use probe::Probe;
pub use shape::Shape;

use crate::measure::{Bench, Sampler, per_operation};

#[derive(clap::Args)]
pub struct Args {
    /// Time graphs of up to 1,024 nodes, in place of those of 4 to 64.
    #[arg(long)]
    large: bool,
    /// Give every run a deadline that it never reaches.
    #[arg(long)]
    deadlines: bool,
    /// Install `tracing_subscriber::fmt` at `INFO`, writing nowhere.
    #[arg(long)]
    subscriber: bool,
    /// Set fanin up as for a service: deadlines, the subscriber, `measure`, `refuse_early`, and `Retry` on one node.
    #[arg(long)]
    served: bool,
}

/// A way to run a shape. One value serves one caller, one run after another.
pub trait Contender: Sized + Send + 'static {
    /// Otherwise it runs without them, even where the others have them.
    const HAS_DEADLINES: bool = true;

    /// One value for each of `callers`, sharing what the library lets them share.
    fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> impl Future<Output = anyhow::Result<Vec<Self>>>;

    /// Sends `input` to the source, and returns what the sink forwards.
    fn run(&mut self, input: Tensor) -> impl Future<Output = anyhow::Result<Tensor>> + Send;

    fn run_within(
        &mut self,
        input: Tensor,
        limit: Duration,
    ) -> impl Future<Output = anyhow::Result<Tensor>> + Send {
        async move { tokio::time::timeout(limit, self.run(input)).await? }
    }
}

struct Case {
    shape: Arc<Shape>,
    callers: usize,
    limit: Option<Duration>,
}

type MakeSampler = fn(&Arc<Runtime>, &Case) -> anyhow::Result<Sampler<'static>>;

fn in_rust<const SERVED: bool>() -> [(&'static str, MakeSampler); 6] {
    [
        ("fanin", sampler::<Fanin<false, SERVED>>),
        ("fanin-fused", sampler::<Fanin<true, SERVED>>),
        ("lean-tokio", sampler::<on_tokio::LeanTokio>),
        ("plain-tokio", sampler::<on_tokio::PlainTokio>),
        ("dagx", sampler::<on_dagx::Dagx>),
        ("dagrs", sampler::<on_dagrs::Dagrs>),
    ]
}

pub fn run(bench: &mut Bench, args: &Args) -> anyhow::Result<()> {
    if args.subscriber || args.served {
        let writer = tracing_subscriber::fmt::layer().with_writer(std::io::sink);
        tracing_subscriber::registry().with(LevelFilter::INFO).with(writer).try_init()?;
    }
    let deadlines = args.deadlines || args.served;
    let limit = deadlines.then_some(Duration::from_secs(60));
    let in_rust = if args.served { in_rust::<true>() } else { in_rust::<false>() };
    let in_cpp: Vec<_> = on_tbb::POLICIES
        .into_iter()
        .filter(|(name, _)| !deadlines && bench.wants_contender(name))
        .collect();
    let tbb = if in_cpp.is_empty() {
        None
    } else {
        on_tbb::compile(&[]).inspect_err(|cause| eprintln!("leaving out oneTBB: {cause:#}")).ok()
    };

    for shape in if args.large { Shape::large() } else { Shape::small() }.map(Arc::new) {
        for callers in [1, 32] {
            let name = format!("{}/{callers}", shape.name);
            if !bench.wants_case(&name) {
                continue;
            }
            let case = Case { shape: shape.clone(), callers, limit };
            let mut contenders = Vec::new();
            for (contender, make) in
                in_rust.into_iter().filter(|(name, _)| bench.wants_contender(name))
            {
                contenders.push((contender, make(&bench.runtime, &case).context(contender)?));
            }
            for (tbb, &(contender, policy)) in tbb.iter().cycle().zip(&in_cpp) {
                contenders.push((contender, on_tbb::sampler(tbb, policy, bench.threads, &case)?));
            }
            bench.compare(&name, "ns/node", contenders)?;
        }
    }
    bench.print_geometric_means()
}

fn sampler<C: Contender>(runtime: &Arc<Runtime>, case: &Case) -> anyhow::Result<Sampler<'static>> {
    runtime.block_on(check_order::<C>(&case.shape, case.limit))?;
    let mut callers = runtime.block_on(C::prepare(&case.shape, Probe::default(), case.callers))?;
    let (runtime, limit) = (runtime.clone(), case.limit);
    per_operation(case.shape.len() * case.callers, move |runs| {
        runtime.block_on(drive(&mut callers, runs, limit))
    })
}

async fn check_order<C: Contender>(
    shape: &Arc<Shape>,
    limit: Option<Duration>,
) -> anyhow::Result<()> {
    const RUNS: usize = 3;
    let probe = Probe::watching(shape);
    drive(&mut C::prepare(shape, probe, 1).await?, RUNS, limit).await?;
    probe.verify(RUNS)
}

/// Times `runs` runs by each caller, each in a task of its own, as in a service.
pub async fn drive<C: Contender>(
    callers: &mut Vec<C>,
    runs: usize,
    limit: Option<Duration>,
) -> anyhow::Result<Duration> {
    let start = Instant::now();
    let call = |mut caller: C| async move {
        let input = Tensor::from([1.0_f32; 4]);
        for _ in 0..runs {
            let output = match limit.filter(|_| C::HAS_DEADLINES) {
                Some(limit) => caller.run_within(input.clone(), limit).await?,
                None => caller.run(input.clone()).await?,
            };
            ensure!(
                std::ptr::eq(output.shape(), input.shape()),
                "the sink returned another tensor"
            );
        }
        Ok(caller)
    };
    let finished = callers.drain(..).map(call).collect::<JoinSet<_>>().join_all().await;
    let elapsed = start.elapsed();
    *callers = finished.into_iter().collect::<anyhow::Result<_>>()?;
    Ok(elapsed)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_contender_keeps_dependency_order() -> anyhow::Result<()> {
    for shape in Shape::small().into_iter().chain(Shape::large()).map(Arc::new) {
        check_order::<Fanin<false>>(&shape, None).await?;
        check_order::<Fanin<true>>(&shape, None).await?;
        check_order::<Fanin<false, true>>(&shape, Some(Duration::from_secs(600))).await?;
        check_order::<on_tokio::LeanTokio>(&shape, None).await?;
        check_order::<on_tokio::PlainTokio>(&shape, None).await?;
        check_order::<on_dagx::Dagx>(&shape, None).await?;
        check_order::<on_dagrs::Dagrs>(&shape, None).await?;
    }
    Ok(())
}
