//! The `fanin` command.

mod arrays;
mod check;
mod devices;
mod partition;
mod placing;
mod run;
mod summary;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

/// Run ONNX models from a shell.
#[derive(Parser)]
#[command(name = "fanin", version)]
#[command(
    after_help = "Exit status: 0 on success, 1 for a failed load, run or check, 2 for bad usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model or a pipeline once on NumPy arrays, and summarise its outputs.
    #[command(
        after_help = "Example:\n  fanin run model.onnx --input image=cat.npy --output scores.npz"
    )]
    Run(run::Args),
    /// Cut a model into smaller ones, and write them with a pipeline file that joins them.
    #[command(after_help = "Example:\n  fanin partition model.onnx --parts 4 --out parts")]
    Partition(partition::Args),
    /// Run a model on two devices, and report the first tensor on which they disagree.
    #[command(after_help = "Example:\n  fanin check model.onnx --inputs sample.npz")]
    Check(check::Args),
    /// List the devices that can run models on this machine, and what the others lack.
    Devices,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_env_filter("warn").with_writer(io::stderr).init();
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(args).await,
        Command::Partition(args) => partition::run(args),
        Command::Check(args) => check::run(args).await,
        Command::Devices => devices::run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A reader that has left is no error.
fn print(lines: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}")) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot print the summary"),
    }
}
