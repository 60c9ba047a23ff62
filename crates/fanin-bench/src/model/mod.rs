//! `fanin-bench model`: what fanin adds to a call of an engine, and what cutting a model costs.

mod direct;
mod footprint;
mod parts;

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::ValueEnum;
use fanin::{Executor, ExecutorBuilder, Plan, Request, Tensor};
use fanin_onnx::ort::environment::{Environment, GlobalThreadPoolOptions};
use fanin_onnx::{Embedded, Model, Ort, Strategy, ort};

pub use self::direct::run_ort;
use crate::measure::Bench;

pub const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
pub const OUTPUT: &str = "last_hidden_state";

#[derive(clap::Args)]
pub struct Args {
    /// The f32 ONNX file, in place of the download.
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The int8 ONNX file, in place of the download.
    #[arg(long, value_name = "FILE")]
    int8_model: Option<PathBuf>,
    /// Run only these engines. `ort` needs ORT_DYLIB_PATH.
    #[arg(long = "engine", value_enum, value_delimiter = ',', default_value = "embedded,ort")]
    engines: Vec<Kind>,
    /// Be the child process that loads the model in this many parts.
    #[arg(long, hide = true)]
    footprint_of: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Embedded,
    Ort,
}

enum Engine {
    Embedded,
    /// fanin and its peer share the process's one environment, and so its threads.
    Ort(Environment),
}

pub fn run(bench: &mut Bench, args: Args) -> anyhow::Result<()> {
    let runtime = bench.runtime.clone();
    let find = |given: &Option<PathBuf>, file| {
        let download =
            || runtime.block_on(fanin_pipeline::hub::fetch("Xenova/all-MiniLM-L6-v2", file));
        given.clone().map_or_else(download, Ok)
    };
    for &kind in &args.engines {
        let engine = Engine::start(kind, bench.threads)?;
        let f32 = find(&args.model, "onnx/model.onnx")?;
        if let Some(parts) = args.footprint_of {
            return footprint::measure_here(bench, &engine, &f32, parts);
        }
        direct::run(bench, &engine, &f32)?;
        for (precision, path) in
            [("f32", f32.clone()), ("int8", find(&args.int8_model, "onnx/model_quantized.onnx")?)]
        {
            parts::time(bench, &engine, precision, &path)?;
            footprint::run(bench, &engine, precision, &path)?;
        }
        parts::stream(bench, &engine, &f32)?;
    }
    Ok(())
}

impl Engine {
    fn start(kind: Kind, threads: usize) -> anyhow::Result<Self> {
        let Kind::Ort = kind else { return Ok(Self::Embedded) };
        let Some(library) = std::env::var_os("ORT_DYLIB_PATH") else {
            anyhow::bail!("set ORT_DYLIB_PATH, or leave ONNX Runtime out with `--engine embedded`");
        };
        let pool = || {
            GlobalThreadPoolOptions::default().with_inter_threads(1)?.with_intra_threads(threads)
        };
        let builder = ort::init_from(library)?.with_telemetry(false);
        Ok(Self::Ort(builder.with_global_thread_pool(pool()?).build()?))
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::Ort(_) => "ort",
        }
    }

    fn add_to(&self, builder: ExecutorBuilder, name: &str, threads: usize) -> ExecutorBuilder {
        match self {
            Self::Embedded => builder.device(name, Embedded::new().threads(threads)),
            Self::Ort(environment) => {
                builder.device(name, Ort::new().environment(environment.clone()).threads(threads))
            }
        }
    }

    /// The model on one device with all the threads: whole if `parts` is 1, and otherwise cut.
    fn load(&self, bench: &Bench, path: &Path, parts: usize) -> anyhow::Result<Plan> {
        let model = Model::read(path)?;
        let graph = match parts {
            1 => model.graph("onnx")?,
            _ => model.partition(&Strategy::parts(parts))?.on(["onnx"]).graph()?,
        };
        let executor = self.add_to(Executor::builder(), "onnx", bench.threads).build()?;
        // On a runtime that ends here, with the threads that it started for the load.
        let loader = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(loader.block_on(executor.load(&graph))?)
    }
}

/// One batch, in the order of `INPUTS`.
#[derive(Clone)]
pub struct Tokens(pub [Tensor; 3]);

/// Milliseconds, and the output.
pub type Timed = (f64, Vec<f32>);

impl Tokens {
    pub fn new(shape @ [batch, tokens]: [usize; 2]) -> anyhow::Result<Self> {
        let len = batch * tokens;
        let [ids, mask, types] = [(1000..).take(len).collect(), vec![1_i64; len], vec![0; len]]
            .map(|values| Tensor::new(shape, values));
        Ok(Self([ids?, mask?, types?]))
    }

    pub fn request(&self) -> Request {
        let inputs = INPUTS.into_iter().zip(self.0.clone());
        inputs.fold(Request::new(), |all, (name, input)| all.input(name, input))
    }

    /// Runs from a task, as a service's handler would.
    pub fn through(&self, plan: &Plan, runtime: &tokio::runtime::Runtime) -> anyhow::Result<Timed> {
        let (tokens, plan) = (self.clone(), plan.clone());
        runtime.block_on(runtime.spawn(async move {
            let start = Instant::now();
            let output = plan.run(tokens.request()).await?.take::<Tensor>(OUTPUT)?.into_vec()?;
            Ok((milliseconds_since(start), output))
        }))?
    }
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}
