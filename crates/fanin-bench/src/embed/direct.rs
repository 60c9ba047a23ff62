//! The engines alone, on texts that are tokenised already.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use fanin::{Executor, Plan};
use fanin_models::Pretrained;
use fanin_onnx::ort::session::Session;
use fanin_onnx::ort::session::builder::SessionBuilder;
use fanin_onnx::{Embedded, ort};

use super::{MODEL, workload};
use crate::measure::Bench;
use crate::model::{Tokens, run_ort};

/// ONNX Runtime on the stock export. It stops at the vectors of the tokens, and does no pooling.
pub(super) struct Runtime(Session);

impl Runtime {
    pub(super) fn load(bench: &Bench) -> anyhow::Result<Self> {
        let library = std::env::var_os("ORT_DYLIB_PATH").context("set ORT_DYLIB_PATH")?;
        let environment = ort::init_from(library)?.with_telemetry(false).build()?;
        let path = bench
            .runtime
            .block_on(fanin_models::hub::fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))?;
        let builder = SessionBuilder::new(&environment)?.with_intra_threads(bench.threads);
        Ok(Self(builder.map_err(|cause| anyhow::anyhow!("{cause}"))?.commit_from_file(path)?))
    }

    /// In seconds.
    pub(super) fn time(&mut self, batches: &[Tokens]) -> anyhow::Result<f64> {
        let milliseconds = batches.iter().map(|Tokens(inputs)| Ok(run_ort(&mut self.0, inputs)?.0));
        let seconds = milliseconds.sum::<anyhow::Result<f64>>()? / 1e3;
        // Its threads spin for a while, which must not count against the next contender.
        std::thread::sleep(std::time::Duration::from_millis(100));
        Ok(seconds)
    }

    /// The right answers.
    pub(super) fn embed_each(&mut self, rows: &[Vec<u32>]) -> anyhow::Result<Vec<Vec<f32>>> {
        let embed = |row: &[Vec<u32>]| {
            let hidden = run_ort(&mut self.0, &workload::padded(row).0)?.1;
            let width = hidden.len() / row[0].len();
            let sums: Vec<f32> =
                (0..width).map(|at| hidden[at..].iter().step_by(width).sum()).collect();
            let length = sums.iter().map(|x| x * x).sum::<f32>().sqrt();
            Ok(sums.iter().map(|x| x / length).collect())
        };
        rows.chunks(1).map(embed).collect()
    }
}

/// The embedded device, with the task's model as a plan's only node.
pub(super) struct Engine(Plan, Arc<tokio::runtime::Runtime>);

impl Engine {
    pub(super) fn load(bench: &Bench) -> anyhow::Result<Self> {
        bench.runtime.block_on(async {
            let graph = Pretrained::new(MODEL).read().await?.model().graph("onnx")?;
            let executor = Executor::builder()
                .device("onnx", Embedded::new().threads(bench.threads))
                .build()?;
            Ok(Self(executor.load(&graph).await?, bench.runtime.clone()))
        })
    }

    /// In seconds.
    pub(super) fn time(&self, batches: &[Tokens]) -> anyhow::Result<f64> {
        self.1.block_on(async {
            let start = Instant::now();
            for batch in batches {
                self.0.run(batch.request()).await?;
            }
            Ok(start.elapsed().as_secs_f64())
        })
    }
}
