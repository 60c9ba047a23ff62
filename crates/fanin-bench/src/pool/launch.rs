//! Fork-join: a few tasks, and the wait for all of them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::{IDLE, Pace, Pools, burn};
use crate::measure::Bench;
use crate::peer::{Language, PeerProgram};

const LOADS: [(&str, usize, Duration); 3] = [
    ("2", 2, Duration::ZERO),
    ("64", 64, Duration::ZERO),
    ("2x100us", 2, Duration::from_micros(100)),
];

fn compile_openmp(extra_flags: &[&str]) -> anyhow::Result<PeerProgram> {
    PeerProgram::compile(
        Language::C,
        include_str!("../../peers/openmp.c"),
        &[&["-fopenmp"], extra_flags].concat(),
    )
}

pub(super) fn run(bench: &mut Bench, pools: Pools) -> anyhow::Result<()> {
    let openmp =
        compile_openmp(&[]).inspect_err(|cause| eprintln!("leaving out OpenMP: {cause:#}")).ok();
    for (pace, pace_name) in Pace::ALL {
        for (load, tasks, work) in LOADS {
            let case = format!("launch-{pace_name}-{load}");
            if !bench.wants_case(&case) {
                continue;
            }
            let task = move |index: usize| {
                black_box(index);
                burn(work);
            };
            let ours = move || pools.fanin.launch(tasks, task);
            let theirs = move || (0..tasks).into_par_iter().for_each(task);
            let mut contenders = vec![
                ("fanin", pace.sampler(|repeats| Ok(time(pace, repeats, ours)))?),
                (
                    "rayon-inside",
                    pace.sampler(|repeats| {
                        Ok(pools.rayon.install(|| time(pace, repeats, theirs)))
                    })?,
                ),
                (
                    "rayon-outside",
                    pace.sampler(|repeats| {
                        Ok(time(pace, repeats, || pools.rayon.install(theirs)))
                    })?,
                ),
            ];
            if let Some(openmp) = &openmp {
                let idle = if pace == Pace::Idle { IDLE } else { Duration::ZERO };
                let numbers =
                    [bench.threads as u128, tasks as u128, work.as_nanos(), idle.as_nanos()];
                let mut peer = openmp.start(
                    &numbers.map(|number| number.to_string()).each_ref().map(String::as_str),
                )?;
                contenders.push(("openmp", pace.sampler(move |repeats| peer.time(repeats))?));
            }
            bench.compare(&case, "us", contenders)?;
        }
    }
    Ok(())
}

/// The first launch only wakes the threads, as in the OpenMP peer.
fn time(pace: Pace, repeats: usize, launch: impl Fn()) -> Duration {
    launch();
    let timed = |launches: usize| {
        let start = Instant::now();
        (0..launches).for_each(|_| launch());
        start.elapsed()
    };
    match pace {
        Pace::Hot => timed(repeats),
        Pace::Idle => (0..repeats).map(|_| std::thread::sleep(IDLE)).map(|()| timed(1)).sum(),
    }
}

#[test]
#[ignore = "needs a C compiler with OpenMP; see tests/interop/run"]
fn the_openmp_peer_compiles_cleanly_and_answers() -> anyhow::Result<()> {
    let elapsed = compile_openmp(&crate::peer::STRICT)?.start(&["2", "2", "1000", "0"])?.time(3)?;
    assert!(!elapsed.is_zero());
    Ok(())
}
