//! Texts of mixed lengths: 60% have 8 to 24 tokens, 30% up to 64, and 10% up to 128.

use anyhow::Context;
use fanin::Tensor;
use fanin_models::Pretrained;
use rand::prelude::*;

use super::MODEL;
use crate::model::Tokens;

const TEXTS: usize = 500;
const BATCH_TOKENS: usize = 512;
/// Each is one token.
const WORDS: &str = "the a river ferry morning bread garden window quickly old small crosses waits under before market";

pub(super) struct Workload {
    pub(super) texts: Vec<String>,
    pub(super) tokens: Vec<Vec<u32>>,
}

impl Workload {
    pub(super) async fn new() -> anyhow::Result<Self> {
        let (mut random, words) = (StdRng::seed_from_u64(1), WORDS.split(' ').collect::<Vec<_>>());
        let text = |index: usize| {
            let lengths = match index % 10 {
                1 | 4 | 7 => 25..=64,
                5 => 65..=128,
                _ => 8..=24,
            };
            // The tokenizer adds two.
            let length = random.random_range(lengths) - 2;
            (0..length)
                .map(|_| words[random.random_range(..words.len())])
                .collect::<Vec<_>>()
                .join(" ")
        };
        let (texts, task) =
            ((0..TEXTS).map(text).collect::<Vec<_>>(), Pretrained::new(MODEL).read().await?);
        let tokenizer = task.tokenizer().context("the model has no tokenizer")?;
        let tokens = texts.iter().map(|text| Ok(tokenizer.encode(text)?.ids().to_vec()));
        Ok(Self { tokens: tokens.collect::<anyhow::Result<_>>()?, texts })
    }

    /// What only a program that has all the texts beforehand can make.
    pub(super) fn sorted_batches(&self) -> Vec<Tokens> {
        let mut sorted = self.tokens.clone();
        sorted.sort_by_key(|row| std::cmp::Reverse(row.len()));
        let (mut rest, mut batches) = (&sorted[..], Vec::new());
        while let Some(longest) = rest.first() {
            let (batch, others) = rest.split_at((BATCH_TOKENS / longest.len()).min(rest.len()));
            batches.push(padded(batch));
            rest = others;
        }
        batches
    }
}

/// The first row is the longest.
pub(super) fn padded(rows: &[Vec<u32>]) -> Tokens {
    let length = rows[0].len();
    let tensor = |value: fn(&u32) -> i64| {
        let elements =
            rows.iter().flat_map(|row| (0..length).map(move |at| row.get(at).map_or(0, value)));
        Tensor::new([rows.len(), length], elements.collect()).expect("it has that many")
    };
    Tokens([tensor(|&id| id.into()), tensor(|_| 1), tensor(|_| 0)])
}
