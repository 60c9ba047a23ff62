//! Published models by name, against sentence-transformers and transformers.

use std::sync::LazyLock;

use fanin::{Device, Executor};
use fanin_models::{Classifier, Embedder, EntityRecognizer, Precision, Pretrained, Reranker};
use fanin_onnx::{Embedded, Ort};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use serde_json::Value;

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";

static REFERENCES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("data/task-references.json")).unwrap());

fn reference<T: DeserializeOwned>(task: &str, key: &str) -> T {
    T::deserialize(&REFERENCES[task][key]).unwrap()
}

fn model_for(task: &str) -> String {
    format!("hf:{}", reference::<String>(task, "model"))
}

fn vectors_of(model: &str) -> Vec<Vec<f32>> {
    serde_json::from_value(REFERENCES["embed"]["vectors"][model].clone()).unwrap()
}

fn executor(device: impl Device) -> Executor {
    Executor::builder().device("onnx", device).build().unwrap()
}

#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32], tolerance: f32) {
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours - theirs).abs() <= tolerance, "{ours} against {theirs}");
    }
}

/// The texts are short, long, past the limit, multilingual and empty. They go as one request, and as one each.
async fn assert_embeds(executor: &Executor, model: impl Into<Pretrained>, expected: &[Vec<f32>]) {
    let (embedder, texts) = (
        Embedder::load(executor, model).await.unwrap(),
        reference::<Vec<String>>("embed", "texts"),
    );
    assert_close(&embedder.embed(&texts).await.unwrap().concat(), &expected.concat(), 5e-4);
    let each =
        try_join_all(texts.iter().map(|text| embedder.embed([text]).into_future())).await.unwrap();
    assert_close(
        &each.into_iter().flatten().flatten().collect::<Vec<_>>(),
        &expected.concat(),
        5e-4,
    );
}

async fn assert_all_tasks(executor: &Executor) {
    for model in [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"] {
        assert_embeds(executor, format!("hf:{model}"), &vectors_of(model)).await;
    }
    let export = Pretrained::new("hf:Xenova/all-MiniLM-L6-v2").max_length(256).normalize(true);
    assert_embeds(executor, export, &vectors_of(MINILM)).await;

    let reranker = Reranker::load(executor, model_for("rerank")).await.unwrap();
    let (query, documents) =
        (reference::<String>("rerank", "query"), reference::<Vec<String>>("rerank", "documents"));
    let mut ranking = reranker.rerank(query, documents).await.unwrap().into_vec();
    ranking.sort_by_key(|ranked| ranked.index);
    let logits: Vec<_> = ranking.iter().map(|ranked| ranked.logit).collect();
    assert_close(&logits, &reference::<Vec<f32>>("rerank", "logits"), 2e-3);

    let classifier = Classifier::load(executor, model_for("classify")).await.unwrap();
    let labels = classifier.classify([reference::<String>("classify", "text")]).await.unwrap();
    assert_eq!(labels[0].len(), 2);
    for (ours, theirs) in labels[0].iter().zip(reference::<Vec<Value>>("classify", "labels")) {
        assert_eq!(theirs["label"], *ours.name);
        assert_close(&[ours.score], &[theirs["score"].as_f64().unwrap() as f32], 1e-4);
    }

    let recognizer = EntityRecognizer::load(executor, model_for("entities")).await.unwrap();
    let entities = recognizer.recognize([reference::<String>("entities", "text")]).await.unwrap();
    assert_eq!(entities[0].len(), 3);
    for (ours, theirs) in entities[0].iter().zip(reference::<Vec<Value>>("entities", "spans")) {
        // transformers spells a word in tokens, and fanin as the text has it.
        let word = theirs["word"].as_str().unwrap().trim_start_matches("##");
        assert!(theirs["entity_group"] == *ours.label && word == ours.word, "{ours:?}");
        assert!(theirs["start"] == ours.chars.start && theirs["end"] == ours.chars.end, "{ours:?}");
        assert_close(&[ours.score], &[theirs["score"].as_f64().unwrap() as f32], 1e-4);
    }

    let int8 = Embedder::load(
        executor,
        Pretrained::new(format!("hf:{MINILM}")).precision(Precision::Int8),
    );
    let texts: Vec<String> = reference("embed", "texts");
    let vectors = int8.await.unwrap().embed(&texts).await.unwrap();
    for ((ours, theirs), text) in vectors.iter().zip(vectors_of(MINILM)).zip(texts) {
        let cosine: f32 = ours.iter().zip(theirs).map(|(a, b)| a * b).sum();
        assert!(cosine >= if text.is_empty() { 0.99 } else { 0.995 }, "{cosine} for {text:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads models; see tests/interop/run"]
async fn by_name_every_task_equals_python_on_the_embedded_device() {
    assert_all_tasks(&executor(Embedded::new())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads models and needs ONNX Runtime; see tests/interop/run"]
async fn by_name_every_task_equals_python_on_onnx_runtime() {
    assert_all_tasks(&executor(Ort::new())).await;
}

#[cfg(feature = "tract")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads models; see tests/interop/run"]
async fn by_name_embeddings_on_tract_equal_python() {
    for model in [MINILM, "sentence-transformers/all-mpnet-base-v2"] {
        assert_embeds(
            &executor(fanin_onnx::Tract::cpu()),
            format!("hf:{model}"),
            &vectors_of(model),
        )
        .await;
    }
}
