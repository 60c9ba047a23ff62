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

pub use on_fanin::{Fanin, forwarding_graph};
use probe::Probe;
pub use shape::Shape;

use crate::measure::{Bench, Sampler, per_operation};

/// A way to run a shape. One value serves one caller, one run after another.
pub trait Contender: Sized + Send + 'static {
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

const IN_RUST: [(&str, MakeSampler); 5] = [
    ("fanin", sampler::<Fanin<false>>),
    ("fanin-fused", sampler::<Fanin<true>>),
    ("plain-tokio", sampler::<on_tokio::PlainTokio>),
    ("dagx", sampler::<on_dagx::Dagx>),
    ("dagrs", sampler::<on_dagrs::Dagrs>),
];

pub fn run(bench: &mut Bench, deadlines: bool) -> anyhow::Result<()> {
    let limit = deadlines.then_some(Duration::from_secs(60));
    let in_cpp: Vec<_> = on_tbb::POLICIES
        .into_iter()
        .filter(|(name, _)| !deadlines && bench.wants_contender(name))
        .collect();
    let tbb = if in_cpp.is_empty() {
        None
    } else {
        on_tbb::compile(&[]).inspect_err(|cause| eprintln!("leaving out oneTBB: {cause:#}")).ok()
    };

    for shape in Shape::all().map(Arc::new) {
        for callers in [1, 32] {
            let name = format!("{}/{callers}", shape.name);
            if !bench.wants_case(&name) {
                continue;
            }
            let case = Case { shape: shape.clone(), callers, limit };
            let mut contenders = Vec::new();
            for (contender, make) in
                IN_RUST.into_iter().filter(|(name, _)| bench.wants_contender(name))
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
            let output = match limit {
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
    for shape in Shape::all().map(Arc::new) {
        check_order::<Fanin<false>>(&shape, None).await?;
        check_order::<Fanin<true>>(&shape, None).await?;
        check_order::<on_tokio::PlainTokio>(&shape, None).await?;
        check_order::<on_dagx::Dagx>(&shape, None).await?;
        check_order::<on_dagrs::Dagrs>(&shape, None).await?;
    }
    Ok(())
}
