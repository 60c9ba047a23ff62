//! The `fanin` command.

mod bench;
mod check;
mod crash;
mod devices;
mod inputs;
mod inspect;
mod logging;
mod memory;
#[cfg(feature = "otlp")]
mod otlp;
mod output;
mod partition;
mod picture;
mod placing;
mod pretrained;
mod run;
mod serve;
mod signals;
mod target;
mod terms;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Run, time, draw and serve Hugging Face models, ONNX models and pipelines of them.
#[derive(Parser)]
#[command(
    name = "fanin",
    version,
    after_help = "Examples:
  fanin serve hf:sentence-transformers/all-MiniLM-L6-v2
  fanin run embed.toml --text text=\"hello\"
  fanin bench model.onnx --concurrency 8

Exit status: 0 on success, 1 for a failed load, run or check, 2 for bad usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model or a pipeline once, or for each line of a text.
    #[command(after_help = "Examples:
  fanin run hf:dslim/bert-base-NER --text text=\"Ada lives in Lisbon.\"
  fanin run hf:cross-encoder/ms-marco-MiniLM-L6-v2 --text query=\"a pet\" --text text=cat --text text=car
  fanin run model.onnx --input image=cat.npy --output scores.npz
  fanin run embed.toml --text text=\"hello\" --json --trace trace.json
  fanin run embed.toml --lines text=corpus.txt --output embeddings.jsonl")]
    Run(run::Args),
    /// List the inputs, outputs, nodes, devices and weights, and what was chosen for a model by name.
    #[command(after_help = "Example:\n  fanin inspect embed.toml")]
    Inspect(target::Args),
    /// Draw the graph, with its devices and shapes.
    #[command(after_help = "Examples:
  fanin graph embed.toml --format mermaid
  fanin graph embed.toml --trace trace.json --output embed.svg")]
    Graph(picture::Args),
    /// Measure throughput, latency and each node's time. Inputs that are not given are made up.
    #[command(after_help = "Examples:
  fanin bench model.onnx --dim sequence_length=128 --concurrency 4
  fanin bench embed.toml --text text=\"hello\" --rate 200 --timeout 250ms")]
    Bench(bench::Args),
    /// Serve models over the Open Inference Protocol (KServe v2), and those by name also over the APIs of OpenAI,
    /// Cohere and Text Embeddings Inference.
    #[command(after_help = "Examples:
  fanin serve hf:sentence-transformers/all-MiniLM-L6-v2 hf:cross-encoder/ms-marco-MiniLM-L6-v2
  fanin serve embed.toml classify=model.onnx --http 8000 --grpc 8001
  fanin serve models/ --watch")]
    Serve(serve::Args),
    /// Cut a model into smaller ones, and write them with a pipeline file that joins them.
    #[command(after_help = "Example:\n  fanin partition model.onnx --parts 4 --out parts")]
    Partition(partition::Args),
    /// Compare a model's outputs on two devices, and name the first tensor that parts if they differ.
    #[command(after_help = "Example:\n  fanin check model.onnx --inputs sample.npz")]
    Check(check::Args),
    /// List the devices that can run models on this machine, and what the others lack.
    Devices,
    /// Print completions for a shell.
    #[command(after_help = "Example:\n  source <(fanin completions bash)")]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    // ONNX Runtime can report an event while it starts, before its API can switch telemetry off.
    #[expect(unsafe_code, reason = "only the environment reaches ONNX Runtime in time")]
    // SAFETY: no other thread exists yet, so none reads the environment meanwhile.
    unsafe {
        std::env::set_var("ORT_DISABLE_TELEMETRY", "1");
    }
    let Cli { command, logging } = Cli::parse();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = crash::guard(|| {
            let _logging = runtime.block_on(async { logging::start(&logging) })?;
            runtime.block_on(dispatch(command))
        });
        // A call that has timed out, or a load, may never end.
        runtime.shutdown_background();
        result
    });
    result.map_err(output::error).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn dispatch(command: Command) -> anyhow::Result<()> {
    if !matches!(command, Command::Serve(_)) {
        signals::remove_drafts_when_stopped()?;
    }
    match command {
        Command::Run(args) => run::run(args).await,
        Command::Inspect(args) => inspect::run(args).await,
        Command::Graph(args) => picture::run(args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Serve(args) => serve::run(args).await,
        Command::Partition(args) => partition::run(args).await,
        Command::Check(args) => check::run(args).await,
        Command::Devices => devices::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fanin", &mut script);
            output::print([String::from_utf8(script)?])
        }
    }
}

/// Exits as clap does for what it finds itself.
fn usage(message: &str) -> ! {
    Cli::command().error(clap::error::ErrorKind::ValueValidation, message).exit()
}
