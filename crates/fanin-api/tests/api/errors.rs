use std::sync::Arc;

use axum::http::Request;
use fanin::test::{Gate, MockDevice};
use fanin::{Call, Executor, Limits, Tensor};
use fanin_api::{Listeners, Server, ServerBuilder};
use fanin_models::test::TinyModel;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::support::{Client, Reply, load};

/// The status, and the message from where the route's API has it.
fn refusal(path: &str, Reply { status, body, .. }: Reply) -> (u16, String) {
    let message = match path {
        "/v1/embeddings" => {
            body["error"]["message"].as_str().filter(|_| body["error"]["type"].is_string())
        }
        "/v1/rerank" | "/v2/rerank" => {
            body["message"].as_str().filter(|_| body["detail"] == body["message"])
        }
        _ => body["error"].as_str().filter(|_| body["error_type"].is_string()),
    };
    (status, message.unwrap_or_else(|| panic!("{path}: {body}")).into())
}

#[tokio::test]
async fn bad_input_gets_its_apis_status_and_body() {
    let client = Client::of_all().await;
    for (path, body, status, cause) in [
        (
            "/v1/embeddings",
            json!({ "input": "a", "model": "ada" }),
            404,
            r#"no model "ada"; this route has ["owner/embed"]"#,
        ),
        (
            "/v1/embeddings",
            json!({ "input": "a", "model": "ranker" }),
            400,
            "is `rerank`, and this route is for `embed`",
        ),
        ("/v1/embeddings", json!({}), 400, "missing field `input`"),
        ("/v1/embeddings", json!({ "input": [] }), 400, "empty"),
        ("/v1/embeddings", json!({ "input": [[]] }), 400, "`input` must be"),
        ("/v1/embeddings", json!({ "input": ["a", 1] }), 400, "both token ids and other"),
        ("/v1/embeddings", json!({ "input": ["a", [1]] }), 400, "`input` must be"),
        ("/v1/embeddings", json!({ "input": [[[1]]] }), 400, "nested too deep"),
        ("/v1/embeddings", json!({ "input": [-1] }), 400, "invalid type"),
        ("/v1/embeddings", json!({ "input": [100_000] }), 400, "no token 100000"),
        ("/v1/embeddings", json!({ "input": vec![""; 2049] }), 400, "more than 2048"),
        (
            "/v1/embeddings",
            json!({ "input": "a", "dimensions": 0 }),
            400,
            "from 1 to the model's 8",
        ),
        (
            "/v1/embeddings",
            json!({ "input": "a", "encoding_format": "hex" }),
            400,
            "`float` or `base64`",
        ),
        ("/v2/rerank", json!({ "query": "a", "documents": [] }), 400, "empty"),
        ("/v2/rerank", json!({ "query": "a", "documents": ["b"], "model": "x" }), 404, "no model"),
        ("/v2/rerank", json!({ "query": "a", "documents": ["b"], "top_n": 0 }), 400, "at least 1"),
        (
            "/v1/rerank",
            json!({ "query": "a", "documents": [{ "title": "b" }] }),
            400,
            "missing field `text`",
        ),
        (
            "/v1/rerank",
            json!({ "query": "a", "documents": ["b"], "rank_fields": ["title"] }),
            400,
            "only `text`",
        ),
        ("/embed", json!({ "inputs": [] }), 400, "empty"),
        (
            "/embed",
            json!({ "inputs": "a".repeat(50), "truncate": false }),
            422,
            "52 tokens, and the limit is 40",
        ),
        ("/embed", json!({ "inputs": "a", "prompt_name": "query" }), 422, r#"no prompt "query""#),
        ("/rerank", json!({ "query": 1, "texts": ["a"] }), 422, "expected a string"),
        (
            "/predict",
            json!({ "inputs": "a" }),
            422,
            r#"choose one of the models ["mood", "names", "colours"]"#,
        ),
        (
            "/predict?model=mood",
            json!({ "inputs": [["a"], ["b", "c"]] }),
            422,
            "both single texts and pairs",
        ),
        ("/predict?model=mood", json!({ "inputs": [["a", "b", "c"]] }), 422, "more than 2"),
        ("/predict?model=mood", json!({ "inputs": [[]] }), 400, "empty"),
        (
            "/models/mood",
            json!({ "inputs": "a", "parameters": { "candidate_labels": ["b"] } }),
            422,
            "its own labels",
        ),
        ("/models/colours", json!({ "inputs": "a cat!" }), 422, "base64"),
        ("/models/colours", json!({ "inputs": "AAAA" }), 422, "JPEG or PNG"),
        ("/models/colours/tokenize", json!({ "inputs": "a" }), 422, "is `classify-image`"),
        ("/models/nobody/embed", json!({ "inputs": "a" }), 404, r#"no model "nobody""#),
        ("/models/mood/info", json!({}), 405, "takes no POST"),
    ] {
        let (got, message) = refusal(path, client.post(path, body).await);
        assert!(got == status && message.contains(cause), "{path}: {got} {message}");
    }
    for (path, status) in
        [("/v1/embeddings", 400), ("/v2/rerank", 400), ("/embed", 422), ("/", 422)]
    {
        for body in [&b"{"[..], b"", b"{\"input\": \"\xff\"}", br#"{"input": "\ud800"}"#] {
            assert_eq!(refusal(path, client.send(Request::post(path), body).await).0, status);
        }
        let compressed = Request::post(path).header("content-encoding", "br");
        assert_eq!(refusal(path, client.send(compressed, "{}").await).0, 415);
    }
    let webp =
        client.send(Request::post("/").header("content-type", "image/webp"), "RIFF....WEBP").await;
    assert!(refusal("/", webp).1.contains("WebP is not supported"));
    assert_eq!(
        client.send(Request::post("/embed"), "\u{feff}{\"inputs\": \"a\"}").await.status,
        200
    );
}

/// An embedder at a gate, with room for one run. It reports the tenant of each call that passes.
async fn gated(
    server: ServerBuilder,
) -> (Arc<Client>, Gate, mpsc::UnboundedReceiver<Option<String>>, Executor) {
    let (mock, (seen, tenants)) = (MockDevice::new().slots(1), mpsc::unbounded_channel());
    mock.node("model").reply(move |call: &mut Call| {
        seen.send(call.tenant().map(String::from))?;
        Ok(Tensor::new([1, 8], vec![1.0_f32; 8])?)
    });
    let gate = mock.node("model").gate();
    let executor = Executor::builder()
        .device("mock", mock)
        .limits(Limits::new().running(1).queued(0))
        .build()
        .unwrap();
    let model = load(&executor, "embed", TinyModel::new("BertModel")).await;
    (Client::new(server, [model]).into(), gate, tenants, executor)
}

fn texts() -> Value {
    json!({ "input": "a", "inputs": "a" })
}

#[tokio::test]
async fn overload_says_when_to_retry_and_a_drain_answers_what_was_accepted() {
    let (client, gate, mut tenants, _) = gated(Server::builder()).await;
    let first = tokio::spawn({
        let (client, request) =
            (client.clone(), Request::post("/embed").header("fanin-tenant", "acme"));
        async move { client.send(request, texts().to_string()).await.status }
    });
    gate.reached(1).await;
    for path in ["/embed", "/v1/embeddings"] {
        let reply = client.post(path, texts()).await;
        assert_eq!(reply.headers["retry-after"], "1");
        assert_eq!(refusal(path, reply).0, 429);
    }

    let mut drained = Box::pin(client.api.server().drain());
    assert_eq!(client.post("/embed", texts()).await.body["error_type"], "Unhealthy");
    assert_eq!(client.get("/health").await.status, 503);
    assert!(futures::FutureExt::now_or_never(&mut drained).is_none());
    gate.open();
    drained.await;
    assert_eq!((first.await.unwrap(), tenants.recv().await.unwrap()), (200, Some("acme".into())));
}

#[tokio::test]
async fn the_token_and_the_limits_are_the_servers() {
    let (client, gate, _tenants, _) =
        gated(Server::builder().bearer_token("sesame").max_message_bytes(100)).await;
    gate.open();
    for path in ["/v1/embeddings", "/v2/rerank", "/embed", "/models/embed"] {
        assert_eq!(refusal(path, client.post(path, texts()).await).0, 401);
    }
    for (path, status) in
        [("/v1/models", 401), ("/info", 401), ("/openapi.json", 401), ("/health", 200)]
    {
        assert_eq!(client.get(path).await.status, status, "{path}");
    }
    let request = || Request::post("/embed").header("authorization", "Bearer sesame");
    assert_eq!(client.send(request(), texts().to_string()).await.status, 200);
    assert_eq!(refusal("/embed", client.send(request(), " ".repeat(101)).await).0, 413);
}

#[tokio::test]
async fn on_a_socket_an_unknown_route_gets_json_and_a_client_that_leaves_ends_its_run() {
    let (client, gate, _tenants, executor) = gated(Server::builder()).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        client.api.serve(Listeners::new().http(listener), std::future::pending()).await
    });
    let send = async |line: &str| {
        let (mut stream, body) = (TcpStream::connect(address).await.unwrap(), texts().to_string());
        let request = format!(
            "{line} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    };
    for (line, status, part) in [
        ("GET /nowhere", "404", r#"{"error":"there is no route /nowhere"}"#),
        ("POST /v1/responses", "404", r#""message":"there is no route /v1/responses"#),
        ("GET /embed", "405", r#"{"error":"this route takes no GET"}"#),
    ] {
        let mut reply = String::new();
        send(line).await.read_to_string(&mut reply).await.unwrap();
        assert!(reply[9..].starts_with(status) && reply.contains(part), "{reply}");
    }

    let stream = send("POST /embed").await;
    gate.reached(1).await;
    drop(stream);
    // It would wait for ever for a run that is still at the gate.
    executor.shutdown().await;
}
