//! `fanin serve`, while its files change.

use std::fs;

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;
use serde_json::{Value, json};

use crate::served::Served;
use crate::support::Folder;

/// Adds `amount` to its input `name`.
fn adding(name: &str, amount: f32) -> ModelBuilder {
    let model =
        ModelBuilder::new().input(name, Spec::f32().dim(1)).weight("amount", [1], &[amount]);
    model.operator("Add", [name, "amount"], "y").output("y", Spec::f32().dim(1))
}

/// The model's answer for zero, or the status.
fn infer(served: &Served, model: &str, input: &str) -> Result<f64, u16> {
    let request =
        json!({"inputs": [{"name": input, "datatype": "FP32", "shape": [1], "data": [0]}]});
    let (status, answer) =
        served.http("POST", &format!("/v2/models/{model}/infer"), &request.to_string());
    serde_json::from_str::<Value>(&answer).unwrap()["outputs"][0]["data"][0].as_f64().ok_or(status)
}

fn with_models() -> Folder {
    let folder = Folder::new();
    fs::create_dir_all(folder.path("models/a")).unwrap();
    folder.save("models/b.onnx", &adding("x", 1.0));
    folder.save("models/a/model.onnx", &adding("x", 2.0));
    fs::write(folder.path("models/.hidden.onnx"), "no model").unwrap();
    folder
}

#[cfg(unix)]
#[test]
fn sighup_swaps_what_has_changed_and_a_broken_file_keeps_the_old_version() {
    let folder = with_models();
    let pipeline = "format = 1\ninputs.x = {}\nnodes.m = { model = 'models/b.onnx', inputs = ['x'] }\noutputs.y = 'm'";
    fs::write(folder.path("around.toml"), pipeline).unwrap();
    let mut served = Served::start(&folder, &["models", "around.toml"]);

    // It is the last to be read, so its message shows that the server has seen to all.
    folder.save("models/b.onnx", &adding("other", 3.0));
    served.signal("HUP");
    assert_eq!(
        [served.message(), served.message()],
        [r#"note: loaded "around""#, r#"note: loaded "b""#]
    );
    assert_eq!([infer(&served, "b", "other"), infer(&served, "around", "x")], [Ok(3.0); 2]);

    fs::write(folder.path("models/a/model.onnx"), "cut short").unwrap();
    served.signal("HUP");
    let message = served.message();
    assert!(
        message.starts_with(r#"error: cannot load "a""#)
            && message.ends_with("the old version stays"),
        "{message}"
    );
    assert_eq!(infer(&served, "a", "x"), Ok(2.0));
    assert!(served.http("GET", "/metrics", "").1.contains(r#"{model="a",outcome="failed"} 1"#));

    fs::remove_dir_all(folder.path("models/a")).unwrap();
    served.signal("HUP");
    assert_eq!((&*served.message(), infer(&served, "a", "x")), (r#"note: removed "a""#, Err(404)));
}

#[test]
fn a_watch_loads_a_new_file_and_tells_of_it_as_json() {
    let folder = with_models();
    let mut served = Served::start(&folder, &["v1=models", "--watch", "--log-format=json"]);
    folder.save("models/.c.onnx", &adding("x", 5.0));
    fs::rename(folder.path("models/.c.onnx"), folder.path("models/c.onnx")).unwrap();
    let log: Value = serde_json::from_str(&served.message()).unwrap();
    assert_eq!((&log["level"], &log["message"]), (&json!("INFO"), &json!(r#"loaded "v1/c""#)));
    assert_eq!(infer(&served, "v1/c", "x"), Ok(5.0));
}

#[test]
fn a_watch_sees_a_file_that_a_model_by_name_did_not_have() {
    let folder = Folder::new();
    fanin_models::test::TinyModel::new("BertModel").write(folder.path("embedder")).unwrap();
    let settings = folder.path("embedder/sentence_bert_config.json");
    assert!(!settings.exists());
    let mut served = Served::start(&folder, &["embedder", "--watch"]);
    fs::write(folder.path("new"), r#"{"max_seq_length": 7}"#).unwrap();
    fs::rename(folder.path("new"), settings).unwrap();
    assert_eq!(served.message(), r#"note: loaded "embedder""#);
    assert!(served.http("GET", "/info", "").1.contains(r#""max_input_length":7"#));
}

#[test]
fn clients_load_and_unload_only_what_the_folder_has() {
    let folder = with_models();
    let served = Served::start(&folder, &["models", "add.onnx", "--allow-model-control"]);
    let control = |path: &str| served.http("POST", &format!("/v2/repository/models/{path}"), "").0;
    assert_eq!(["add/unload", "..%2Fadd/load", "b/unload"].map(control), [404, 404, 200]);
    assert_eq!(
        (infer(&served, "b", "x"), control("b/load"), infer(&served, "b", "x")),
        (Err(404), 200, Ok(1.0))
    );
    fs::write(folder.path("models/c.onnx"), "cut short").unwrap();
    fs::remove_file(folder.path("models/b.onnx")).unwrap();
    assert_eq!(
        (["c/load", "b/unload"].map(control), infer(&served, "b", "x")),
        ([400, 200], Err(404))
    );
    assert_eq!(folder.fanin("serve add.onnx --allow-model-control").0, 2);
}

#[test]
fn a_folder_without_models_is_refused() {
    let folder = Folder::new();
    fs::create_dir(folder.path("empty")).unwrap();
    let (code, _, stderr) = folder.fanin("serve empty --http 0");
    assert!(
        code == 1 && stderr.contains("empty has no config.json, and no model in it"),
        "{stderr}"
    );
}
