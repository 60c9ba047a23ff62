//! What is too large, too many or too slow.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use fanin::{DType, ErrorKind, Retry};
use fanin_oip::Server;
use futures::{StreamExt, stream};
use http::Request;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;
use tower::ServiceExt;

use crate::rest::{INFER, asking, get, post, send};
use crate::support::*;

/// A body of which only `start` ever comes.
fn stalling(start: Vec<u8>) -> Body {
    Body::from_stream(stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending()))
}

#[tokio::test(start_paused = true)]
async fn a_large_request_is_refused_before_it_has_arrived_and_a_slow_one_in_time() {
    let (rig, start) =
        (Rig::with(Server::builder().max_message_bytes(100)).await, tokio::time::Instant::now());
    assert_eq!(send(&rig, Request::post(INFER), stalling(vec![0; 101])).await.0, 413);
    let status =
        crate::grpc::call(&rig, "ModelInfer", stalling(vec![0, 0, 0, 1, 0])).await.unwrap_err();
    assert!(
        status.code() == Code::ResourceExhausted && status.message().contains("256 vs. 100"),
        "{status}"
    );
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_eq!(send(&rig, Request::post(INFER), stalling(vec![0; 10])).await.0, 408);
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn requests_share_a_budget_that_comes_back() {
    let rig = Rig::with(Server::builder().max_message_bytes(100).max_buffered_bytes(150)).await;
    let small = || post(&rig, asking("FP32", json!([1]), json!([1])));
    let (slow, crowded) =
        tokio::join!(biased; send(&rig, Request::post(INFER), stalling(vec![0; 100])), small());
    assert_eq!((slow.0, crowded.0, small().await.0), (408, 503, 200));
}

#[tokio::test]
async fn a_connection_over_the_limit_is_closed_at_once() {
    let listening = Rig::with(Server::builder().max_connections(1)).await.listen().await;
    let mut first = TcpStream::connect(listening.http).await.unwrap();
    assert_eq!(TcpStream::connect(listening.http).await.unwrap().read(&mut [0]).await.unwrap(), 0);
    first.write_all(b"GET /v2/health/live HTTP/1.0\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    first.read_to_string(&mut answer).await.unwrap();
    assert!(answer.ends_with(r#"{"live":true}"#), "{answer}");
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_never_finishes_asking_is_closed() {
    let listening = Rig::new().await.listen().await;
    for (address, start) in [
        (listening.http, "GET /v2 HTTP/1.1\r\n"),
        (listening.grpc, "PRI * HTTP/2"),
        (listening.grpc, ""),
    ] {
        let mut connection = TcpStream::connect(address).await.unwrap();
        connection.write_all(start.as_bytes()).await.unwrap();
        let mut answer = Vec::new();
        _ = connection.read_to_end(&mut answer).await;
        assert!(!answer.starts_with(b"HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn a_rest_client_that_leaves_cancels_its_run() {
    let rig = Rig::new().await;
    let (listening, _shut) = (rig.listen().await, rig.mock.node("inner").gate());
    let body = asking("FP32", json!([1]), json!([1])).to_string();
    let request =
        format!("POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let mut connection = TcpStream::connect(listening.http).await.unwrap();
    connection.write_all(request.as_bytes()).await.unwrap();
    until(|| rig.mock.calls().len() == 1).await;
    drop(connection);
    until(|| rig.executor.gauges().is_at_rest()).await;
    assert_eq!(rig.executor.metrics().plans[0].failed, [(fanin::ErrorKind::Cancelled, 1)]);
}

#[tokio::test(start_paused = true)]
async fn what_has_arrived_buys_no_long_pause() {
    let (rig, start) = (Rig::new().await, tokio::time::Instant::now());
    assert_eq!(send(&rig, Request::post(INFER), stalling(vec![0; 1 << 20])).await.0, 408);
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test]
async fn an_unread_answer_counts_against_the_budget_and_probes_do_not() {
    let rig = Rig::with(Server::builder().max_message_bytes(100).max_buffered_bytes(100)).await;
    let request = asking("FP32", json!([1]), json!([1]));
    let unread =
        rig.server.router().oneshot(Request::post(INFER).body(request.to_string()).unwrap()).await;
    assert_eq!(post(&rig, &request).await.0, 503);
    crate::grpc::call(&rig, "ModelReady", framed(&field(1, "echo"))).await.unwrap();
    drop(unread);
    assert_eq!(post(&rig, &request).await.0, 200);
}

#[tokio::test]
async fn a_call_past_the_memory_budget_is_too_large_and_is_not_tried_again() {
    let rig = Rig::new().await;
    rig.mock.node("inner").reply(|call| Ok(call.alloc_output(0, DType::F32, [1 << 50])?));
    assert_eq!(post(&rig, asking("FP32", json!([1]), json!([1]))).await.0, 413);

    let listening = rig.listen().await;
    let model = fanin_oip::model("echo");
    let plan = connect_with(listening.endpoints(), model, |node| node.retry(Retry::new(3))).await;
    let error = apply(&plan.unwrap(), [1.0_f32]).await.unwrap_err();
    assert_eq!((error.kind(), rig.mock.calls().len()), (ErrorKind::OutOfMemory, 2));
    assert_eq!(get(&rig, "/v2/health/ready").await.0, 200);
}

#[tokio::test]
async fn an_answer_is_encoded_only_if_the_budget_has_room_for_that() {
    let rig = Rig::new().await;
    rig.mock.node("inner").reply(|_| Ok(fanin::Tensor::from(vec![0.0_f32; 1 << 17])));
    let ask = async || post(&rig, asking("FP32", json!([1]), json!([1]))).await.0;
    let budget = rig.executor.memory();
    let weights = budget.hold(budget.limit() - (1 << 20)).unwrap();
    assert_eq!(ask().await, 413);
    drop(weights);
    assert_eq!((ask().await, budget.used()), (200, 0));
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_not_idle_while_its_response_is_being_made() {
    let slow = stream::iter(["first", "last"]).then(async |text| {
        tokio::time::sleep(Duration::from_secs(1000)).await;
        Ok::<_, Infallible>(text)
    });
    let slow = std::sync::Arc::new(std::sync::Mutex::new(Some(Body::from_stream(slow))));
    let route = axum::routing::get(async move || slow.lock().unwrap().take().unwrap());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    std::io::Write::write_all(&mut client, b"GET /slow HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();

    let listeners = fanin_oip::Listeners::new().http(listener);
    let listeners = listeners.routes(axum::Router::new().route("/slow", route));
    let server = Server::builder().build().unwrap();
    server.serve(listeners, tokio::time::sleep(Duration::from_secs(3000))).await;
    let response = std::io::read_to_string(client).unwrap();
    assert!(response.contains("first") && response.contains("last"), "{response}");
}
