//! Benchmarks of fanin beside its peers. `docs/performance.md` has the method and the figures.

mod cuda;
mod dag;
mod dynamic;
mod embed;
mod generate;
mod limits;
mod measure;
mod model;
mod peer;
mod pool;
mod process;
mod queue;
mod remote;
mod report;
mod scale;
mod serve;

use clap::{Parser, Subcommand};

#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Time fanin beside its peers, interleaved in one process.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: measure::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Kernels, uploads and MiniLM on GPU 0, beside cudarc and tract alone.
    Cuda(cuda::Args),
    /// The cost of scheduling a node, in five graph shapes.
    Dag(dag::Args),
    /// Maps, streams, caches and tenants, beside the same jobs in plain Tokio.
    Dynamic,
    /// MiniLM by its name behind HTTP, beside ONNX Runtime on sorted batches.
    Embed(embed::Args),
    /// SmolLM2 with continuous batching, beside OpenVINO GenAI and the limits of the machine.
    Generate(generate::Args),
    /// The time to refuse what is past a limit, and the cost of inputs ten times the usual size.
    Limits,
    /// MiniLM through fanin, beside calling its engines directly, and in parts beside the whole.
    Model(model::Args),
    /// The compute pool: launches, offloads, floods of jobs, and its effect on Tokio's timers.
    Pool,
    /// Data queues: a hop beside a Tokio channel, and a loader that overlaps a graph.
    Queue,
    /// Calls over loopback, beside a bare tonic echo and MLServer.
    Remote(remote::Args),
    /// Load and run time for each node, from 1,000 to 100,000 nodes.
    Scale,
    /// Embedding requests answered on time, from half to ten times capacity.
    Serve(serve::Args),
}

fn main() -> anyhow::Result<()> {
    // ONNX Runtime can report an event while it starts, before its API can switch telemetry off.
    #[expect(unsafe_code, reason = "only the environment reaches ONNX Runtime in time")]
    // SAFETY: no other thread exists yet, so none reads the environment meanwhile.
    unsafe {
        std::env::set_var("ORT_DISABLE_TELEMETRY", "1");
    }
    let Cli { command, options } = Cli::parse();
    let mut bench = measure::Bench::new(options)?;
    match command {
        Command::Cuda(args) => cuda::run(&mut bench, &args)?,
        Command::Dag(args) => dag::run(&mut bench, &args)?,
        Command::Dynamic => dynamic::run(&mut bench)?,
        Command::Embed(args) => embed::run(&mut bench, &args)?,
        Command::Generate(args) => generate::run(&mut bench, &args)?,
        Command::Limits => limits::run(&mut bench)?,
        Command::Model(args) => model::run(&mut bench, args)?,
        Command::Pool => pool::run(&mut bench)?,
        Command::Queue => queue::run(&mut bench)?,
        Command::Remote(args) => remote::run(&mut bench, args)?,
        Command::Scale => scale::run(&mut bench)?,
        Command::Serve(args) => serve::run(&mut bench, args)?,
    }
    bench.finish()
}
