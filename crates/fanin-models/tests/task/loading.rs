//! What is read from a repository, and what is said about a bad one.

use fanin::Executor;
use fanin_models::test::TinyModel;
use fanin_models::tokenizer::Tokenizer;
use fanin_models::{Embedder, Pooling, Pretrained, Reranker, TaskKind};
use fanin_onnx::Embedded;
use serde_json::json;

use crate::support::{Repository, assert_says, executor};

#[tokio::test]
async fn the_task_follows_the_class() {
    for (model, kind) in [
        (TinyModel::new("BertModel"), TaskKind::Embed),
        (TinyModel::new("MPNetForMaskedLM"), TaskKind::Embed),
        (TinyModel::new("RobertaForSequenceClassification"), TaskKind::Rerank),
        (TinyModel::new("BertForSequenceClassification").labels(["a", "b"]), TaskKind::Classify),
        (TinyModel::new("DistilBertForTokenClassification").labels(["O", "X"]), TaskKind::Entities),
    ] {
        let repository = Repository::of(model);
        let task = repository.model().read().await.unwrap();
        assert_eq!((task.kind(), task.name()), (kind, "tiny"));
        assert_eq!(
            repository.model().task(TaskKind::Embed).read().await.unwrap().kind(),
            TaskKind::Embed
        );
    }
    let answering = Repository::of(TinyModel::new("BertForQuestionAnswering"));
    assert_says(answering.model().read().await, "no task for a BertForQuestionAnswering");
    let encoder = Repository::bert();
    assert_says(
        encoder.model().task(TaskKind::Rerank).read().await,
        "it is a BertModel, which cannot `rerank`",
    );
    assert_says(Reranker::load(&executor(), &encoder.path).await, "is `embed`, and not `rerank`");
}

#[tokio::test]
async fn an_option_of_another_task_is_a_mistake_unless_it_is_lenient() {
    let repository =
        Repository::of(TinyModel::new("BertForSequenceClassification").labels(["a", "b"]));
    assert_says(
        repository.model().pooling(Pooling::Cls).read().await,
        "`classify`, which takes no `pooling`",
    );
    assert_eq!(
        repository.model().pooling(Pooling::Cls).lenient(true).read().await.unwrap().pooling(),
        None
    );
    let reranker = Repository::of(TinyModel::new("BertForSequenceClassification"));
    assert_eq!(
        reranker.model().labels(["x", "y"]).lenient(true).read().await.unwrap().kind(),
        TaskKind::Rerank
    );
    assert_says(repository.model().labels(["x"]).read().await, "2 classes, but 1 labels");
}

