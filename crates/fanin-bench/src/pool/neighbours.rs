//! What the pool costs the rest of the process, when it is busy and when it is idle.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use fanin::pool::Pool;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use super::{Pools, burn};
use crate::measure::{Bench, Sampler};

const TICK: Duration = Duration::from_millis(1);
const TICKS: usize = 200;
/// Tasks that each offload one job after another.
const CALLERS: usize = 64;
const JOB: Duration = Duration::from_millis(5);

pub(super) fn run(bench: &mut Bench, pools: Pools) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    if bench.wants_case("timer-lateness") {
        let polite = &*Box::leak(Box::new(
            Pool::builder().threads(bench.threads).low_priority(true).build()?,
        ));
        let contenders = vec![
            ("fanin", lateness(&runtime, CALLERS, move || pools.fanin.spawn(|| burn(JOB)))),
            ("fanin-low-priority", lateness(&runtime, CALLERS, move || polite.spawn(|| burn(JOB)))),
            ("idle", lateness(&runtime, 0, || async {})),
            (
                "spawn-blocking",
                lateness(&runtime, CALLERS, || tokio::task::spawn_blocking(|| burn(JOB))),
            ),
        ];
        bench.compare("timer-lateness", "us", contenders)?;
    }
    if bench.wants_case("idle-cpu") {
        let after_a_launch = || {
            pools.fanin.launch(64, |_| ());
            let (start, cpu) = (Instant::now(), ProcessTime::try_now()?);
            std::thread::sleep(Duration::from_millis(100));
            Ok(100.0 * cpu.try_elapsed()?.div_duration_f64(start.elapsed()))
        };
        bench.compare("idle-cpu", "% of a core", vec![("fanin", Box::new(after_a_launch))])?;
    }
    Ok(())
}

/// The 99th percentile of how much longer than a tick a tick's sleep takes, in microseconds.
fn lateness<Job: Future + Send>(
    runtime: &Runtime,
    callers: usize,
    offload: impl Fn() -> Job + Copy + Send + 'static,
) -> Sampler<'_> {
    let measure = move || async move {
        let is_over = Arc::new(AtomicBool::new(false));
        let call = |is_over: Arc<AtomicBool>| async move {
            while !is_over.load(Relaxed) {
                offload().await;
            }
        };
        let load: JoinSet<()> = std::iter::repeat_n(is_over.clone(), callers).map(call).collect();

        let mut delays = Vec::with_capacity(TICKS);
        for _ in 0..TICKS {
            let start = Instant::now();
            tokio::time::sleep(TICK).await;
            delays.push(start.elapsed().saturating_sub(TICK));
        }
        is_over.store(true, Relaxed);
        load.join_all().await;
        delays.sort();
        delays[TICKS * 99 / 100 - 1].as_secs_f64() * 1e6
    };
    Box::new(move || Ok(runtime.block_on(runtime.spawn(measure()))?))
}
