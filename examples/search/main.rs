//! Semantic search: embeds the lines of a file, and prints the closest to a query.
//!
//! ```sh
//! cargo run --release --example search -- "how do I cancel a run?"
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use fanin::Executor;
use fanin_models::Embedder;

/// Print the lines of a text file that are closest in meaning to a query.
#[derive(Parser)]
struct Args {
    /// What to look for.
    query: String,
    /// A UTF-8 text file, in place of the built-in notes on fanin. MiniLM reads the first 256
    /// tokens of each line, about 200 words.
    #[arg(long)]
    file: Option<PathBuf>,
    /// The embedder, as hf:OWNER/REPO or a folder.
    #[arg(long, default_value = "hf:sentence-transformers/all-MiniLM-L6-v2")]
    model: PathBuf,
    /// How many lines to print.
    #[arg(long, default_value_t = 3)]
    top: usize,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = search(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn search(args: Args) -> anyhow::Result<()> {
    let lines = fanin_search::read_lines(args.file.as_deref())?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let embedder = Embedder::load(&executor, args.model).await?;
    let vectors = embedder.embed([&args.query].into_iter().chain(&lines)).normalize(true).await?;

    // All have unit length, so this is the cosine of their angle.
    let cosine = |vector: &Vec<f32>| vector.iter().zip(&vectors[0]).map(|(a, b)| a * b).sum();
    let mut matches: Vec<(f32, _)> = vectors[1..].iter().map(cosine).zip(&lines).collect();
    matches.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (cosine, line) in matches.iter().take(args.top) {
        writeln!(std::io::stdout(), "{cosine:.3}  {line}")?;
    }
    Ok(())
}
