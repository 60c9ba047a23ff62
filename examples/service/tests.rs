//! The server over a real socket, with a device at a gate in place of the engine.

use fanin::test::{Gate, MockDevice};
use fanin::{Call, CancellationToken, Tensor};
use fanin_models::Pretrained;
use fanin_models::test::TinyModel;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::*;

const LONG: Duration = Duration::from_secs(600);
const HELLO: &str = r#"{"texts": ["hello", "hi"]}"#;

/// A server with room for one run and no queue.
struct Server {
    address: SocketAddr,
    gate: Gate,
    executor: Executor,
    stop: CancellationToken,
    serving: JoinHandle<anyhow::Result<()>>,
}

impl Server {
    async fn start(timeout: Duration) -> Self {
        let (mock, folder) = (MockDevice::new().slots(1), tempfile::tempdir().unwrap());
        // Each number of a vector is its text's count of tokens.
        mock.node("model").reply(|call: &mut Call| {
            let (mask, [rows, length]) =
                (call.input(1)?.as_slice::<i64>()?, call.input(1)?.dims()?);
            let counts = mask.chunks(length).flat_map(|row| [row.iter().sum::<i64>() as f32; 8]);
            Ok(Tensor::new([rows, 8], counts.collect())?)
        });
        let gate = mock.node("model").gate();
        let executor =
            Executor::builder().device("onnx", mock).limits(Limits::new().running(1).queued(0));
        let executor = executor.build().unwrap();
        let model = Pretrained::new(TinyModel::new("BertModel").write(folder.path()).unwrap());
        let app = App {
            embedder: Embedder::load(&executor, model.dimensions(1)).await.unwrap(),
            timeout,
        };

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, stop) = (listener.local_addr().unwrap(), CancellationToken::new());
        let (stopped, own) = (stop.clone().cancelled_owned(), executor.clone());
        let serving = tokio::spawn(async move { serve(listener, &own, app, stopped).await });
        Self { address, gate, executor, stop, serving }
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
    assert_reply(first, 200, r#"{"embeddings":[[7.0],[4.0]]}"#).await;
    server.serving.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_run() {
    let server = Server::start(LONG).await;
    let client = server.send(HELLO).await;
    server.gate.reached(1).await;
    assert_eq!(server.executor.devices()[0].outstanding, 1);
    drop(client);
    // It would wait for a run that is still at the gate.
    server.executor.shutdown().await;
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
