//! Answers a question from a file of notes, in one graph: it embeds the question, retrieves the closest lines, reranks
//! them, and streams a language model's reply. One deadline covers all of it, and dropping the stream stops it.
//!
//! ```sh
//! cargo run --release --features chat --example answer -- "How do I cancel a run?"
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use fanin::{Executor, Graph, Request, Tensor};
use fanin_models::{Embedder, GenerationOptions, Pretrained, Reranker, Task};
use futures::TryStreamExt;

/// How many lines the reranker gets, and how many of those the language model.
const HITS: usize = 10;
const SOURCES: usize = 2;

/// Answer a question from the lines of a text file.
#[derive(Parser)]
struct Args {
    question: String,
    /// A UTF-8 text file, in place of the built-in notes on fanin.
    #[arg(long)]
    file: Option<PathBuf>,
    /// The model that replies, as hf:OWNER/REPO or a folder.
    #[arg(long, default_value = "hf:HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let lines = fanin_search::read_lines(args.file.as_deref())?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let embedder = Embedder::load(&executor, "hf:sentence-transformers/all-MiniLM-L6-v2").await?;
    let reranker = Reranker::load(&executor, "hf:cross-encoder/ms-marco-MiniLM-L6-v2").await?;
    let writer = Pretrained::new(args.model).generation(GenerationOptions::new().max_tokens(100));
    let plan =
        executor.load(&graph(lines, embedder, reranker, &writer.read().await?).await?).await?;

    let request = Request::new().value("question", args.question).timeout(Duration::from_secs(120));
    let (mut reply, mut out) = (plan.run_streaming::<String>(request, "reply"), std::io::stdout());
    for source in reply.output::<Vec<String>>("sources").await? {
        writeln!(out, "> {source}")?;
    }
    while let Some(piece) = reply.try_next().await? {
        write!(out, "{piece}").and_then(|()| out.flush())?;
    }
    Ok(writeln!(out)?)
}

async fn graph(
    lines: Vec<String>,
    embedder: Embedder,
    reranker: Reranker,
    writer: &Task,
) -> anyhow::Result<Graph> {
    let vectors = embedder.embed(&lines).normalize(true).await?;
    let mut graph = Graph::builder("answer");
    let (question, reply) =
        (graph.input_value::<String>("question"), graph.channel::<String>("reply"));
    let wanted = graph.task("embed", question, async move |question: String, call| {
        Ok(embedder.embed([question]).within(&call).await?.concat())
    });
    let hits = graph.blocking("retrieve", wanted, move |wanted: Vec<f32>, _| {
        let closeness = |vector: &Vec<f32>| vector.iter().zip(&wanted).map(|(a, b)| a * b).sum();
        let mut all: Vec<(f32, _)> = vectors.iter().map(closeness).zip(&lines).collect();
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(all.into_iter().take(HITS).map(|(_, line)| line.clone()).collect::<Vec<_>>())
    });
    let sources = graph.task(
        "rerank",
        (question, hits),
        async move |(question, hits): (String, Vec<String>), call| {
            let ranking = reranker.rerank(question, &hits).within(&call).await?;
            Ok(ranking.iter().take(SOURCES).map(|it| hits[it.index].clone()).collect::<Vec<_>>())
        },
    );
    let prompt = graph.task(
        "prompt",
        (question, sources),
        async |(question, sources): (String, Vec<String>), _| {
            let notes = sources.join("\n");
            Ok(Tensor::from(vec![format!(
                "Notes:\n{notes}\n\nAnswer briefly from these notes: {question}"
            )]))
        },
    );
    let [text] =
        graph.node("write", writer.program(["onnx"])?).input(prompt).emits(reply).outputs(["text"]);
    graph.output("sources", sources);
    graph.output("text", text);
    Ok(graph.build()?)
}

#[tokio::test]
async fn the_sources_come_early_and_the_pieces_make_up_the_text() -> anyhow::Result<()> {
    use fanin_models::test::{TinyDecoder, TinyModel};

    let folder = tempfile::tempdir()?;
    let tiny = |class| TinyModel::new(class).write(folder.path().join(class));
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let embedder = Embedder::load(&executor, tiny("BertModel")?).await?;
    let reranker = Reranker::load(&executor, tiny("BertForSequenceClassification")?).await?;
    let writer = Pretrained::new(TinyDecoder::new("Llama").write(folder.path().join("writer"))?);
    let lines = ["owl", "cats", "hippopotamus"].map(String::from).into();
    let plan =
        executor.load(&graph(lines, embedder, reranker, &writer.read().await?).await?).await?;

    let options = GenerationOptions::new().max_tokens(60).seed(1).ignore_eos(true);
    let request = Request::new().value("question", "who?".to_owned()).context(options);
    let mut reply = plan.run_streaming::<String>(request, "reply");
    assert_eq!(reply.output::<Vec<String>>("sources").await?.len(), SOURCES);
    let pieces: Vec<String> = (&mut reply).try_collect().await?;
    assert!((2..=60).contains(&pieces.len()), "{pieces:?}");
    assert_eq!(reply.finish().await?.tensor("text")?.strings()?, [pieces.concat()]);
    Ok(())
}
