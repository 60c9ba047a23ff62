//! An embedding endpoint that stays useful under overload.
//!
//! ```sh
//! cargo run --release --example service
//! curl localhost:8080/embed --json '{"texts": ["hello"]}'
//! ```

#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use fanin::{ErrorKind, Executor, Limits};
use fanin_models::Embedder;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

/// Admission counts runs, so the size of one is the handler's to bound.
const MOST_TEXTS: usize = 64;

/// Serve sentence embeddings at POST /embed, and readiness at GET /ready.
#[derive(Parser)]
struct Args {
    /// Where to listen.
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// How long a request may take, in milliseconds.
    #[arg(long, default_value_t = 250)]
    timeout_ms: u64,
    /// The embedder, as hf:OWNER/REPO or a folder.
    #[arg(long, default_value = "hf:sentence-transformers/all-MiniLM-L6-v2")]
    model: PathBuf,
}

#[derive(Clone)]
struct App {
    embedder: Embedder,
    timeout: Duration,
}

#[derive(Deserialize)]
struct Question {
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Answer {
    embeddings: Vec<Vec<f32>>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let executor = Executor::builder()
        .device("onnx", fanin_onnx::Embedded::new())
        .limits(Limits::new().running(256).queued(256))
        .refuse_early(true)
        .build()?;
    let embedder = Embedder::load(&executor, args.model).await?;

    let (address, stop) = (args.listen, stop_signal()?);
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    let app = App { embedder, timeout: Duration::from_millis(args.timeout_ms) };
    serve(listener, &executor, app, stop).await
}

/// After `stop`, answers the requests that it has, and then waits for work whose clients have left.
async fn serve(
    listener: TcpListener,
    executor: &Executor,
    app: App,
    stop: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let routes = Router::new().route("/embed", post(embed)).route("/ready", get(ready));
    axum::serve(listener, routes.with_state(app)).with_graceful_shutdown(stop).await?;
    Ok(executor.shutdown_timeout(Duration::from_secs(10)).await?)
}

/// When the client leaves, axum drops this future, and that cancels the run.
async fn embed(State(app): State<App>, question: Json<Question>) -> Result<Json<Answer>, Failure> {
    let Json(Question { texts }) = question;
    if texts.len() > MOST_TEXTS {
        let message = format!("{} texts are too many: the limit is {MOST_TEXTS}", texts.len());
        return Err(fanin::Error::new(ErrorKind::InvalidInput, message).into());
    }
    let embeddings = app.embedder.embed(texts).timeout(app.timeout).await?;
    Ok(Json(Answer { embeddings: embeddings.into_vec() }))
}

async fn ready(State(app): State<App>) -> Result<(), Failure> {
    Ok(app.embedder.plan().check_ready()?)
}

struct Failure(fanin::Error);

impl From<fanin::Error> for Failure {
    fn from(error: fanin::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = Json(serde_json::json!({ "error": self.0.to_string() }));
        let status = StatusCode::from_u16(self.0.http_status()).expect("a valid status");
        let retry =
            (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (status, retry, body).into_response()
    }
}

/// Ctrl-C, or what a supervisor sends.
fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
