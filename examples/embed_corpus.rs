//! Embeds each line of a text file of any size, into one row of a `.npy` file.
//!
//! ```sh
//! cargo run --release --example embed_corpus -- corpus.txt embeddings.npy
//! ```
//!
//! A thread reads lines into a queue, the graph works on a few batches at once, and rows are written
//! as they come, so memory does not grow with the file. Ctrl-C closes the queue: what it had accepted
//! is still embedded, and the file holds the rows of the first lines.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;
use fanin::queue::{Producer, Queue, QueueOptions};
use fanin::{DType, ErrorKind, Executor, Plan, Request, Spec, Tensor};
use fanin_examples::minilm::MiniLm;
use fanin_pipeline::Lines;
use fanin_pipeline::npy::RowWriter;
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};

const LINES_IN_A_BATCH: usize = 8;
/// In bytes, and far more than the model reads.
const LONGEST_LINE: usize = 16 << 10;

/// Embed each line of a text file with MiniLM. Row N is line N, blank lines included.
#[derive(Parser)]
struct Args {
    /// A UTF-8 text file. The model reads the first 256 tokens of each line, about 200 words.
    input: PathBuf,
    /// The .npy file to write.
    output: PathBuf,
    /// A folder with tokenizer.json and model.onnx, in place of the download.
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    embed_corpus(Args::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

async fn embed_corpus(Args { input, output, model }: Args) -> anyhow::Result<ExitCode> {
    let cannot_read = format!("cannot read {}", input.display());
    let text = File::open(&input).context(cannot_read.clone())?;
    ensure!(!input.is_dir(), "{cannot_read}: it is a folder");
    // Swapped arguments must not destroy the text.
    let is_array = |path: &Path| path.extension().is_some_and(|extension| extension == "npy");
    ensure!(is_array(&output) && !is_array(&input), "expected a text file and then a .npy file");

    let minilm = MiniLm::find(model.as_deref()).await?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let plan = executor.load(&minilm.graph()?).await?;
    let probe = plan.run(Request::new().input("text", [""])).await?;
    let [_, width] = probe.tensor("embedding")?.dims()?;
    let mut rows = RowWriter::create(&output, DType::F32, [width])?;

    let style = ProgressStyle::with_template("{wide_bar} {percent}%  {msg}  {eta} left")?;
    let progress = ProgressBar::new(text.metadata()?.len()).with_style(style);
    let queue =
        Queue::new("lines", QueueOptions::new().tensor("text", Spec::bytes().dim("batch")))?;
    let (producer, text) = (queue.producer("reader")?, BufReader::new(progress.wrap_read(text)));
    std::thread::spawn(move || match read(text, &producer) {
        Ok(()) => drop(producer),
        Err(cause) => producer.fail(cause.context(cannot_read)),
    });
    tokio::spawn(close_on_ctrl_c(queue.clone()));

    let written = write(&plan, &queue, &mut rows, &progress).await;
    progress.finish_and_clear();
    executor.shutdown().await;
    let saved = format!("{} rows are in {}", rows.rows(), output.display());
    match written {
        Ok(()) => println!("{saved}"),
        Err(error)
            if error.downcast_ref().map(fanin::Error::kind) == Some(ErrorKind::QueueClosed) =>
        {
            eprintln!("interrupted: the first {saved}");
            return Ok(ExitCode::from(130));
        }
        Err(error) => return Err(error.context(format!("only the first {saved}"))),
    }
    Ok(ExitCode::SUCCESS)
}

fn read(text: impl BufRead, producer: &Producer) -> anyhow::Result<()> {
    let mut lines = Lines::new(text).cut_at(LONGEST_LINE);
    loop {
        let mut batch = Vec::new();
        let read = lines
            .by_ref()
            .take(LINES_IN_A_BATCH)
            .try_for_each(|line| line.map(|line| batch.push(line)));
        if batch.is_empty() {
            return read;
        }
        // The lines before a bad one are kept.
        producer.blocking_push(Tensor::from(batch))?;
        read?;
    }
}

async fn write(
    plan: &Plan,
    queue: &Queue,
    rows: &mut RowWriter,
    progress: &ProgressBar,
) -> anyhow::Result<()> {
    let in_flight = std::thread::available_parallelism()?.get() + 1;
    let mut results = plan.stream(queue.consumer().into_requests(), in_flight);
    while let Some(outputs) = results.next().await {
        // This is the main thread, which runs no node, so it may block on the file.
        rows.append(outputs?.tensor("embedding")?)?;
        progress.set_message(format!("{} lines", rows.rows()));
    }
    Ok(())
}

async fn close_on_ctrl_c(queue: Queue) {
    if tokio::signal::ctrl_c().await.is_ok() {
        // No wait: a reader that is stuck on a pipe cannot answer.
        queue.close();
    }
}
