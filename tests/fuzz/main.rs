//! Damaged input for the parsers that fanin has written, which must answer or refuse, and never panic, hang
//! or allocate what a few bytes claim. `cargo test` tries a few thousand cases; for ten minutes of one:
//!
//!     FUZZ_SECONDS=600 FUZZ_SEED=1 cargo test --test fuzz -- --nocapture onnx_files

mod mutate;
mod samples;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::http::Request;
use fanin::{Executor, Graph, Spec};
use fanin_oip::Server;
use fanin_onnx::{Model, Strategy};
use fanin_pipeline::Pipeline;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;

const SHORT_FORM: u64 = 3000;

/// `parse` describes its outcome. A case with a new kind of outcome has reached new code, and joins the samples.
fn fuzz(mut samples: Vec<Vec<u8>>, mut parse: impl FnMut(&[u8]) -> String) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse().expect("a number"));
    let (limit, start) = (setting("FUZZ_SECONDS").map(Duration::from_secs), Instant::now());
    let (mut random, mut kinds, mut cases) =
        (StdRng::seed_from_u64(setting("FUZZ_SEED").unwrap_or(0)), HashSet::new(), 0);
    let whole = samples.len();
    while limit.map_or(cases < SHORT_FORM, |limit| start.elapsed() < limit) {
        let from = if random.random() { &samples[..whole] } else { &samples };
        let (sample, other) =
            (from.choose(&mut random).unwrap().clone(), samples.choose(&mut random).unwrap());
        let case = mutate::mutate(sample, other, &mut random);
        let outcome = catch_unwind(AssertUnwindSafe(|| parse(&case)));
        let outcome = outcome.ok().filter(|outcome| !outcome.contains("panicked"));
        let outcome =
            outcome.unwrap_or_else(|| panic!("case {cases}: b\"{}\"", case.escape_ascii()));
        let unquoted = outcome.split(['"', '`']).step_by(2).flat_map(str::chars);
        if kinds.insert(unquoted.filter(char::is_ascii_lowercase).take(80).collect::<String>()) {
            samples.push(case);
        }
        cases += 1;
    }
    println!("{cases} cases with {} kinds of outcome", kinds.len());
    assert!(kinds.len() > 20, "the cases hardly get past the first check: {kinds:?}");
}

fn describe<T>(result: anyhow::Result<T>) -> String {
    result.map_or_else(|error| format!("{error:#}"), |_| "ok".into())
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn pipeline_files() {
    let (folder, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let path = folder.path().join("p.toml");
    std::fs::write(folder.path().join("m.onnx"), samples::dense().to_bytes()).unwrap();
    fuzz(samples::PIPELINES.map(Vec::from).into(), |case| {
        // A download would leave the machine.
        let case: Vec<_> =
            case.iter().map(|&byte| if b":\\".contains(&byte) { b'_' } else { byte }).collect();
        std::fs::write(&path, case).unwrap();
        describe(
            runtime
                .block_on(Pipeline::read(&path))
                .map(|pipeline| pipeline.graph().outline().svg()),
        )
    });
}

#[test]
fn onnx_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    std::fs::write(folder.path().join("w.data"), [0; 2048]).unwrap();
    fuzz(samples::models(), |case| {
        std::fs::write(&path, case).unwrap();
        describe(Model::read(&path).and_then(|model| {
            model.with_intermediates()?;
            model.partition(&Strategy::parts(2))?.on(["cpu"]).graph()
        }))
    });
}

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
            let request = Request::post("/inference.GRPCInferenceService/ModelInfer")
                .body(Body::from(framed));
            let response = server.grpc().oneshot(request?).await?;
            return Ok(response
                .headers()
                .get("grpc-message")
                .map_or(Ok("ok"), |it| it.to_str())?
                .replace("%22", "\""));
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
    fuzz(samples::requests(), |case| runtime.block_on(send(case)).unwrap());
}
