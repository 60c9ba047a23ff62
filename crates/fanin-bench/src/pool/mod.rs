//! `fanin-bench pool`: the compute pool beside rayon, OpenMP and `spawn_blocking`.

mod launch;
mod neighbours;
mod offload;
mod schedule;

use std::time::{Duration, Instant};

use fanin::pool::Pool;

use crate::measure::{Bench, Sampler, per_operation};

/// The pause before each operation of an idle case.
const IDLE: Duration = Duration::from_millis(5);

/// Leaked, so that jobs can name their pool without counting references.
#[derive(Clone, Copy)]
struct Pools {
    fanin: &'static Pool,
    rayon: &'static rayon::ThreadPool,
}

pub fn run(bench: &mut Bench) -> anyhow::Result<()> {
    let pools = Pools {
        fanin: Box::leak(Box::new(Pool::builder().threads(bench.threads).build()?)),
        rayon: Box::leak(Box::new(
            rayon::ThreadPoolBuilder::new().num_threads(bench.threads).build()?,
        )),
    };
    launch::run(bench, pools)?;
    offload::run(bench, pools)?;
    schedule::run(bench, pools)?;
    neighbours::run(bench, pools)
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Hot,
    Idle,
}

impl Pace {
    const ALL: [(Self, &str); 2] = [(Self::Hot, "hot"), (Self::Idle, "idle")];

    /// A sampler of microseconds for each operation. `time` times a number of them at this pace.
    fn sampler<'a>(
        self,
        mut time: impl FnMut(usize) -> anyhow::Result<Duration> + 'a,
    ) -> anyhow::Result<Sampler<'a>> {
        const IDLE_REPEATS: usize = 8;
        let mut nanos: Sampler<'a> = match self {
            Self::Hot => per_operation(1, time)?,
            Self::Idle => {
                Box::new(move || Ok(time(IDLE_REPEATS)?.as_nanos() as f64 / IDLE_REPEATS as f64))
            }
        };
        Ok(Box::new(move || Ok(nanos()? / 1e3)))
    }
}

fn burn(time: Duration) {
    if !time.is_zero() {
        let start = Instant::now();
        while start.elapsed() < time {}
    }
}
