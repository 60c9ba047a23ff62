//! `fanin-bench model`: what fanin adds to a call of the engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use fanin::{Executor, Plan, Request, Tensor};
use rten::{ModelOptions, RunOptions, ThreadPool, ValueView};

use crate::measure::{Bench, Sampler};

const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const OUTPUT: &str = "last_hidden_state";

pub fn run(bench: &mut Bench, model: Option<PathBuf>) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let download = || {
        runtime.block_on(fanin_pipeline::hub::fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    };
    let path = model.map_or_else(download, Ok)?;

    let executor = Executor::builder()
        .threads(bench.threads)
        .device("onnx", fanin_onnx::Embedded::new())
        .build()?;
    let plan = runtime.block_on(executor.load(&fanin_onnx::graph(&path, "onnx")?))?;
    let direct = Direct {
        model: ModelOptions::with_all_ops().prepack_weights(true).load_file(&path)?,
        threads: Arc::new(ThreadPool::with_num_threads(bench.threads)),
    };

    for shape @ [batch, tokens] in [[1, 16], [1, 128], [8, 128]] {
        let case = format!("minilm-{batch}x{tokens}");
        if !bench.wants_case(&case) {
            continue;
        }
        // The engine gets its own 32-bit type, so only fanin pays for the conversion.
        let len = batch * tokens;
        let narrow = [(1000..).take(len).collect(), vec![1_i32; len], vec![0; len]];
        let widen =
            |input: &Vec<i32>| Tensor::new(shape, input.iter().copied().map(i64::from).collect());
        let wide: Vec<_> = narrow.iter().map(widen).collect::<Result<_, _>>()?;

        let ours = || runtime.block_on(runtime.spawn(through_fanin(plan.clone(), wide.clone())))?;
        let theirs = || direct.run(shape, &narrow);
        ensure!(ours()?.1 == theirs()?.1, "fanin and rten disagree");
        let contenders: Vec<(&str, Sampler<'_>)> =
            vec![("fanin", Box::new(|| Ok(ours()?.0))), ("rten", Box::new(|| Ok(theirs()?.0)))];
        bench.compare(&case, "ms", contenders)?;
    }
    Ok(())
}

/// Milliseconds, and the output.
type Timed = (f64, Vec<f32>);

fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

async fn through_fanin(plan: Plan, inputs: Vec<Tensor>) -> anyhow::Result<Timed> {
    let start = Instant::now();
    let request = INPUTS
        .into_iter()
        .zip(inputs)
        .fold(Request::new(), |all, (name, input)| all.input(name, input));
    let output = plan.run(request).await?.take::<Tensor>(OUTPUT)?.into_vec()?;
    Ok((milliseconds_since(start), output))
}

struct Direct {
    model: rten::Model,
    threads: Arc<ThreadPool>,
}

impl Direct {
    fn run(&self, shape: [usize; 2], inputs: &[Vec<i32>; 3]) -> anyhow::Result<Timed> {
        let start = Instant::now();
        let bind = |(name, input): (&str, _)| {
            anyhow::Ok((
                self.model.node_id(name)?,
                ValueView::from_shape::<i32>(shape, input)?.into(),
            ))
        };
        let inputs = INPUTS
            .into_iter()
            .zip(inputs.iter().map(Vec::as_slice))
            .map(bind)
            .collect::<Result<_, _>>()?;
        let options = RunOptions::default().with_thread_pool(Some(self.threads.clone()));
        let [output] = self.model.run_n(inputs, [self.model.node_id(OUTPUT)?], Some(options))?;
        let output = output.into_tensor::<f32>().context("the output is not f32")?.into_data();
        Ok((milliseconds_since(start), output))
    }
}
