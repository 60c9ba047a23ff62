//! The server over a real socket, with a node at a gate in place of the model.

use fanin::test::Gate;
use fanin::{CancellationToken, Graph, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::*;

const LONG: Duration = Duration::from_secs(600);
const HELLO: &str = r#"{"texts": ["hello", "hi"]}"#;

/// A server with room for one run and no queue.
struct Server {
    address: SocketAddr,
    gate: Gate,
    /// The token of each run that reaches the node.
    runs: mpsc::UnboundedReceiver<CancellationToken>,
    stop: CancellationToken,
    serving: JoinHandle<anyhow::Result<()>>,
}

impl Server {
    async fn start(timeout: Duration) -> Self {
        let (gate, (started, runs)) = (Gate::new(), mpsc::unbounded_channel());
        let mut graph = Graph::builder("lengths");
        let (text, held) = (graph.input("text", Spec::bytes().dim("batch")), gate.clone());
        let lengths = graph.task("lengths", text, async move |texts: Tensor, call| {
            started.send(call.cancellation().clone())?;
            held.pass().await;
            let lengths: Vec<_> = texts.strings()?.iter().map(|text| text.len() as f32).collect();
            Ok(Tensor::new([texts.len(), 1], lengths)?)
        });
        graph.output("embedding", lengths);
        let executor = Executor::builder().limits(Limits::new().running(1).queued(0));
        let executor = executor.build().unwrap();
        let app = App { plan: executor.load(&graph.build().unwrap()).await.unwrap(), timeout };

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, stop) = (listener.local_addr().unwrap(), CancellationToken::new());
        let stopped = stop.clone().cancelled_owned();
        let serving = tokio::spawn(async move { serve(listener, &executor, app, stopped).await });
        Self { address, gate, runs, stop, serving }
    }

    async fn send(&self, body: &str) -> TcpStream {
        let mut client = TcpStream::connect(self.address).await.unwrap();
        let request = format!(
            "POST /embed HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        client.write_all(request.as_bytes()).await.unwrap();
        client
    }
}

async fn assert_reply(mut client: TcpStream, status: u16, part: &str) {
    let mut reply = String::new();
    client.read_to_string(&mut reply).await.unwrap();
    assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")) && reply.contains(part), "{reply}");
}

#[tokio::test]
async fn overload_is_a_503_and_shutdown_answers_what_was_accepted() {
    let server = Server::start(LONG).await;
    let first = server.send(HELLO).await;
    server.gate.reached(1).await;
    assert_reply(server.send(HELLO).await, 503, "retry-after: 1").await;

    server.stop.cancel();
    tokio::task::yield_now().await;
    server.gate.open();
    assert_reply(first, 200, r#"{"embeddings":[[5.0],[2.0]]}"#).await;
    server.serving.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_run() {
    let mut server = Server::start(LONG).await;
    let client = server.send(HELLO).await;
    let run = server.runs.recv().await.unwrap();
    assert!(!run.is_cancelled());
    drop(client);
    run.cancelled().await;
}

#[tokio::test]
async fn a_missed_deadline_is_a_504() {
    let server = Server::start(Duration::from_millis(1)).await;
    assert_reply(server.send(HELLO).await, 504, "deadline").await;
}

#[tokio::test]
async fn bad_requests_are_told_why() {
    let server = Server::start(LONG).await;
    assert_reply(server.send(r#"{"text": "hello"}"#).await, 422, "missing field `texts`").await;
    let many = serde_json::json!({ "texts": vec![""; 65] }).to_string();
    assert_reply(server.send(&many).await, 400, "65 texts are too many: the limit is 64").await;
}
