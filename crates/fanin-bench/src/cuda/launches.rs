//! From launching tiny kernels to going on.

use std::time::Instant;

use anyhow::ensure;
use fanin::{Request, Tensor};
use fanin_cuda::Cuda;

use super::{ByHand, chain};
use crate::measure::{Bench, per_operation};

const LEN: usize = 256;

pub(super) fn run(bench: &mut Bench, cuda: &Cuda, by_hand: &ByHand) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    for (case, length) in [("tiny", 1), ("chain-16", 16)] {
        if !bench.wants_case(case) {
            continue;
        }
        let plan = chain(bench, cuda, length, 1)?;
        let request = |x| Request::new().input("x", x).leave_on_device();
        let resident: Tensor = runtime
            .block_on(async { plan.run(request(vec![0.0_f32; LEN].into())).await })?
            .take("y")?;
        let sums = runtime.block_on(resident.to_host())?;
        ensure!(sums == vec![length as f32; LEN].into(), "the chain gave {sums:?}");

        let ours = |repeats| {
            let (plan, x) = (plan.clone(), resident.clone());
            runtime.block_on(runtime.spawn(async move {
                let start = Instant::now();
                for _ in 0..repeats {
                    plan.run(request(x.clone())).await?;
                }
                Ok(start.elapsed())
            }))?
        };
        let (mut x, mut y) = (by_hand.zeros(LEN)?, by_hand.zeros(LEN)?);
        let theirs = |repeats| {
            let start = Instant::now();
            for _ in 0..repeats {
                for _ in 0..length {
                    by_hand.launch(&x, &mut y, 1)?;
                    std::mem::swap(&mut x, &mut y);
                }
                by_hand.streams[0].synchronize()?;
            }
            Ok(start.elapsed())
        };
        let copies = || (cuda.stats().uploads, cuda.stats().downloads);
        let before = copies();
        // A thousandth of a run's nanoseconds.
        let contenders =
            vec![("fanin", per_operation(1000, ours)?), ("cudarc", per_operation(1000, theirs)?)];
        bench.compare(case, "us", contenders)?;
        ensure!(copies() == before, "a tensor crossed the host");
    }
    Ok(())
}
