//! The gaps between a stream's tokens, with long contexts and beside a long prompt.

use std::time::Instant;

use anyhow::ensure;
use futures::future::{try_join, try_join_all};
use futures::{Stream, TryStreamExt};
use tokio::sync::Semaphore;

use super::machine::Machine;
use super::subject::{Subject, prompt};
use crate::measure::{Bench, Sampler};
use crate::report::median;

/// Of SmolLM2-135M's keys and values.
const BYTES_PER_TOKEN: usize = 46_080;

/// How many pieces each stream gets, on average, before a long prompt arrives.
const PIECES_BEFORE: u32 = 30;

/// When each piece of a text comes.
fn arrivals(
    subject: &Subject,
    prompt: Vec<u32>,
    new_tokens: usize,
) -> impl Stream<Item = fanin::Result<Instant>> {
    subject.call(prompt, new_tokens).stream().map_ok(|_| Instant::now())
}

/// In milliseconds.
fn gaps(times: &[Instant]) -> impl Iterator<Item = f64> {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3)
}

/// How much longer a step of 16 sequences takes when each has 1,024 tokens more.
pub fn long_contexts(
    bench: &mut Bench,
    subjects: &[Subject],
    machine: &Machine,
) -> anyhow::Result<()> {
    const CASE: &str = "long-contexts";
    if !bench.wants_case(CASE) {
        return Ok(());
    }
    // These stay in the cache, so that only the first sample reads them.
    let [short, long] = [1, 1025].map(|tokens| (0..16).map(|_| prompt(tokens)).collect::<Vec<_>>());
    let gap = |subject: &Subject, prompts: &[Vec<u32>]| {
        let streams =
            prompts.iter().map(|it| arrivals(subject, it.clone(), 24).try_collect::<Vec<_>>());
        // A stream starts when it is made, which needs the runtime.
        let times = subject.runtime.block_on(async { try_join_all(streams).await })?;
        anyhow::Ok(median(times.iter().flat_map(|it| gaps(it))))
    };
    let mut contenders: Vec<(&str, Sampler<'_>)> = Vec::new();
    for subject in subjects {
        gap(subject, &long)?;
        contenders
            .push((subject.name, Box::new(|| Ok(gap(subject, &long)? - gap(subject, &short)?))));
    }
    contenders
        .push(("memory-limit", Box::new(|| Ok(machine.read(16 * 1024 * BYTES_PER_TOKEN) * 1e3))));
    bench.compare(CASE, "ms", contenders)
}

/// A prompt of 1,000 tokens arrives while other texts are streamed, and then again alone.
pub fn long_prompt(bench: &mut Bench, subjects: &[Subject]) -> anyhow::Result<()> {
    for (streams, cases) in [(1, ["gap-of-1", "gap-of-1-p99"]), (8, ["gap-of-8", "gap-of-8-p99"])] {
        let contenders = subjects.iter().map(|it| {
            (
                it.name,
                Box::new(move || it.runtime.block_on(slowdown(it, streams))) as Sampler<'_, _>,
            )
        });
        bench.compare_figures(cases, "× usual", contenders.collect())?;
    }
    let first_token = async |subject: &Subject, prompt| {
        let start = Instant::now();
        subject.call(prompt, 1).await.map(|_| start.elapsed().as_secs_f64() * 1e3)
    };
    let contenders = subjects.iter().map(|it| {
        let sample = move || {
            let prompt = prompt(1000);
            Ok([
                it.runtime.block_on(first_token(it, prompt.clone()))?,
                it.runtime.block_on(first_token(it, prompt))?,
            ])
        };
        (it.name, Box::new(sample) as Sampler<'_, _>)
    });
    bench.compare_figures(["first-token", "first-token-again"], "ms", contenders.collect())
}

/// The median and the 99th percentile of the gaps while the prompt is read, over the median before it came.
async fn slowdown(subject: &Subject, streams: u32) -> anyhow::Result<[f64; 2]> {
    let pieces = Semaphore::new(0);
    let long = async {
        _ = pieces.acquire_many(PIECES_BEFORE * streams).await;
        let start = Instant::now();
        subject.call(prompt(1000), 1).await.map(|_| start..Instant::now())
    };
    let stream = |_| arrivals(subject, prompt(32), 250).inspect_ok(|_| pieces.add_permits(1));
    let others = try_join_all((0..streams).map(stream).map(TryStreamExt::try_collect::<Vec<_>>));
    let (others, reading) = try_join(others, long).await?;
    let (mut before, mut during) = (Vec::new(), Vec::new());
    for times in &others {
        let [start, end] =
            [reading.start, reading.end].map(|it| times.partition_point(|&time| time < it));
        ensure!(start > 1 && end > start + 1, "a stream did not overlap the prompt");
        before.extend(gaps(&times[..start]));
        during.extend(gaps(&times[start - 1..end]));
    }
    during.sort_by(f64::total_cmp);
    let usual = median(before);
    Ok([during[during.len() / 2] / usual, during[during.len() * 99 / 100] / usual])
}
