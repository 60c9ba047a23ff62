//! Offers runs: from a number of callers, or at a rate.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fanin::{Plan, Request};
use tokio::task::JoinSet;

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each caller starts a run when its last has ended.
    Callers(usize),
    /// Runs a second, whatever becomes of earlier ones.
    Rate(f64),
}

#[derive(Clone, Copy)]
pub enum Extent {
    Runs(u64),
    Time(Duration),
}

#[derive(Default)]
pub struct Tally {
    /// Of the runs that succeeded, sorted.
    pub latencies: Vec<Duration>,
    /// For each kind of error, how many there were, and the first.
    pub failures: BTreeMap<String, (u64, fanin::Error)>,
    pub elapsed: Duration,
}

pub type Requests = Arc<dyn Fn() -> Request + Send + Sync>;

impl Tally {
    fn count(&mut self, result: fanin::Result<Duration>) {
        match result {
            Ok(latency) => self.latencies.push(latency),
            Err(error) => {
                self.failures.entry(error.kind().to_string()).or_insert((0, error)).0 += 1
            }
        }
    }
}

pub async fn offer(
    plan: Plan,
    requests: Requests,
    pace: Pace,
    extent: Extent,
) -> anyhow::Result<Tally> {
    let (mut tally, mut runs, start) = (Tally::default(), JoinSet::new(), Instant::now());
    for number in 0_u64.. {
        let due = match pace {
            Pace::Callers(callers) => {
                if runs.len() >= callers
                    && let Some(result) = runs.join_next().await
                {
                    tally.count(result?);
                }
                Instant::now()
            }
            Pace::Rate(rate) => start + Duration::try_from_secs_f64(number as f64 / rate)?,
        };
        match extent {
            Extent::Runs(most) if number >= most => break,
            Extent::Time(most) if number > 0 && due.max(Instant::now()) - start >= most => break,
            _ => {}
        }
        // Tokio's timers are a millisecond coarse, which would count as latency. This thread runs no node.
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let run = plan.run(requests());
        // From when it was due, so that falling behind shows.
        runs.spawn(async move { run.await.map(|_| due.elapsed()) });
        while let Some(result) = runs.try_join_next() {
            tally.count(result?);
        }
    }
    runs.join_all().await.into_iter().for_each(|result| tally.count(result));
    tally.elapsed = start.elapsed();
    if let Pace::Rate(rate) = pace {
        // The last run has its interval too.
        let started =
            tally.latencies.len() as u64 + tally.failures.values().map(|it| it.0).sum::<u64>();
        tally.elapsed = tally.elapsed.max(Duration::try_from_secs_f64(started as f64 / rate)?);
    }
    tally.latencies.sort_unstable();
    Ok(tally)
}
