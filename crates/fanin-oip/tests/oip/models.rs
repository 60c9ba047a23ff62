//! Models that come and go, and what the server tells about them.

use fanin::{Graph, Plan, Spec, async_trait};
use fanin_oip::{Repository, Server};
use http::Request;
use serde_json::{Value, json};

use crate::rest::{INFER, asking, get, post, send};
use crate::support::*;

/// From `other` to `z`.
async fn other_plan(executor: &fanin::Executor) -> Plan {
    let mut graph = Graph::builder("other");
    let input = graph.input("other", Spec::f32().dim("n").dim(2));
    graph.output("z", input);
    executor.load(&graph.build().unwrap()).await.unwrap()
}

async fn get_json(rig: &Rig, path: &str) -> Value {
    serde_json::from_str(&get(rig, path).await.1).unwrap()
}

async fn index(rig: &Rig) -> Value {
    serde_json::from_slice(&send(rig, Request::post("/v2/repository/index"), ()).await.1).unwrap()
}

#[tokio::test]
async fn an_accepted_request_finishes_on_its_version_when_the_inputs_change() {
    let rig = Rig::new().await;
    let (gate, request) = (rig.mock.node("inner").gate(), asking("INT8", json!([1]), json!([5])));
    let swap = async {
        until(|| rig.mock.calls().len() == 1).await;
        rig.server.insert("echo", other_plan(&rig.executor).await).unwrap();
        gate.open();
    };
    let ((status, answer), ()) = tokio::join!(post(&rig, &request), swap);
    assert_eq!(
        (status, &answer["model_version"], &answer["outputs"][0]["data"]),
        (200, &json!("1"), &json!([5]))
    );
    assert_eq!(post(&rig, &request).await.0, 400);
    assert_eq!(get_json(&rig, "/v2/models/echo/versions/2").await["inputs"][0]["name"], "other");

    rig.server.note_failed_load("echo", "a \"bad\" file");
    assert_eq!(
        index(&rig).await,
        json!([{"name": "echo", "version": "2", "state": "READY", "reason": "a \"bad\" file"}])
    );
    let metrics = get(&rig, "/metrics").await.1;
    for line in
        [r#"loads_total{model="echo",outcome="ok"} 2"#, r#"{model="echo",outcome="failed"} 1"#]
    {
        assert!(metrics.contains(line), "{metrics}");
    }
    rig.server.remove("echo");
    assert_eq!((post(&rig, &request).await.0, index(&rig).await), (404, json!([])));
    rig.server.insert("echo", other_plan(&rig.executor).await).unwrap();
    assert_eq!(index(&rig).await[0]["version"], "3");
}

#[tokio::test]
async fn a_name_may_have_a_slash_or_be_a_word_of_the_protocol() {
    let rig = Rig::new().await;
    for name in ["owner/repo", "owner/config", "stats", "ready"] {
        rig.server.insert(name, other_plan(&rig.executor).await).unwrap();
        for (rest, key) in [
            ("", "versions"),
            ("/versions/1", "versions"),
            ("/ready", "ready"),
            ("/versions/1/config", "input"),
        ] {
            let answer = get_json(&rig, &format!("/v2/models/{name}{rest}")).await;
            assert!(answer["name"] == name && !answer[key].is_null(), "{name}{rest}: {answer}");
        }
    }
    for (path, status) in [
        ("owner/none", 404),
        ("none/ready", 404),
        ("echo/versions/9", 404),
        ("echo/trace/setting", 501),
        ("echo/infer", 405),
    ] {
        assert_eq!(get(&rig, &format!("/v2/models/{path}")).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn statistics_count_successes_and_failures() {
    let rig = Rig::new().await;
    assert_eq!(post(&rig, asking("INT8", json!([1]), json!([5]))).await.0, 200);
    assert_eq!(post(&rig, json!({"inputs": []})).await.0, 400);
    let all = get_json(&rig, "/v2/models/stats").await;
    assert_eq!(all, get_json(&rig, "/v2/models/echo/stats").await);
    let counts = ["success", "fail"]
        .map(|it| all["model_stats"][0]["inference_stats"][it]["count"].as_u64());
    assert_eq!(
        (counts, all["model_stats"][0]["execution_count"].as_u64()),
        ([Some(1); 2], Some(1))
    );

    let unmeasured = fanin::Executor::builder().build().unwrap();
    rig.server.insert("quiet", other_plan(&unmeasured).await).unwrap();
    assert_eq!(get(&rig, "/v2/models/quiet/stats").await.0, 501);
    assert!(!get(&rig, "/v2").await.1.contains("statistics"));
}

#[tokio::test]
async fn a_parameter_that_would_change_the_answer_is_refused() {
    let rig = Rig::new().await;
    for (parameters, status) in [
        (json!({"sequence_id": 7}), 501),
        (json!({"sequence_id": "a"}), 501),
        (json!({"sequence_end": true}), 501),
        (json!({"temperature": 0}), 501),
        (
            json!({"sequence_id": 0, "sequence_start": false, "content_type": "np", "stop": null}),
            200,
        ),
    ] {
        let mut request = asking("INT8", json!([1]), json!([5]));
        request["parameters"] = parameters;
        assert_eq!(post(&rig, &request).await.0, status, "{request}");
    }
    assert_eq!((rig.mock.calls().len(), send(&rig, Request::put(INFER), ()).await.0), (1, 405));
}

struct OneModel;

#[async_trait]
impl Repository for OneModel {
    async fn names(&self, _: &Server) -> anyhow::Result<Vec<String>> {
        Ok(vec!["spare".into()])
    }

    async fn load(&self, server: &Server, name: &str) -> anyhow::Result<()> {
        server.insert(name, other_plan(&fanin::Executor::builder().build()?).await)
    }
}

#[tokio::test]
async fn clients_load_and_unload_only_the_repositorys_models_and_only_if_allowed() {
    let control = async |rig: &Rig, path: &str, body: &'static str| {
        send(rig, Request::post(format!("/v2/repository/models/{path}")), body).await.0
    };
    let rig = Rig::with(Server::builder().repository(OneModel)).await;
    assert_eq!(control(&rig, "spare/load", "").await, 501);
    assert_eq!(
        index(&rig).await[1],
        json!({"name": "spare", "version": "", "state": "UNAVAILABLE", "reason": "unloaded"})
    );

    let rig = Rig::with(Server::builder().repository(OneModel).allow_model_control(true)).await;
    for path in ["echo/unload", "..%2Fspare/load", "spare/../spare/load"] {
        assert_eq!(control(&rig, path, "").await, 404, "{path}");
    }
    assert_eq!(control(&rig, "spare/load", r#"{"parameters": {"config": "{}"}}"#).await, 501);
    assert_eq!(control(&rig, "spare/load", "{}").await, 200);
    assert_eq!(rig.server.model_names(), ["echo", "spare"]);
    assert_eq!(
        control(&rig, "spare/unload", r#"{"parameters": {"unload_dependents": false}}"#).await,
        200
    );
    assert_eq!(rig.server.model_names(), ["echo"]);
}