#[tokio::test]
async fn a_broken_repository_is_told_by_its_file() {
    let (bert, weights) = (Repository::bert, Repository::bert().read("model.safetensors"));
    let outside = json!({ "weight_map": { "a": "../model.safetensors" } });
    for (repository, cause) in [
        (Repository::empty(), "there is no such folder"),
        (bert().without("config.json"), "it has no config.json"),
        (bert().with("config.json", "{"), "config.json: EOF"),
        (bert().without("vocab.txt"), "neither a tokenizer.json nor a vocab.txt"),
        (
            bert().with("model.safetensors", "version https://git-lfs.github.com/spec/v1"),
            "Git LFS pointer",
        ),
        (bert().with("model.safetensors", ""), "not a safetensors file"),
        (bert().with("model.safetensors", &weights[..weights.len() - 1]), "it is truncated"),
        (
            bert().without("model.safetensors").with_json("model.safetensors.index.json", outside),
            "not a file inside",
        ),
        (
            bert().configured("num_hidden_layers", 3),
            r#"no weight "encoder.layer.2.attention.self.query.weight""#,
        ),
        (
            bert().configured("intermediate_size", 13),
            "has the shape [12, 8], but config.json calls for [13, 8]",
        ),
        (bert().configured("num_attention_heads", 3), "cannot have 3 heads"),
        (
            bert().with("tokenizer_config.json", r#"{"tokenizer_class": "BertJapaneseTokenizer"}"#),
            "needs a tokenizer.json",
        ),
    ] {
        let error = repository.model().read().await.unwrap_err().to_string();
        assert!(
            error.contains(cause) && error.starts_with(repository.path.to_str().unwrap()),
            "{error}"
        );
    }
}

#[tokio::test]
async fn new_weights_under_the_same_name_are_another_model() {
    let (repository, executor) = (Repository::bert(), executor());
    let first = Embedder::load(&executor, &repository.path).await.unwrap();
    let mut weights = repository.read("model.safetensors");
    weights.iter_mut().rev().take(400).for_each(|byte| *byte = 0);
    let repository = repository.with("model.safetensors", weights);
    let second = Embedder::load(&executor, &repository.path).await.unwrap();
    assert_ne!(first.embed(["a"]).await.unwrap(), second.embed(["a"]).await.unwrap());
}

#[tokio::test]
async fn the_device_is_the_obvious_one_or_has_to_be_chosen() {
    let repository = Repository::bert();
    let used = async |names: &[&str], model: Pretrained| {
        let executor = names
            .iter()
            .fold(Executor::builder(), |it, &name| it.device(name, Embedded::new().threads(1)));
        let executor = executor.build()?;
        let _loaded = Embedder::load(&executor, model).await?;
        anyhow::Ok(
            executor.devices().iter().map(|device| device.memory_used > 0).collect::<Vec<_>>(),
        )
    };
    assert_eq!(used(&["a", "a"], repository.model()).await.unwrap(), [true, true]);
    assert_eq!(used(&["a", "onnx"], repository.model()).await.unwrap(), [false, true]);
    assert_eq!(used(&["a", "onnx"], repository.model().on("a")).await.unwrap(), [true, false]);
    assert_says(used(&["a", "b"], repository.model()).await, "choose one with `Pretrained::on`");
    assert_says(used(&[], repository.model()).await, "the executor has no device");
}

#[test]
fn a_vocabulary_is_read_with_its_case_its_added_tokens_and_any_line_endings() {
    let ids = |config, text| {
        let repository = Repository::empty()
            .with(
                "vocab.txt",
                "\u{feff}[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\ncafe\r\nCafé\r\n##s\r\n",
            )
            .with_json("added_tokens.json", json!({ "a b": 7 }))
            .with_json("tokenizer_config.json", config);
        let tokenizer =
            Tokenizer::builder(repository.path.join("vocab.txt")).unwrap().build().unwrap();
        tokenizer.encode(text).unwrap().ids().to_vec()
    };
    assert_eq!(ids(json!({}), "Cafés a b [PAD]"), [2, 4, 6, 7, 0, 3]);
    assert_eq!(ids(json!({ "do_lower_case": false }), "Cafés A B"), [2, 5, 6, 1, 1, 3]);
}

#[test]
fn the_configuration_overrules_the_tokenizers_own_file() {
    let ids = |config, (place, step): (&str, _)| {
        let model = json!({ "type": "WordLevel", "vocab": { "?": 0, "Ada": 1, "ada": 2, "ĠAda": 3 }, "unk_token": "?" });
        let repository = Repository::empty()
            .with_json("tokenizer.json", json!({ place: step, "model": model }))
            .with_json("tokenizer_config.json", config);
        let tokenizer =
            Tokenizer::builder(repository.path.join("tokenizer.json")).unwrap().build().unwrap();
        tokenizer.encode("Ada").unwrap().ids().to_vec()
    };
    let bert = json!({ "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    assert_eq!(ids(json!({}), ("normalizer", bert.clone())), [2]);
    assert_eq!(ids(json!({ "do_lower_case": false }), ("normalizer", bert)), [1]);
    assert_eq!(ids(json!({}), ("pre_tokenizer", bytes.clone())), [1]);
    assert_eq!(ids(json!({ "add_prefix_space": true }), ("pre_tokenizer", bytes)), [3]);
}
