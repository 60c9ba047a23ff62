//! gRPC calls with many messages, and compressed ones.

use std::convert::Infallible;
use std::io::Read;

use axum::body::Body;
use bytes::Bytes;
use fanin::{Graph, Spec, Tensor};
use fanin_oip::Server;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{FutureExt, StreamExt};
use http_body_util::BodyExt;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::rest::{INFER, send};
use crate::support::*;

const STREAM: &str = "/inference.GRPCInferenceService/ModelStreamInfer";

struct Call {
    requests: UnboundedSender<Vec<u8>>,
    responses: tonic::body::Body,
}

impl Call {
    async fn start(rig: &Rig, request: http::request::Builder, first: &[u8]) -> Self {
        let (requests, body) = unbounded();
        // One byte at a time, since frames of HTTP/2 may end anywhere.
        first.iter().for_each(|&byte| requests.unbounded_send(vec![byte]).unwrap());
        let request = request.body(Body::from_stream(body.map(Ok::<_, Infallible>))).unwrap();
        if request.uri() != STREAM {
            requests.close_channel();
        }
        Self { requests, responses: rig.server.grpc().oneshot(request).await.unwrap().into_body() }
    }

    /// The next message with its prefix, or the call's status.
    async fn next(&mut self) -> Result<Bytes, Code> {
        let frame = self.responses.frame().await.unwrap().unwrap();
        frame
            .into_data()
            .map_err(|it| Status::from_header_map(it.trailers_ref().unwrap()).unwrap().code())
    }

    async fn expect(&mut self, parts: &[&[u8]]) {
        let message = self.next().await.unwrap();
        let has = |part: &&[u8]| message.windows(part.len()).any(|it| it == *part);
        assert!(parts.iter().all(has), "{message:?}");
    }
}

fn request(model: &str, id: &str, more: &[u8]) -> Vec<u8> {
    framed(
        &[field(1, model), field(3, id), tensor("x", "INT8", 2, &field(2, [7, 9])), more.into()]
            .concat(),
    )
}

fn is_final(is_final: bool) -> Vec<u8> {
    [field(1, "triton_final_response"), field(2, [1 << 3, is_final.into()])].concat()
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(plain, Default::default()).read_to_end(&mut packed).unwrap();
    packed
}

