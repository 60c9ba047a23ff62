//! The server's routes.

use axum::body::{Body, to_bytes};
use axum::http::Request;
use fanin::{Executor, Graph, Spec};
use fanin_api::Api;
use fanin_models::Pretrained;
use fanin_models::test::{TinyDecoder, TinyModel};
use fanin_oip::Server;
use fanin_onnx::Embedded;
use tower::ServiceExt;

use crate::driver::{fuzz, runtime};
use crate::samples;

const GRPC_METHODS: [&str; 5] =
    ["ModelInfer", "ModelStreamInfer", "ModelConfig", "ModelStatistics", "RepositoryModelLoad"];

#[test]
fn protocol_bodies() {
    let (mut graph, runtime) = (Graph::builder("echo"), runtime());
    let x = graph.input("x", Spec::any());
    graph.output("y", x);
    let plan = runtime.block_on(Executor::builder().build().unwrap().load(&graph.build().unwrap()));
    let server = Server::builder().model("echo", plan.unwrap()).build().unwrap();
    let router = server.router::<()>();
    let send = async |case: &[u8]| {
        if !case.starts_with(b"{") {
            let framed = [&[0][..], &(case.len() as u32).to_be_bytes(), case].concat();
            let mut messages = String::new();
            for method in GRPC_METHODS {
                let request = Request::post(format!("/inference.GRPCInferenceService/{method}"));
                let response = server.grpc().oneshot(request.body(Body::from(framed.clone()))?);
                let (head, body) = response.await?.into_parts();
                to_bytes(Body::new(body), usize::MAX).await?;
                messages += head.headers.get("grpc-message").map_or(Ok("ok"), |it| it.to_str())?;
            }
            return Ok(messages.replace("%22", "\""));
        }
        // Binary data follows a bar.
        let json_length = case.iter().position(|&byte| byte == b'|').unwrap_or(case.len());
        let body = [&case[..json_length], case.get(json_length + 1..).unwrap_or_default()].concat();
        let request = Request::post("/v2/models/echo/infer")
            .header("inference-header-content-length", json_length);
        let response = router.clone().oneshot(request.body(Body::from(body))?).await?;
        assert_ne!(response.status(), 500);
        let body = to_bytes(response.into_body(), usize::MAX).await?;
        anyhow::Ok(
            serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default()["error"]
                .as_str()
                .unwrap_or("ok")
                .into(),
        )
    };
    fuzz(3000, samples::requests(), |case| runtime.block_on(send(case)).unwrap());
}

/// A case is a path, a `traceparent` and a body, with a space after each of the first two.
#[test]
fn api_requests() {
    let (root, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let folder = |name| root.path().join(name);
    let classifier = TinyModel::new("BertForSequenceClassification");
    let folders = [
        samples::sentence_model(folder("e")),
        samples::image_model(folder("i")),
        TinyDecoder::new("Llama").write(folder("g")).unwrap(),
        classifier.write(folder("r")).unwrap(),
        classifier.labels(["bad", "good"]).write(folder("c")).unwrap(),
        TinyModel::new("BertForTokenClassification")
            .labels(["O", "B-X"])
            .write(folder("n"))
            .unwrap(),
    ];
    let executor = Executor::builder().device("onnx", Embedded::new().threads(1)).build().unwrap();
    let load = async |folder| Pretrained::new(folder).read().await?.load(&executor).await;
    let models = folders.map(|folder| runtime.block_on(load(folder)).unwrap());
    let router = Api::new(Server::builder(), models).unwrap().router::<()>();
    let send = async |case: &[u8]| {
        let mut parts = case.splitn(3, |&byte| byte == b' ');
        let [path, parent, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let request = Request::post(path).header("traceparent", parent);
        let Ok(request) = request.body(Body::from(body.to_vec())) else {
            return (400, "not HTTP".into());
        };
        let (head, body) = router.clone().oneshot(request).await.unwrap().into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let text = String::from_utf8(body.into()).unwrap();
        assert!(head.status != 500 && !text.contains("server_error"), "{text}");
        // The keys are the same in each error, and what is quoted is left out of an outcome's kind.
        let error = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
        let message = ["/error/message", "/error", "/message"]
            .iter()
            .find_map(|at| error.pointer(at)?.as_str());
        (head.status.as_u16(), message.unwrap_or("ok").to_owned())
    };
    let samples = samples::api_requests();
    for sample in &samples {
        assert_eq!(runtime.block_on(send(sample)), (200, "ok".into()), "{}", sample.escape_ascii());
    }
    fuzz(1500, samples, |case| runtime.block_on(send(case)).1);
}
