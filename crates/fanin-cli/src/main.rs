//! The `fanin` command.

mod run;
mod summary;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Run ONNX models from a shell.
#[derive(Parser)]
#[command(name = "fanin", version)]
#[command(after_help = "Exit status: 0 on success, 1 for a failed load or run, 2 for bad usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model once on NumPy arrays, and summarise its outputs.
    #[command(
        after_help = "Example:\n  fanin run model.onnx --input image=cat.npy --output scores.npz"
    )]
    Run(run::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(args).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