#[tokio::test]
async fn answers_keep_their_order_a_failure_ends_nothing_and_a_drain_ends_the_call_last() {
    let rig = Rig::new().await;
    let (gate, sequence) = (
        rig.mock.node("inner").gate(),
        field(4, [field(1, "sequence_id"), field(2, [2 << 3, 1])].concat()),
    );
    let mut call =
        Call::start(&rig, http::Request::post(STREAM), &request("echo", "first", &[])).await;
    call.requests
        .unbounded_send(
            [request("echo", "second", &sequence), request("echo", "third", &[])].concat(),
        )
        .unwrap();
    while rig.mock.calls().len() < 2 {
        assert!(call.next().now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    let drained = rig.server.drain();
    gate.open();
    call.expect(&[b"first", &field(6, [7, 9]), &is_final(true)]).await;
    call.expect(&[b"second", b"\"sequence_id\" is not supported"]).await;
    call.expect(&[b"third"]).await;
    assert_eq!(call.next().await, Err(Code::Unavailable));
    drained.await;
}

#[tokio::test]
async fn what_a_run_emits_comes_before_its_outputs_and_a_client_that_leaves_cancels_it() {
    let rig = Rig::new().await;
    let mut graph = Graph::builder("spell");
    let (input, items) = (graph.input("x", Spec::any()), graph.channel::<Tensor>("items"));
    let output = graph.task("spell", (input, items), async |(input, items), _| {
        for &number in input.as_slice::<i8>()?.iter().cycle().take(100) {
            items.emit([number].into()).await?;
        }
        Ok(input)
    });
    graph.output("whole", output);
    rig.server.insert("spell", rig.executor.load(&graph.build().unwrap()).await.unwrap()).unwrap();

    let mut call =
        Call::start(&rig, http::Request::post(STREAM), &request("spell", "a", &[])).await;
    for number in [7, 9].repeat(50) {
        call.expect(&[b"items", &field(6, [number]), &is_final(false)]).await;
    }
    call.expect(&[b"whole", &is_final(true)]).await;
    call.requests.unbounded_send(request("spell", "b", &field(6, field(1, "whole")))).unwrap();
    call.expect(&[b"whole", &is_final(true)]).await;
    call.requests.unbounded_send(request("spell", "c", &field(6, field(1, "items")))).unwrap();
    call.expect(&[b"items"]).await;
    drop(call);
    until(|| rig.executor.gauges().is_at_rest()).await;
}

#[tokio::test]
async fn a_stream_ends_well_only_after_a_whole_message() {
    let rig = Rig::new().await;
    for (cut, code) in [(0, Code::Ok), (1, Code::InvalidArgument)] {
        let messages = request("echo", "a", &[]).repeat(300);
        let mut call = Call::start(&rig, http::Request::post(STREAM), &[]).await;
        call.requests.unbounded_send(messages[..messages.len() - cut].into()).unwrap();
        call.requests.close_channel();
        for _ in cut..300 {
            call.expect(&[&field(6, [7, 9])]).await;
        }
        assert_eq!(call.next().await, Err(code));
    }
}

#[tokio::test]
async fn health_needs_no_token_and_a_watch_hears_of_the_drain() {
    let rig = Rig::with(Server::builder().bearer_token("sesame")).await;
    let health = async |method| {
        Call::start(
            &rig,
            http::Request::post(format!("/grpc.health.v1.Health/{method}")),
            &framed(&[]),
        )
        .await
    };
    let [serving, not_serving] = [1, 2].map(|status| Ok(Bytes::from(framed(&[1 << 3, status]))));
    let mut watch = health("Watch").await;
    assert_eq!(
        [watch.next().await, health("Check").await.next().await],
        [serving.clone(), serving]
    );
    rig.server.drain().await;
    assert_eq!(
        [watch.next().await, health("Check").await.next().await],
        [not_serving.clone(), not_serving]
    );
    assert_eq!(watch.next().await, Err(Code::Ok));
}

#[tokio::test]
async fn a_compressed_request_is_read_but_not_past_the_limit() {
    let rig = Rig::with(Server::builder().max_message_bytes(100_000)).await;
    let compressed = |plain: &[u8]| [&[1], &framed(&gzip(plain))[1..]].concat();
    let head = http::Request::post(STREAM).header("grpc-encoding", "gzip");
    let mut call = Call::start(&rig, head, &compressed(&request("echo", "a", &[])[5..])).await;
    let (answer, mut plain) = (call.next().await.unwrap(), Vec::new());
    flate2::read::GzDecoder::new(&answer[5..]).read_to_end(&mut plain).unwrap();
    assert!(answer[0] == 1 && plain.ends_with(&field(6, [7, 9])));
    call.requests.unbounded_send(compressed(&[0; 200_000])).unwrap();
    assert_eq!(call.next().await, Err(Code::ResourceExhausted));

    let json = br#"{"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], "data": [5]}]}"#;
    for (encoding, body, status) in [
        ("gzip", gzip(json), 200),
        ("gzip", gzip(&[b' '; 200_000]), 413),
        ("gzip", json.into(), 400),
        ("br", json.into(), 501),
    ] {
        let head = http::Request::post(INFER).header("content-encoding", encoding);
        let (given, answer) = send(&rig, head.header("accept-encoding", "gzip, br"), body).await;
        assert_eq!((given, answer[0]), (status, b'{'));
    }
}

#[tokio::test]
async fn a_stream_reads_no_further_ahead_than_the_server_has_room_for() {
    let rig = Rig::with(Server::builder().max_message_bytes(2000).max_buffered_bytes(8000)).await;
    let gate = rig.mock.node("inner").gate();
    let mut call = Call::start(&rig, http::Request::post(STREAM), &[]).await;
    call.requests.unbounded_send(request("echo", &"i".repeat(1000), &[]).repeat(50)).unwrap();
    while rig.mock.calls().len() < 4 {
        assert!(call.next().now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    gate.open();
    for _ in 0..50 {
        call.expect(&[&field(6, [7, 9])]).await;
    }
}
