//! From a Tokio task to a compute thread and back.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::{IDLE, Pace, Pools};
use crate::measure::{Bench, Sampler};

pub(super) fn run(bench: &mut Bench, pools: Pools) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let job = || black_box(1_u32);
    let through_rayon = move || {
        let (sender, receiver) = oneshot::channel();
        pools.rayon.spawn(move || _ = sender.send(job()));
        receiver
    };
    for (pace, pace_name) in Pace::ALL {
        let case = format!("offload-{pace_name}");
        if bench.wants_case(&case) {
            let contenders = vec![
                ("fanin", sampler(&runtime, pace, move || pools.fanin.spawn(job))?),
                (
                    "spawn-blocking",
                    sampler(&runtime, pace, move || tokio::task::spawn_blocking(job))?,
                ),
                ("rayon-oneshot", sampler(&runtime, pace, through_rayon)?),
            ];
            bench.compare(&case, "us", contenders)?;
        }
    }
    Ok(())
}

fn sampler<Job, E>(
    runtime: &Runtime,
    pace: Pace,
    offload: impl Fn() -> Job + Copy + Send + 'static,
) -> anyhow::Result<Sampler<'_>>
where
    Job: Future<Output = Result<u32, E>> + Send,
    anyhow::Error: From<E>,
{
    pace.sampler(move |repeats| {
        let (batches, each) = if pace == Pace::Hot { (1, repeats) } else { (repeats, 1) };
        let task = async move {
            let mut total = Duration::ZERO;
            for _ in 0..batches {
                if pace == Pace::Idle {
                    tokio::time::sleep(IDLE).await;
                }
                let start = Instant::now();
                for _ in 0..each {
                    offload().await?;
                }
                total += start.elapsed();
            }
            Ok(total)
        };
        runtime.block_on(runtime.spawn(task))?
    })
}
