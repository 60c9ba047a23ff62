//! The files that come with a model or a tokenizer.

use std::fs;

use fanin::Spec;
use fanin_onnx::Model;
use fanin_onnx::test::ModelBuilder;

use crate::server::{Server, assert_fails, commit, fetch};

const TOKENIZER: &[(&str, &[u8])] = &[("tokenizer.json", b"{}"), ("config.json", b"{ }")];

fn model(first: &str, second: &str) -> Vec<u8> {
    let model = ModelBuilder::new().external_weight("a", 1, first).external_weight("b", 1, second);
    model.operator("Add", ["a", "b"], "y").output("y", Spec::f32()).to_bytes()
}

#[tokio::test]
async fn external_weights_come_with_their_model() {
    let model = model("./model.onnx_data", "more/b");
    let files =
        [("onnx/model.onnx", &*model), ("onnx/model.onnx_data", &[1; 4]), ("onnx/more/b", &[2; 4])];
    let server = Server::with(&files).await;
    let path = server.fetch("onnx/model.onnx").await.unwrap();
    assert_eq!(Model::read(&path).unwrap().weight_bytes(), 8);

    // Weights that are missing from the cache are those of the cached model, not of the latest.
    fs::remove_file(path.with_file_name("model.onnx_data")).unwrap();
    server.push("main", 2, &[("onnx/model.onnx_data", &[9; 4])]);
    server.fetch("onnx/model.onnx").await.unwrap();
    assert_eq!(fs::read(path.with_file_name("model.onnx_data")).unwrap(), [1; 4]);
}

#[tokio::test]
async fn weights_that_are_missing_or_outside_the_folder_are_named() {
    for (location, cause) in [
        ("absent", r#"cannot get its weights in "absent": there is no such file"#),
        ("../a", r#"its weights in "../a" are outside its folder"#),
        ("/a", r#"its weights in "/a" are outside its folder"#),
    ] {
        let server = Server::with(&[("model.onnx", &model(location, location))]).await;
        assert_fails(server.fetch("model.onnx").await, cause);
    }
}

#[cfg(unix)]
#[test]
fn weights_load_from_anywhere_in_the_models_cache_and_from_nowhere_else() {
    let root = tempfile::tempdir().unwrap();
    let snapshot = root.path().join("hub/models--owner--repo/snapshots").join(commit(1));
    let read = |model_blob: &str, weights_blob: &str, location: &str| {
        _ = fs::remove_dir_all(&snapshot);
        fs::create_dir_all(&snapshot).unwrap();
        let model = model(location, location);
        for (name, blob, content) in
            [("model.onnx", model_blob, &*model), ("w", weights_blob, &[0; 4])]
        {
            let blob = root.path().join(blob);
            fs::create_dir_all(blob.parent().unwrap()).unwrap();
            fs::write(&blob, content).unwrap();
            std::os::unix::fs::symlink(blob, snapshot.join(name)).unwrap();
        }
        Model::read(snapshot.join("model.onnx"))
    };
    for model in ["hub/blobs/1f/model", "hub/models--owner--repo/blobs/model"] {
        for weights in ["hub/blobs/e7/weights", "hub/models--owner--repo/blobs/weights"] {
            assert_eq!(read(model, weights, "w").unwrap().weight_bytes(), 8);
        }
        for (weights, location) in [
            ("token", "w"),
            ("hub/version.txt", "w"),
            ("other/blobs/e7/weights", "w"),
            ("hub/blobs/e7/weights", "../../../blobs/e7/weights"),
        ] {
            let error = read(model, weights, location).unwrap_err().to_string();
            assert!(error.ends_with("are not a file in the model's folder"), "{error}");
        }
    }
}

#[tokio::test]
async fn a_tokenizer_brings_its_configs_and_remembers_those_that_are_missing() {
    let server = Server::with(TOKENIZER).await;
    let path = server.fetch("tokenizer.json").await.unwrap();
    assert_eq!(fs::read(path.with_file_name("config.json")).unwrap(), b"{ }");
    let marker = format!(".no_exist/{}/sentence_bert_config.json", commit(1));
    assert!(server.cached(&marker).is_file());

    server.state().requests.clear();
    assert_eq!(server.fetch("tokenizer.json").await.unwrap(), path);
    assert!(server.state().requests.is_empty());
}

#[tokio::test]
async fn a_404_without_a_reason_serves_offline_and_is_asked_about_again() {
    let server = Server::with(TOKENIZER).await;
    server.state().is_terse = true;
    let path = server.fetch("tokenizer.json").await.unwrap();
    assert!(!server.cached(".no_exist").exists());
    fetch(&server.hub().offline(true), "owner/repo", "tokenizer.json").await.unwrap();

    server.push("main", 1, &[TOKENIZER, &[("sentence_bert_config.json", b"{}")]].concat());
    server.fetch("tokenizer.json").await.unwrap();
    assert!(path.with_file_name("sentence_bert_config.json").is_file());
}

/// A server, and a cache that has `tokenizer.json` and knows nothing of the files beside it.
async fn with_only_the_tokenizer_cached() -> Server {
    let server = Server::with(TOKENIZER).await;
    let path = server.fetch("tokenizer.json").await.unwrap();
    fs::remove_file(path.with_file_name("config.json")).unwrap();
    fs::remove_dir_all(server.cached(".no_exist")).unwrap();
    server
}

#[tokio::test]
async fn offline_a_tokenizer_with_unknown_configs_is_refused() {
    let server = with_only_the_tokenizer_cached().await;
    let offline = async || fetch(&server.hub().offline(true), "owner/repo", "tokenizer.json").await;
    assert_fails(offline().await, "cannot tell what its sentence_bert_config.json says");
    server.fetch("tokenizer.json").await.unwrap();
    assert!(offline().await.unwrap().with_file_name("config.json").is_file());
}

#[tokio::test]
async fn pythons_list_of_a_commits_files_tells_which_are_missing() {
    let server = with_only_the_tokenizer_cached().await;
    server.fetch("config.json").await.unwrap();
    let tree = r#"{"format_version": 1, "files": {"tokenizer.json": {}, "config.json": {}}}"#;
    fs::create_dir(server.cached("trees")).unwrap();
    fs::write(server.cached(&format!("trees/{}.json", commit(1))), tree).unwrap();
    fetch(&server.hub().offline(true), "owner/repo", "tokenizer.json").await.unwrap();
}

#[tokio::test]
async fn a_commit_that_is_gone_is_not_taken_for_one_without_configs() {
    for is_terse in [false, true] {
        let server = with_only_the_tokenizer_cached().await;
        server.state().is_terse = is_terse;
        server.forget(1);
        assert_fails(server.fetch("tokenizer.json").await, "the server does not have commit");
        assert!(!server.cached(".no_exist").exists());
    }
}
