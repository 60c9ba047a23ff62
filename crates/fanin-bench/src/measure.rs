//! Takes samples of several contenders in turn, so that the machine's noise hits them alike.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::report::Report;

#[derive(clap::Args)]
pub struct Options {
    /// Print one line of JSON for each measurement.
    #[arg(long, global = true)]
    json: bool,
    /// How many samples to take of each contender. The default is 31, unless a case has its own.
    #[arg(long, global = true)]
    rounds: Option<NonZeroUsize>,
    /// Threads for each contender. The default is one for each core.
    #[arg(long, global = true)]
    threads: Option<NonZeroUsize>,
    /// Run only these cases.
    #[arg(long = "case", global = true, value_delimiter = ',')]
    cases: Vec<String>,
    /// Run only these contenders.
    #[arg(long = "contender", global = true, value_delimiter = ',')]
    contenders: Vec<String>,
}

/// Takes one sample, in the case's unit.
pub type Sampler<'a, T = f64> = Box<dyn FnMut() -> anyhow::Result<T> + 'a>;

pub struct Bench {
    pub runtime: Arc<Runtime>,
    pub threads: usize,
    /// Unless `--rounds` is given.
    pub usual_rounds: usize,
    options: Options,
    report: Report,
}

impl Bench {
    pub fn new(options: Options) -> anyhow::Result<Self> {
        let threads = options.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
        let report = Report::new(options.json);
        Ok(Self { runtime: runtime.into(), threads, usual_rounds: 31, report, options })
    }

    pub fn wants_case(&self, case: &str) -> bool {
        is_chosen(&self.options.cases, case)
    }

    pub fn wants_contender(&self, contender: &str) -> bool {
        is_chosen(&self.options.contenders, contender)
    }

    /// Each round samples every contender once, and starts with the next one.
    pub fn compare(
        &mut self,
        case: &str,
        unit: &str,
        contenders: Vec<(&str, Sampler<'_>)>,
    ) -> anyhow::Result<()> {
        let samples = self.interleave(contenders)?;
        Ok(self.report.case(case, unit, &samples)?)
    }

    /// As `compare`, where one sample has a figure for each of `cases`.
    pub fn compare_figures<const N: usize>(
        &mut self,
        cases: [&str; N],
        unit: &str,
        contenders: Vec<(&str, Sampler<'_, [f64; N]>)>,
    ) -> anyhow::Result<()> {
        let wanted: Vec<_> = (0..N).filter(|&index| self.wants_case(cases[index])).collect();
        let samples = if wanted.is_empty() { Vec::new() } else { self.interleave(contenders)? };
        for index in wanted {
            let column = |rows: &[[f64; N]]| rows.iter().map(|row| row[index]).collect();
            let columns: Vec<_> =
                samples.iter().map(|(name, rows)| (*name, column(rows))).collect();
            self.report.case(cases[index], unit, &columns)?;
        }
        Ok(())
    }

    fn interleave<'a, T>(
        &self,
        mut contenders: Vec<(&'a str, Sampler<'_, T>)>,
    ) -> anyhow::Result<Vec<(&'a str, Vec<T>)>> {
        contenders.retain(|(name, _)| self.wants_contender(name));
        let mut samples: Vec<_> = contenders.iter().map(|&(name, _)| (name, Vec::new())).collect();
        for round in 0..self.options.rounds.map_or(self.usual_rounds, NonZeroUsize::get) {
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                samples[index].1.push(contenders[index].1()?);
            }
        }
        Ok(samples)
    }

    /// For figures that hardly vary, and so are taken once.
    pub fn record(
        &mut self,
        case: &str,
        unit: &str,
        figures: &[(&str, f64)],
    ) -> anyhow::Result<()> {
        let samples: Vec<_> = figures.iter().map(|&(name, figure)| (name, vec![figure])).collect();
        Ok(self.report.case(case, unit, &samples)?)
    }

    pub fn print_geometric_means(&self) -> anyhow::Result<()> {
        Ok(self.report.summary()?)
    }

    pub fn finish(self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.report.is_empty(), "no such case or contender");
        Ok(())
    }
}

fn is_chosen(chosen: &[String], name: &str) -> bool {
    chosen.is_empty() || chosen.iter().any(|wanted| wanted == name)
}

/// A sampler of nanoseconds for each operation. `time` times a number of repeats of `operations`
/// operations; finding how many repeats fill a sample also warms the contender up.
pub fn per_operation<'a>(
    operations: usize,
    mut time: impl FnMut(usize) -> anyhow::Result<Duration> + 'a,
) -> anyhow::Result<Sampler<'a>> {
    const SAMPLE: Duration = Duration::from_millis(20);
    time(1)?;
    let mut repeats = 1;
    while time(repeats)? < SAMPLE {
        repeats *= 2;
    }
    Ok(Box::new(move || Ok(time(repeats)?.as_nanos() as f64 / (repeats * operations) as f64)))
}
