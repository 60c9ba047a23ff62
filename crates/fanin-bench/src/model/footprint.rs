//! The memory, threads and idle CPU of a model in parts, each in a process of its own. Linux only.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::parts::{CUTS, SHAPE};
use super::{Engine, Tokens};
use crate::measure::Bench;
use crate::process;

/// Each figure's name and unit.
const FIGURES: [(&str, &str); 4] =
    [("memory", "MiB"), ("peak", "MiB"), ("threads", "threads"), ("idle", "% of a core")];
const IDLE: Duration = Duration::from_secs(5);

pub(super) fn run(
    bench: &mut Bench,
    engine: &Engine,
    precision: &str,
    path: &Path,
) -> anyhow::Result<()> {
    let case = |figure| format!("{figure}-{}-{precision}", engine.name());
    if !FIGURES.iter().any(|(figure, ..)| bench.wants_case(&case(figure))) {
        return Ok(());
    }
    let measure = |&(name, parts): &(&'static str, usize)| {
        let output = Command::new(std::env::current_exe()?)
            .args(["model", "--json", "--engine", engine.name(), "--model"])
            .arg(path)
            .arg(format!("--footprint-of={parts}"))
            .arg(format!("--threads={}", bench.threads))
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "the process for {name} failed");
        let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let median = |line: serde_json::Result<serde_json::Value>| {
            line?["median"].as_f64().context("no figure")
        };
        Ok((name, lines.map(median).collect::<anyhow::Result<Vec<_>>>()?))
    };
    let wanted = CUTS.iter().filter(|(name, _)| bench.wants_contender(name));
    let measured = wanted.map(measure).collect::<anyhow::Result<Vec<_>>>()?;
    for (index, (figure, unit)) in FIGURES.iter().enumerate() {
        let figures: Vec<_> = measured.iter().map(|(name, own)| (*name, own[index])).collect();
        if bench.wants_case(&case(figure)) {
            bench.record(&case(figure), unit, &figures)?;
        }
    }
    Ok(())
}

/// The child's side: loads the model, runs it a few times, and reports on itself.
pub(super) fn measure_here(
    bench: &mut Bench,
    engine: &Engine,
    path: &Path,
    parts: usize,
) -> anyhow::Result<()> {
    let (plan, tokens) = (engine.load(bench, path, parts)?, Tokens::new(SHAPE)?);
    (0..10).try_for_each(|_| tokens.through(&plan, &bench.runtime).map(drop))?;
    let [memory, peak, threads] = ["VmRSS:", "VmHWM:", "Threads:"].map(process::status);
    let cpu = cpu_time::ProcessTime::try_now()?;
    std::thread::sleep(IDLE);
    let idle = 100.0 * cpu.try_elapsed()?.div_duration_f64(IDLE);
    for ((name, unit), figure) in
        FIGURES.into_iter().zip([memory? / 1024.0, peak? / 1024.0, threads?, idle])
    {
        bench.record(name, unit, &[("self", figure)])?;
    }
    Ok(())
}
