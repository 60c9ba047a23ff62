//! MiniLM against embeddings from ONNX Runtime and sentence-transformers, and in parts against the whole.

use fanin::{Device, Executor, Plan, Request, Tensor};
use fanin_examples::minilm::MiniLm;
use fanin_onnx::{Embedded, Model, Ort, Strategy};
use futures::future::try_join_all;
use serde::Deserialize;

#[derive(Deserialize)]
struct Reference {
    sentences: Vec<Sentence>,
}

#[derive(Deserialize)]
struct Sentence {
    text: String,
    #[serde(default)]
    input_ids: Vec<i64>,
    embedding: Vec<f32>,
}

impl Sentence {
    fn assert_embedding(&self, embedding: &Tensor) {
        assert_eq!(embedding.shape(), [1, self.embedding.len()]);
        for (ours, theirs) in embedding.as_slice::<f32>().unwrap().iter().zip(&self.embedding) {
            assert!((ours - theirs).abs() <= 1e-4, "{ours} against {theirs} for {:?}", self.text);
        }
    }
}

async fn load(device: impl Device) -> (Plan, Vec<Sentence>) {
    let reference: Reference =
        serde_json::from_str(include_str!("data/minilm-reference.json")).unwrap();
    assert!(!reference.sentences.is_empty());
    let graph = MiniLm::find(None).await.unwrap().graph().unwrap();
    let executor = Executor::builder().device("onnx", device).build().unwrap();
    (executor.load(&graph).await.unwrap(), reference.sentences)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads a model; see tests/interop/run"]
async fn minilm_embeddings_equal_the_reference_as_concurrent_runs_and_as_one_padded_batch() {
    assert_embeddings(Embedded::new()).await;
}

/// The texts are short, long, longer than the model reads, multilingual and empty.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads a model; see tests/interop/run"]
async fn minilm_in_the_examples_and_in_embed_toml_equals_sentence_transformers() {
    let Reference { sentences } =
        serde_json::from_str(include_str!("data/minilm-sentence-transformers.json")).unwrap();
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/embed.toml");
    let (_executor, of_file) = fanin_pipeline::load(file).await.unwrap();
    for plan in [of_file, load(Embedded::new()).await.0] {
        let run = |it: &Sentence| plan.run(Request::new().input("text", [it.text.as_str()]));
        let answers = try_join_all(sentences.iter().map(run)).await.unwrap();
        for (outputs, sentence) in answers.iter().zip(&sentences) {
            sentence.assert_embedding(outputs.tensor("embedding").unwrap());
        }
        assert_one_batch(&plan, &sentences).await;
    }
}

#[cfg(feature = "tract")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads a model; see tests/interop/run"]
async fn minilm_on_tract_equals_the_reference() {
    assert_embeddings(fanin_onnx::Tract::cpu().slots(2)).await;
}

#[cfg(feature = "tract")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads a model, and needs a GPU"]
async fn on_gpu_minilm_equals_the_reference() {
    assert_embeddings(fanin_onnx::Tract::cuda()).await;
}

async fn assert_embeddings(device: impl Device) {
    let (plan, sentences) = load(device).await;
    let run = |sentence: &Sentence| {
        let request = Request::new().input("text", [sentence.text.as_str()]);
        plan.run(request.output("embedding").output("tokenize.input_ids"))
    };
    for (outputs, sentence) in
        try_join_all(sentences.iter().map(run)).await.unwrap().iter().zip(&sentences)
    {
        assert_eq!(
            outputs.tensor("tokenize.input_ids").unwrap().as_slice(),
            Ok(&sentence.input_ids[..])
        );
        sentence.assert_embedding(outputs.tensor("embedding").unwrap());
    }
    assert_one_batch(&plan, &sentences).await;
}

async fn assert_one_batch(plan: &Plan, sentences: &[Sentence]) {
    let texts: Vec<_> = sentences.iter().map(|sentence| sentence.text.as_str()).collect();
    let batch = plan.run(Request::new().input("text", texts)).await.unwrap();
    for (row, sentence) in sentences.iter().enumerate() {
        sentence.assert_embedding(&batch.tensor("embedding").unwrap().rows(row..row + 1).unwrap());
    }
}

async fn assert_parts_agree(device: impl Device, file: &str) {
    let path = fanin_pipeline::hub::fetch("Xenova/all-MiniLM-L6-v2", file).await.unwrap();
    let model = Model::read(path).unwrap();
    let executor = Executor::builder().device("onnx", device).build().unwrap();
    let hidden_states = async |graph| {
        let tokens = |ids: Vec<i64>| Tensor::new([2, 24], ids).unwrap();
        let request = Request::new()
            .input("input_ids", tokens((1000..).step_by(37).take(48).collect()))
            .input("attention_mask", tokens([vec![1; 40], vec![0; 8]].concat()))
            .input("token_type_ids", tokens(vec![0; 48]));
        let outputs = executor.load(&graph).await.unwrap().run(request).await.unwrap();
        outputs.tensor("last_hidden_state").unwrap().to_f64s().unwrap()
    };

    let whole = hidden_states(model.graph("onnx").unwrap()).await;
    for count in [2, 4, 8] {
        let partition = model.partition(&Strategy::parts(count)).unwrap().on(["onnx"]);
        let parts = hidden_states(partition.graph().unwrap()).await;
        assert_eq!((partition.parts().len(), parts.len()), (count, 2 * 24 * 384));
        for (part, whole) in parts.iter().zip(&whole) {
            assert!((part - whole).abs() <= 1e-4, "{file} in {count}: {part} against {whole}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads models and needs ONNX Runtime; see tests/interop/run"]
async fn minilm_in_parts_agrees_with_the_whole_on_both_engines() {
    for file in ["onnx/model.onnx", "onnx/model_quantized.onnx"] {
        assert_parts_agree(Embedded::new(), file).await;
        assert_parts_agree(Ort::new(), file).await;
    }
}
