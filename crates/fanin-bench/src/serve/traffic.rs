//! The requests, and when they arrive.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Runtime;

use super::{Engine, Service};

const DEADLINE: Duration = Duration::from_millis(250);
/// One request in this many is long.
const RARITY: usize = 11;
const LONG: usize = 128;
const SHORT: std::ops::RangeInclusive<usize> = 8..=20;
/// Each is one token.
const WORDS: [&str; 8] = ["river", "stone", "quiet", "seven", "north", "bread", "light", "music"];

/// A fixed mix of texts, of which every eleventh is long.
pub(super) struct Texts(Vec<Arc<str>>);

impl Texts {
    pub(super) fn new(engine: &Engine) -> anyhow::Result<Self> {
        let mut random = StdRng::seed_from_u64(0);
        let text = |index| {
            let tokens = if is_long(index) { LONG } else { random.random_range(SHORT) };
            let words = (2..tokens).filter_map(|_| WORDS.choose(&mut random).copied());
            let text = words.collect::<Vec<_>>().join(" ");
            ensure!(engine.tokenize(&text)?.len() == tokens, "this is not MiniLM's tokenizer");
            Ok(text.into())
        };
        (0..30 * RARITY).map(text).collect::<anyhow::Result<_>>().map(Self)
    }

    pub(super) fn mix(&self) -> &[Arc<str>] {
        &self.0
    }

    /// Requests a second, from one unbatched caller for each thread. The best of three.
    pub(super) fn capacity(&self, engine: &Engine, threads: usize) -> anyhow::Result<f64> {
        (0..3).try_fold(0.0_f64, |best, _| {
            let (next, start) = (AtomicUsize::new(0), Instant::now());
            let call = || {
                let mut texts = std::iter::from_fn(|| self.0.get(next.fetch_add(1, Relaxed)));
                texts.try_for_each(|text| engine.embed(text).map(drop))
            };
            std::thread::scope(|scope| {
                let callers: Vec<_> = (0..threads).map(|_| scope.spawn(call)).collect();
                callers.into_iter().try_for_each(|caller| caller.join().expect("no panic"))
            })?;
            Ok(best.max(self.0.len() as f64 / start.elapsed().as_secs_f64()))
        })
    }
}

fn is_long(index: usize) -> bool {
    index % RARITY == RARITY - 1
}

#[derive(Clone, Copy)]
pub(super) struct Traffic<'a> {
    pub(super) texts: &'a Texts,
    /// Requests a second.
    pub(super) rate: f64,
    pub(super) span: Duration,
}

impl Traffic<'_> {
    /// Sends Poisson arrivals whatever becomes of earlier ones. Returns how many short and long
    /// requests were answered within the deadline, which counts from when each was due.
    pub(super) fn offer(
        &self,
        service: &Arc<dyn Service>,
        runtime: &Runtime,
        seed: u64,
    ) -> anyhow::Result<[u32; 2]> {
        let (mut random, mix) = (StdRng::seed_from_u64(seed), self.texts.mix());
        let (mut requests, mut on_time) = (tokio::task::JoinSet::new(), [0; 2]);
        let mut count = |(is_long, is_on_time): (bool, bool)| {
            on_time[usize::from(is_long)] += u32::from(is_on_time);
        };
        let start = Instant::now();
        let mut due = start;
        while due < start + self.span {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let index = random.random_range(0..mix.len());
            let (service, text, deadline) = (service.clone(), mix[index].clone(), due + DEADLINE);
            let request = async move {
                let answer = service.embed(text, deadline).await?;
                anyhow::Ok((is_long(index), answer.is_some() && Instant::now() <= deadline))
            };
            requests.spawn_on(request, runtime.handle());
            while let Some(outcome) = requests.try_join_next() {
                count(outcome??);
            }
            due += Duration::from_secs_f64(-(1.0 - random.random::<f64>()).ln() / self.rate);
        }
        for outcome in runtime.block_on(requests.join_all()) {
            count(outcome?);
        }
        runtime.block_on(service.drain());
        Ok(on_time)
    }
}
