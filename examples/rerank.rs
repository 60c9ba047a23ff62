//! Search in two stages behind axum: an embedder finds the likely lines, and a reranker puts them in order. If the
//! reranker would miss the deadline, the embedder's order is the answer.
//!
//! ```sh
//! cargo run --release --example rerank
//! curl localhost:8080/search --json '{"query": "how do I cancel a run?"}'
//! ```

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use clap::Parser;
use fanin::{Executor, Graph, Inputs, Plan, Request};
use fanin_models::{Embedder, Reranker};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

/// A line is a hit if its cosine with the query is at most this far below the best line's.
const MARGIN: f32 = 0.25;
const MOST_HITS: usize = 20;
/// The reranker is given up this long before the deadline.
const TIME_TO_ANSWER: Duration = Duration::from_millis(10);

/// Serve the lines of a text file that best answer a query, at POST /search.
#[derive(Parser)]
struct Args {
    /// A UTF-8 text file, in place of the built-in notes on fanin.
    #[arg(long)]
    file: Option<PathBuf>,
    /// Where to listen.
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// How long a request may take, in milliseconds.
    #[arg(long, default_value_t = 250)]
    timeout_ms: u64,
    /// The model that finds the hits, as hf:OWNER/REPO or a folder.
    #[arg(long, default_value = "hf:sentence-transformers/all-MiniLM-L6-v2")]
    embedder: PathBuf,
    /// The model that orders them.
    #[arg(long, default_value = "hf:cross-encoder/ms-marco-MiniLM-L6-v2")]
    reranker: PathBuf,
}

#[derive(Deserialize)]
struct Question {
    query: String,
}

#[derive(Clone, Debug, Serialize)]
struct Hit {
    text: String,
    cosine: f32,
    /// The reranker's, if it was in time.
    score: Option<f32>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let lines = fanin_search::read_lines(args.file.as_deref())?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let embedder = Embedder::load(&executor, args.embedder).await?;
    let reranker = Reranker::load(&executor, args.reranker).await?;
    let plan = executor.load(&graph(lines, embedder, reranker).await?).await?;

    let listener = TcpListener::bind(args.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    let timeout = Duration::from_millis(args.timeout_ms);
    let handler = async move |Json(Question { query })| {
        search(&plan, query, timeout).await.map(Json).map_err(|error| {
            let status = StatusCode::from_u16(error.http_status()).expect("a valid status");
            (status, error.to_string())
        })
    };
    Ok(axum::serve(listener, Router::new().route("/search", post(handler))).await?)
}

async fn search(plan: &Plan, query: String, timeout: Duration) -> fanin::Result<Vec<Hit>> {
    plan.run(Request::new().value("query", query).timeout(timeout)).await?.take("hits")
}

async fn graph(
    lines: Vec<String>,
    embedder: Embedder,
    reranker: Reranker,
) -> anyhow::Result<Graph> {
    let vectors = embedder.embed(&lines).normalize(true).await?;
    let mut graph = Graph::builder("search");
    let query = graph.input_value::<String>("query");
    let wanted = graph.task("embed", query, async move |query: String, call| {
        Ok(embedder.embed([query]).normalize(true).within(&call).await?.concat())
    });
    let likely = graph.blocking("retrieve", wanted, move |wanted: Vec<f32>, _| {
        let cosines =
            vectors.iter().map(|vector| vector.iter().zip(&wanted).map(|(a, b)| a * b).sum());
        let mut all: Vec<(f32, _)> = cosines.zip(&lines).collect();
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let close =
            all.iter().take(MOST_HITS).take_while(|(cosine, _)| *cosine >= all[0].0 - MARGIN);
        Ok(close
            .map(|&(cosine, text)| Hit { text: text.clone(), cosine, score: None })
            .collect::<Vec<_>>())
    });
    let inputs = (query, likely).with(|node| node.give_up_before(TIME_TO_ANSWER));
    let ranked =
        graph.task("rerank", inputs, async move |(query, hits): (String, Vec<Hit>), call| {
            let ranking =
                reranker.rerank(query, hits.iter().map(|hit| &hit.text)).within(&call).await?;
            Ok(ranking
                .iter()
                .map(|it| Hit { score: Some(it.score), ..hits[it.index].clone() })
                .collect::<Vec<_>>())
        });
    let hits = graph.first_present("best", [ranked, likely]);
    graph.output("hits", hits);
    Ok(graph.build()?)
}

#[tokio::test(start_paused = true)]
async fn hits_are_reranked_in_time_or_keep_the_embedders_order() -> anyhow::Result<()> {
    use fanin::test::MockDevice;
    use fanin::{Call, Tensor};
    use fanin_models::Pretrained;
    use fanin_models::test::TinyModel;

    fn lengths(call: &Call) -> anyhow::Result<Vec<f32>> {
        let (mask, [_, length]) = (call.input(1)?.as_slice::<i64>()?, call.input(1)?.dims()?);
        Ok(mask.chunks(length).map(|row| row.iter().sum::<i64>() as f32).collect())
    }
    // The embedder finds lines of the query's length, and the reranker prefers long ones.
    let (embedding, ranking, folder) =
        (MockDevice::new().slots(1), MockDevice::new().slots(1), tempfile::tempdir()?);
    embedding.node("model").reply(|call: &mut Call| {
        let vectors = lengths(call)?
            .into_iter()
            .flat_map(|it| [(it / 4.0).sin(), (it / 4.0).cos()].repeat(4));
        Ok(Tensor::new([call.input(0)?.shape()[0], 8], vectors.collect())?)
    });
    ranking
        .node("model")
        .delay(Duration::from_millis(100))
        .reply(|call: &mut Call| Ok(Tensor::new([call.input(0)?.shape()[0], 1], lengths(call)?)?));
    let executor = Executor::builder()
        .use_spawn_blocking(true)
        .device("embed", embedding)
        .device("rank", ranking)
        .build()?;
    let tiny = |class, device| {
        TinyModel::new(class)
            .write(folder.path().join(device))
            .map(|it| Pretrained::new(it).on(device))
    };
    let embedder = Embedder::load(&executor, tiny("BertModel", "embed")?).await?;
    let reranker =
        Reranker::load(&executor, tiny("BertForSequenceClassification", "rank")?).await?;
    let lines = ["owl", "cats", "hippopotamus"].map(String::from).into();
    let plan = executor.load(&graph(lines, embedder, reranker).await?).await?;

    for (milliseconds, expected, is_reranked) in
        [(250, ["cats", "owl"], true), (50, ["owl", "cats"], false)]
    {
        let hits = search(&plan, "dog".into(), Duration::from_millis(milliseconds)).await?;
        assert_eq!(hits.iter().map(|hit| &hit.text).collect::<Vec<_>>(), expected);
        assert_eq!(hits[0].score.is_some(), is_reranked);
    }
    Ok(())
}
