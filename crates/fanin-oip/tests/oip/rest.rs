//! The REST routes.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use fanin::{Error, ErrorKind, Tensor};
use fanin_oip::Server;
use http::Request;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::support::*;

pub const INFER: &str = "/v2/models/echo/infer";

pub async fn send(
    rig: &Rig,
    request: http::request::Builder,
    body: impl Into<Body>,
) -> (u16, Vec<u8>) {
    let routes = rig.server.router().merge(rig.server.metrics_router());
    let response = routes.oneshot(request.body(body.into()).unwrap()).await.unwrap();
    (response.status().as_u16(), to_bytes(response.into_body(), usize::MAX).await.unwrap().into())
}

pub async fn get(rig: &Rig, path: &str) -> (u16, String) {
    let (status, body) = send(rig, Request::get(path), ()).await;
    (status, String::from_utf8(body).unwrap())
}

pub async fn post(rig: &Rig, body: impl ToString) -> (u16, Value) {
    let (status, body) = send(rig, Request::post(INFER), body.to_string()).await;
    (status, serde_json::from_slice(&body).unwrap())
}

pub fn asking(datatype: &str, shape: Value, data: Value) -> Value {
    json!({"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]})
}

#[tokio::test]
async fn every_type_comes_back_exactly_with_the_requests_id() {
    let rig = Rig::new().await;
    for (datatype, data) in [
        ("BOOL", json!([true, false])),
        ("UINT64", json!([u64::MAX, 0])),
        ("INT64", json!([i64::MIN, (1_i64 << 53) + 1])),
        ("INT8", json!([-128, 127])),
        ("FP16", json!([0.5, "-Infinity"])),
        ("FP32", json!([0.1, "NaN"])),
        ("FP64", json!([0.300_000_000_000_000_04, 5e-324])),
        ("BYTES", json!(["\"é\n", "NaN"])),
    ] {
        let mut request = asking(datatype, json!([2, 1]), json!([[data[0]], [data[1]]]));
        request["id"] = "\"7\"".into();
        let outputs = json!([{"name": "y", "datatype": datatype, "shape": [2, 1], "data": data}]);
        let answer =
            json!({"model_name": "echo", "model_version": "1", "id": "\"7\"", "outputs": outputs});
        assert_eq!(post(&rig, request).await, (200, answer));
    }
}

#[tokio::test]
async fn bad_json_is_a_400_that_says_why() {
    let rig = Rig::new().await;
    let deep = asking("FP32", json!([1]), json!("deep")).to_string();
    for (body, cause) in [
        (asking("UINT8", json!([1]), json!([256])), "expected an element of UINT8"),
        (asking("INT64", json!([1]), json!([1.5])), "expected an element of INT64"),
        (asking("INT64", json!([1]), json!([1e17])), "expected an element of INT64"),
        (asking("FP32", json!([1]), json!([1e300])), "expected an element of FP32"),
        (asking("FP32", json!([1]), json!([null])), "expected an element of FP32"),
        (asking("FP32", json!([2]), json!([1])), "needs 2 elements, and it has 1"),
        (asking("FP32", json!([2, 2]), json!([[1], [2, 3, 4]])), "neither flat nor nested"),
        (asking("FP32", json!([2, 2]), json!([1, 2, [3, 4]])), "neither flat nor nested"),
        (asking("FP32", json!([-1]), json!([])), "negative"),
        (asking("FP32", json!(vec![1; 65]), json!([1])), "a list of at most 64"),
        (json!({"input": []}), "missing field `inputs`"),
    ]
    .map(|(body, cause)| (body.to_string(), cause))
    .into_iter()
    .chain([(
        deep.replace("\"deep\"", &("[".repeat(100_000) + &"]".repeat(100_000))),
        "neither flat",
    )]) {
        let (status, answer) = post(&rig, body).await;
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(cause), "{answer}");
    }
    let mut shared = asking("FP32", json!([1]), json!([1]));
    shared["outputs"] =
        json!([{"name": "y", "parameters": {"shared_memory_region": "/dev/shm/x"}}]);
    assert_eq!(post(&rig, shared).await.0, 501);
    assert_eq!(get(&rig, "/v2/models/echo/explain").await.0, 501);
    assert_eq!(post(&rig, asking("FP32", json!([0, 1_u64 << 40]), json!([]))).await.0, 413);
}

#[tokio::test]
async fn binary_tensors_follow_the_json_and_an_outputs_own_wish_wins() {
    let rig = Rig::new().await;
    let ask = async |outputs: Value, bytes: &[u8]| {
        let input = json!({"name": "x", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 5}});
        let head = json!({"parameters": {"binary_data_output": true}, "inputs": [input], "outputs": outputs}).to_string();
        let request = Request::post(INFER).header("Inference-Header-Content-Length", head.len());
        let (status, body) = send(&rig, request, [head.as_bytes(), bytes].concat()).await;
        (status, String::from_utf8_lossy(&body).into_owned())
    };
    let as_json = || json!([{"name": "y", "parameters": {"binary_data": false}}]);
    for (outputs, bytes, status, text) in [
        (Value::Null, &b"\x01\0\0\0a"[..], 200, "{\"binary_data_size\":5}}]}\x01\0\0\0a"),
        (as_json(), b"\x01\0\0\0a", 200, r#""data":["a"]"#),
        (as_json(), b"\x01\0\0\0\xff", 400, "ask for it as binary"),
        (Value::Null, b"\x01\0\0\0", 400, "ends before its binary data"),
        (Value::Null, b"\x01\0\0\0ab", 400, "1 bytes of the body belong to no input"),
    ] {
        let answer = ask(outputs, bytes).await;
        assert!(answer.0 == status && answer.1.contains(text), "{answer:?}");
    }
}

#[tokio::test]
async fn a_body_without_json_is_the_only_input_and_metadata_gives_its_form() {
    let mut graph = fanin::Graph::builder("pairs");
    let pairs = graph.input("pairs", fanin::Spec::of(fanin::DType::U16).dim("n").dim(2));
    graph.output("same", pairs);
    let plan = fanin::Executor::builder().build().unwrap().load(&graph.build().unwrap()).await;
    let rig = Rig::with(Server::builder().model("pairs", plan.unwrap())).await;
    let request =
        Request::post("/v2/models/pairs/infer").header("Inference-Header-Content-Length", 0);
    let answer = String::from_utf8(send(&rig, request, "abcdefgh").await.1).unwrap();
    assert!(answer.contains(r#""shape":[2,2]"#) && answer.ends_with("}abcdefgh"), "{answer}");
    let input = r#""inputs":[{"name":"pairs","datatype":"UINT16","shape":[-1,2]}]"#;
    assert!(get(&rig, "/v2/models/pairs/versions/1").await.1.contains(input));
    assert_eq!(get(&rig, "/v2/models/pairs/versions/2").await.0, 404);
}

#[tokio::test(start_paused = true)]
async fn errors_have_the_statuses_that_clients_expect_and_show_in_the_metrics() {
    let (rig, mut request) = (Rig::new().await, asking("FP32", json!([]), json!([1])));
    for (kind, status) in [
        (ErrorKind::InvalidInput, 400),
        (ErrorKind::KernelFailed, 500),
        (ErrorKind::Overloaded, 503),
    ] {
        rig.mock.node("inner").reply(move |_| Err::<Tensor, _>(Error::new(kind, "no").into()));
        assert_eq!(post(&rig, &request).await.0, status);
    }
    rig.mock.node("inner").delay(Duration::from_secs(1));
    request["parameters"] = json!({"timeout": 999_000, "priority": 1});
    assert_eq!(post(&rig, &request).await.0, 504);
    let expired = r#"fanin_runs_total{executor="echo",plan="test",outcome="deadline_exceeded"} 1"#;
    assert!(get(&rig, "/metrics").await.1.contains(expired));
}

#[tokio::test]
async fn readiness_is_false_without_a_healthy_device_or_while_draining() {
    let rig = Rig::new().await;
    let probe = async || {
        let paths = ["/v2/health/live", "/v2/health/ready", "/v2/models/echo/ready"];
        futures::future::join_all(paths.map(async |path| get(&rig, path).await.0)).await
    };
    assert_eq!(probe().await, [200, 200, 200]);
    rig.mock.fail("gone");
    assert_eq!(probe().await, [200, 503, 503]);
    rig.mock.recover();
    rig.server.drain().await;
    assert_eq!(probe().await, [200, 503, 503]);
    assert_eq!(post(&rig, asking("FP32", json!([]), json!([1]))).await.0, 503);
}

#[tokio::test]
async fn a_token_guards_everything_but_health() {
    let rig = Rig::with(Server::builder().bearer_token("sesame")).await;
    for path in ["/v2", "/metrics", "/v2/models/echo", "/v2/models/echo/ready", "/v2/models/absent"]
    {
        for (header, is_right) in
            [("bearer sesame", true), ("Bearer sesam", false), ("sesame", false)]
        {
            let status = send(&rig, Request::get(path).header("authorization", header), ()).await.0;
            assert_eq!(status != 401, is_right, "{path} with {header}");
        }
    }
    assert_eq!((post(&rig, "").await.0, get(&rig, "/v2/health/ready").await.0), (401, 200));
}

#[tokio::test]
async fn an_application_keeps_its_own_metrics_route() {
    let server = Rig::new().await.server;
    let own = axum::Router::new().route("/metrics", axum::routing::get(async || "own"));
    let request = Request::get("/metrics").body(String::new()).unwrap();
    let response = own.merge(server.router()).oneshot(request).await.unwrap();
    assert_eq!(axum::body::to_bytes(response.into_body(), 3).await.unwrap(), "own");
}

#[tokio::test]
async fn a_header_names_the_tenant_and_an_answer_tells_of_optional_nodes_that_have_failed() {
    let mut rig = Rig::new().await;
    let optional = graph(fanin::Program::new("anything", ()), |node| node.on("mock").optional());
    rig.server = Server::builder()
        .model("echo", rig.executor.load(&optional).await.unwrap())
        .build()
        .unwrap();
    rig.mock
        .node("inner")
        .reply(|call| Err::<(), _>(anyhow::anyhow!("not for {:?}", call.tenant())));
    let body = || asking("FP32", json!([1]), json!([1.0])).to_string();

    let (status, answer) =
        send(&rig, Request::post(INFER).header("Fanin-Tenant", "acme"), body()).await;
    let answer: Value = serde_json::from_slice(&answer).unwrap();
    assert_eq!((status, &answer["outputs"]), (200, &json!([])));
    assert_eq!(answer["parameters"], json!({"failures": r#"node "inner": not for Some("acme")"#}));
    for wrong in [String::new(), "a".repeat(257)] {
        assert_eq!(
            send(&rig, Request::post(INFER).header("fanin-tenant", wrong), body()).await.0,
            400
        );
    }
}
