//! Files as users stored them with a release, which every later one must open. Never edit those in `data/format-*`.

use fanin::{Request, Tensor};
use fanin_models::test::{TinyDecoder, TinyModel};
use fanin_pipeline::Pipeline;

async fn read(name: &str) -> Pipeline {
    Pipeline::read(format!("{}/data/{name}", env!("CARGO_MANIFEST_DIR"))).await.unwrap()
}

#[tokio::test]
async fn the_keys_of_format_1_are_still_known() {
    for (file, nodes) in [("local", "best either model soft"), ("remote", "model")] {
        let outline = read(&format!("format-1/{file}.toml")).await.graph().outline();
        let mut names: Vec<_> = outline.nodes.into_iter().map(|node| node.name).collect();
        names.sort();
        assert_eq!(names.join(" "), nodes);
    }
}

#[tokio::test]
async fn a_partition_in_format_1_still_runs() {
    let (_executor, plan) = read("format-1/parts/pipeline.toml").await.load().await.unwrap();
    let row = |values: [f32; 2]| Tensor::from(values).reshape([1, 2]).unwrap();
    let outputs = plan.run(Request::new().input("x", row([1.0, 1.0]))).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &row([3.0, 6.0]));
}

#[tokio::test]
async fn the_keys_of_format_2_are_still_known() {
    let (_executor, plan) = read("format-2/local.toml").await.load().await.unwrap();
    let x = Tensor::from([1.0_f32, 2.0, 3.0, 4.0]).reshape([2, 2]).unwrap();
    let outputs = plan.run(Request::new().input("x", x).tenant("paying")).await.unwrap();
    let y = Tensor::from([5.0_f32, 10.0, 11.0, 22.0]).reshape([2, 2]).unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &y);
    assert!(outputs.failures().is_empty());
}

#[tokio::test]
async fn the_task_steps_of_format_2_are_still_known() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let classifier = TinyModel::new("BertForSequenceClassification");
    classifier.write(path("ranker")).unwrap();
    classifier.labels(["a", "b"]).write(path("mood")).unwrap();
    let tagger = TinyModel::new("BertForTokenClassification").labels(["O", "B-X"]);
    tagger.write(path("names")).unwrap();
    TinyModel::new("BertModel").write(path("embedder")).unwrap();
    TinyDecoder::new("Llama").write(path("writer")).unwrap();
    let modules = r#"[{"path": "", "type": "Transformer"}, {"path": "1", "type": "Pooling"}]"#;
    std::fs::write(path("embedder/modules.json"), modules).unwrap();
    std::fs::create_dir(path("embedder/1")).unwrap();
    std::fs::write(path("embedder/1/config.json"), r#"{"pooling_mode_mean_tokens": true}"#)
        .unwrap();
    let prompts = r#"{"prompts": {"query": "ask "}}"#;
    std::fs::write(path("embedder/config_sentence_transformers.json"), prompts).unwrap();
    std::fs::write(path("tasks.toml"), include_str!("data/format-2/tasks.toml")).unwrap();

    let (_executor, plan) = fanin_pipeline::load(path("tasks.toml")).await.unwrap();
    let outputs = plan.run(Request::new().input("text", vec!["a cat".to_owned()])).await.unwrap();
    let shapes =
        ["vector", "score", "label", "reply"].map(|it| outputs.tensor(it).unwrap().shape());
    assert_eq!(shapes, [&[1, 3][..], &[1], &[1, 1], &[1]]);
}
