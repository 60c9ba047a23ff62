//! Semantic search: embeds each line of a file as its own run, and prints the closest to a query.
//!
//! ```sh
//! cargo run --release --example search -- "how do I cancel a run?"
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;
use fanin::{Executor, Request};
use fanin_examples::minilm::MiniLm;
use futures::{StreamExt, stream};

/// Enough runs to keep every core busy, and few enough that a large file takes little memory.
const IN_FLIGHT: usize = 256;

/// Print the lines of a text file that are closest in meaning to a query.
#[derive(Parser)]
struct Args {
    /// What to look for.
    query: String,
    /// A UTF-8 text file, in place of the built-in notes on fanin. The model reads the first 256
    /// tokens of each line, about 200 words.
    #[arg(long)]
    file: Option<PathBuf>,
    /// A folder with tokenizer.json and model.onnx, in place of the download.
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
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
    let text = match &args.file {
        Some(path) => std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?,
        None => include_str!("data/notes.txt").to_owned(),
    };
    let lines = lines(&text);
    ensure!(!lines.is_empty(), "{} has no text", args.file.unwrap_or_default().display());

    let minilm = MiniLm::find(args.model.as_deref()).await?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let plan = executor.load(&minilm.graph()?).await?;

    let request = |text: &str| Request::new().input("text", [text]);
    let query = plan.run(request(&args.query)).await?;
    let query = query.slice::<f32>("embedding")?;
    let mut results = plan
        .stream(stream::iter(&lines).map(|line| request(line)), IN_FLIGHT)
        .zip(stream::iter(&lines));
    let mut matches = Vec::new();
    while let Some((outputs, line)) = results.next().await {
        let outputs = outputs?;
        let embedding = outputs.slice::<f32>("embedding")?;
        // Both have unit length, so this is the cosine of their angle.
        matches.push((embedding.iter().zip(query).map(|(a, b)| a * b).sum::<f32>(), line));
    }
    executor.shutdown().await;

    matches.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (cosine, line) in matches.iter().take(args.top) {
        writeln!(std::io::stdout(), "{cosine:.3}  {line}")?;
    }
    Ok(())
}

fn lines(text: &str) -> Vec<&str> {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    lines.map(str::trim).filter(|line| !line.is_empty()).collect()
}

#[test]
fn a_byte_order_mark_blank_lines_and_line_endings_make_no_difference() {
    assert_eq!(lines("\u{feff}one\r\n\r\n two \rthree\n"), ["one", "two", "three"]);
}
