//! The whole pipeline written straight against rten, and the usual way to await it.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use fanin::async_trait;
use rten::{Model, ModelOptions, RunOptions, ThreadPool, ValueView};
use tokenizers::Tokenizer;
use tokio_util::task::TaskTracker;

use super::Service;
use crate::model::{INPUTS, OUTPUT};

pub(super) struct Engine {
    tokenizer: Tokenizer,
    model: Model,
    threads: Arc<ThreadPool>,
}

impl Engine {
    pub(super) fn load(model: &Path, tokenizer: &Path, threads: usize) -> anyhow::Result<Self> {
        let mut tokenizer = Tokenizer::from_file(tokenizer).map_err(anyhow::Error::from_boxed)?;
        tokenizer.with_padding(None);
        let model = ModelOptions::with_all_ops().prepack_weights(true).load_file(model)?;
        Ok(Self { tokenizer, model, threads: ThreadPool::with_num_threads(threads).into() })
    }

    pub(super) fn embed(&self, text: &str) -> anyhow::Result<Vec<f32>> {
        Ok(self.encode(&[&self.tokenize(text)?])?.swap_remove(0))
    }

    pub(super) fn tokenize(&self, text: &str) -> anyhow::Result<Vec<i32>> {
        let tokens = self.tokenizer.encode_fast(text, true).map_err(anyhow::Error::from_boxed)?;
        Ok(tokens.get_ids().iter().map(|&id| id as i32).collect())
    }

    /// One embedding for each row, from one batch that is padded to the longest.
    pub(super) fn encode(&self, rows: &[&[i32]]) -> anyhow::Result<Vec<Vec<f32>>> {
        let longest = rows.iter().map(|row| row.len()).max().unwrap_or(0);
        let [mut ids, mut mask, types] = [(); 3].map(|()| vec![0; rows.len() * longest]);
        for (start, row) in (0..).step_by(longest).zip(rows) {
            ids[start..][..row.len()].copy_from_slice(row);
            mask[start..][..row.len()].fill(1);
        }
        let mut inputs = Vec::new();
        for (name, values) in INPUTS.into_iter().zip([&ids, &mask, &types]) {
            let view = ValueView::from_shape([rows.len(), longest], values.as_slice())?;
            inputs.push((self.model.node_id(name)?, view.into()));
        }
        let options = RunOptions::default().with_thread_pool(Some(self.threads.clone()));
        let [hidden] = self.model.run_n(inputs, [self.model.node_id(OUTPUT)?], Some(options))?;
        let hidden = hidden.into_tensor::<f32>().context("the output is not f32")?.into_data();

        let width = hidden.len() / ids.len();
        let embedding = |(vectors, row): (&[f32], &&[i32])| {
            let mut sum = vec![0.0_f32; width];
            for vector in vectors.chunks(width).take(row.len()) {
                sum.iter_mut().zip(vector).for_each(|(sum, x)| *sum += x);
            }
            let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt();
            sum.into_iter().map(|x| x / length).collect()
        };
        Ok(hidden.chunks(longest * width).zip(rows).map(embedding).collect())
    }
}

pub(super) struct SpawnBlocking {
    engine: Arc<Engine>,
    jobs: TaskTracker,
}

impl SpawnBlocking {
    pub(super) fn new(engine: &Arc<Engine>) -> Self {
        let jobs = TaskTracker::new();
        jobs.close();
        Self { engine: engine.clone(), jobs }
    }
}

#[async_trait]
impl Service for SpawnBlocking {
    async fn embed(&self, text: Arc<str>, deadline: Instant) -> anyhow::Result<Option<Vec<f32>>> {
        let engine = self.engine.clone();
        let job = self.jobs.spawn_blocking(move || engine.embed(&text));
        tokio::time::timeout_at(deadline.into(), job).await.ok().transpose()?.transpose()
    }

    async fn drain(&self) {
        self.jobs.wait().await;
    }
}
