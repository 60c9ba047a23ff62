//! Finds the passage of a long document that best answers a query. One graph cuts the document up, maps MiniLM over the
//! passages, and streams each that beats the best so far.
//!
//! ```sh
//! cargo run --release --example passages -- "how do I cancel a run?" docs/guide.md
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::Parser;
use fanin::{Batching, Executor, Graph, Program, Request, Spec, Tensor};
use fanin_examples::minilm::MiniLm;
use futures::StreamExt;
use tokio::sync::Mutex;

/// The words in a passage. Each starts half way through the one before, so that no sentence is only ever cut in two.
const WORDS: usize = 60;

/// Print the passages of a text file that answer a query better than any before.
#[derive(Parser)]
struct Args {
    /// What to look for.
    query: String,
    /// A UTF-8 text file.
    file: PathBuf,
    /// A folder with tokenizer.json and model.onnx, in place of the download.
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
struct Match {
    cosine: f32,
    passage: String,
}

/// The highest cosine so far. It is locked while a match is emitted, so that they arrive in rising order.
type Best = Arc<Mutex<f32>>;

fn passages(document: &str) -> Vec<String> {
    let words: Vec<_> = document.trim_start_matches('\u{feff}').split_whitespace().collect();
    let starts = (0..words.len())
        .step_by(WORDS / 2)
        .filter(|&start| start == 0 || start + WORDS / 2 < words.len());
    starts.map(|start| words[start..words.len().min(start + WORDS)].join(" ")).collect()
}

/// `embed` goes from `text` to an `embedding` of unit length.
fn best_passages(embed: &Graph) -> fanin::Result<Graph> {
    let mut one = Graph::builder("score a passage");
    let (passage, query) = (one.input_value::<String>("passage"), one.input("query", Spec::f32()));
    let (best, better) = (one.input_value::<Best>("best"), one.channel::<Match>("better"));
    let text =
        one.task("text", passage, async |passage: String, _| Ok(Tensor::from([passage.as_str()])));
    let embedding = one.node("embed", Program::graph(embed)).input(text).output();
    let inputs = (passage, embedding, query, best, better);
    let cosine = one.task("score", inputs, async |(passage, embedding, query, best, better), _| {
        let pairs = embedding.as_slice::<f32>()?.iter().zip(query.as_slice::<f32>()?);
        let (cosine, mut best) = (pairs.map(|(a, b)| a * b).sum::<f32>(), best.lock().await);
        if cosine > *best {
            *best = cosine;
            better.emit(Match { cosine, passage }).await?;
        }
        Ok(cosine)
    });

    let mut graph = Graph::builder("passages");
    let (text, document) =
        (graph.input("query", Spec::bytes()), graph.input_value::<String>("document"));
    let matches = graph.channel::<Match>("matches");
    // Both graphs load the model, and the device keeps one copy of its weights.
    let wanted = graph.node("embed", Program::graph(embed)).input(text).output();
    let cut = graph.blocking("cut", document, |document: String, _| Ok(passages(&document)));
    let none_yet = graph.task("best", (), async |(), _| Ok(Best::new(f32::MIN.into())));
    let cosines = graph
        .map("score", &one.build()?)
        .each(passage, cut)
        .share(query, wanted)
        .share(best, none_yet)
        .forward(better, matches)
        .collect(cosine);
    graph.output("cosines", cosines);
    graph.build()
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = search(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn search(args: Args) -> anyhow::Result<()> {
    let file = args.file.display();
    let document =
        std::fs::read_to_string(&args.file).with_context(|| format!("cannot read {file}"))?;
    let batching = Batching::new(16).pad(["sequence_length"], 96);
    let embed =
        MiniLm::find(args.model.as_deref()).await?.graph_with(|encoder| encoder.batch(batching))?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let plan = executor.load(&best_passages(&embed)?).await?;

    let request = Request::new().input("query", [args.query.as_str()]).value("document", document);
    let mut matches = plan.run_streaming::<Match>(request, "matches");
    while let Some(found) = matches.next().await {
        let Match { cosine, passage } = found?;
        writeln!(std::io::stdout(), "{cosine:.3}  {passage}\n")?;
    }
    let cosines: Vec<f32> = matches.finish().await?.take("cosines")?;
    ensure!(!cosines.is_empty(), "{file} has no text");
    writeln!(std::io::stdout(), "The last is the best of {} passages.", cosines.len())?;
    executor.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn each_match_beats_the_one_before_and_the_last_is_the_best() -> anyhow::Result<()> {
    use futures::TryStreamExt;

    // A text's one number is how often it says "run".
    let mut embed = Graph::builder("embed");
    let text = embed.input("text", Spec::bytes());
    let count = embed.task("count", text, async |text: Tensor, _| {
        Ok(Tensor::from([text.strings()?[0].matches("run").count() as f32]))
    });
    embed.output("embedding", count);
    let plan = Executor::builder().build()?.load(&best_passages(&embed.build()?)?).await?;

    let document =
        ["word ".repeat(500), "run ".repeat(10), "word ".repeat(2500), "run".into()].concat();
    let request = Request::new().input("query", ["run"]).value("document", document);
    let mut stream = plan.run_streaming::<Match>(request, "matches");
    let matches: Vec<_> = stream.by_ref().try_collect().await?;
    assert!(matches.windows(2).all(|pair| pair[0].cosine < pair[1].cosine), "{matches:?}");
    assert_eq!(matches.last().map(|best| best.cosine), Some(10.0));
    let cosines: Vec<f32> = stream.finish().await?.take("cosines")?;
    assert_eq!((cosines.len(), cosines.last()), (100, Some(&1.0)));
    assert_eq!([passages(" \n").len(), passages("one").len()], [0, 1]);
    Ok(())
}
