//! The whole model through fanin, beside calling its engine directly.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use fanin::Tensor;
use fanin_onnx::ort::session::Session;
use fanin_onnx::ort::session::builder::SessionBuilder;
use fanin_onnx::ort::value::TensorRef;
use rten::{ModelOptions, RunOptions, ThreadPool, ValueView};

use super::{Engine, INPUTS, OUTPUT, Timed, Tokens, milliseconds_since};
use crate::measure::{Bench, Sampler};

pub(super) fn run(bench: &mut Bench, engine: &Engine, path: &Path) -> anyhow::Result<()> {
    let (prefix, peer) = match engine {
        Engine::Embedded => ("minilm", "rten"),
        Engine::Ort(_) => ("minilm-ort", "ort"),
    };
    let runtime = bench.runtime.clone();
    for shape @ [batch, tokens] in [[1, 16], [1, 128], [8, 128]] {
        let case = format!("{prefix}-{batch}x{tokens}");
        if !bench.wants_case(&case) {
            continue;
        }
        let (plan, tokens) = (engine.load(bench, path, 1)?, Tokens::new(shape)?);
        let mut direct = Direct::load(engine, path, bench.threads)?;
        let ours = || tokens.through(&plan, &runtime);
        let (got, expected) = (ours()?.1, direct.run(&tokens)?.1);
        let is_close = got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
        ensure!(is_close && got.len() == expected.len(), "fanin and {peer} disagree");
        let contenders: Vec<(&str, Sampler<'_>)> = vec![
            ("fanin", Box::new(|| Ok(ours()?.0))),
            (peer, Box::new(|| Ok(direct.run(&tokens)?.0))),
        ];
        bench.compare(&case, "ms", contenders)?;
    }
    Ok(())
}

enum Direct {
    Rten(Box<rten::Model>, Arc<ThreadPool>),
    Ort(Session),
}

impl Direct {
    fn load(engine: &Engine, path: &Path, threads: usize) -> anyhow::Result<Self> {
        Ok(match engine {
            Engine::Embedded => Self::Rten(
                ModelOptions::with_all_ops().prepack_weights(true).load_file(path)?.into(),
                ThreadPool::with_num_threads(threads).into(),
            ),
            Engine::Ort(environment) => {
                Self::Ort(SessionBuilder::new(environment)?.commit_from_file(path)?)
            }
        })
    }

    fn run(&mut self, Tokens(inputs): &Tokens) -> anyhow::Result<Timed> {
        match self {
            Self::Rten(model, threads) => run_rten(model, threads, inputs),
            Self::Ort(session) => run_ort(session, inputs),
        }
    }
}

fn run_rten(
    model: &rten::Model,
    threads: &Arc<ThreadPool>,
    inputs: &[Tensor; 3],
) -> anyhow::Result<Timed> {
    // The engine gets its own 32-bit type, so only fanin pays for the conversion.
    let narrow = |input: &Tensor| Ok(input.as_slice::<i64>()?.iter().map(|&x| x as i32).collect());
    let narrow: Vec<Vec<_>> = inputs.iter().map(narrow).collect::<anyhow::Result<_>>()?;
    let shape = inputs[0].shape();

    let start = Instant::now();
    let mut inputs = Vec::new();
    for (name, input) in INPUTS.into_iter().zip(&narrow) {
        inputs.push((model.node_id(name)?, ValueView::from_shape(shape, input.as_slice())?.into()));
    }
    let options = RunOptions::default().with_thread_pool(Some(threads.clone()));
    let [output] = model.run_n(inputs, [model.node_id(OUTPUT)?], Some(options))?;
    let output = output.into_tensor::<f32>().context("the output is not f32")?.into_data();
    Ok((milliseconds_since(start), output))
}

pub fn run_ort(session: &mut Session, inputs: &[Tensor; 3]) -> anyhow::Result<Timed> {
    let start = Instant::now();
    let mut bound = Vec::new();
    for (name, input) in INPUTS.into_iter().zip(inputs) {
        bound.push((name, TensorRef::from_array_view((input.shape(), input.as_slice::<i64>()?))?));
    }
    let outputs = session.run(bound)?;
    let (_, output) = outputs[OUTPUT].try_extract_tensor::<f32>()?;
    Ok((milliseconds_since(start), output.to_vec()))
}
