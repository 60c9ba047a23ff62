//! The search example's graph, against embeddings from ONNX Runtime.

use fanin::{Executor, Plan, Request, Tensor};
use fanin_examples::minilm::MiniLm;
use futures::future::try_join_all;
use serde::Deserialize;

#[derive(Deserialize)]
struct Reference {
    sentences: Vec<Sentence>,
}

#[derive(Deserialize)]
struct Sentence {
    text: String,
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

async fn load() -> (Plan, Vec<Sentence>) {
    let reference: Reference =
        serde_json::from_str(include_str!("data/minilm-reference.json")).unwrap();
    assert!(!reference.sentences.is_empty());
    let graph = MiniLm::download().await.unwrap().graph().unwrap();
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build().unwrap();
    (executor.load(&graph).await.unwrap(), reference.sentences)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "downloads a model; see tests/interop/run"]
async fn minilm_embeddings_equal_the_reference_as_concurrent_runs_and_as_one_padded_batch() {
    let (plan, sentences) = load().await;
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

    let texts: Vec<_> = sentences.iter().map(|sentence| sentence.text.as_str()).collect();
    let batch = plan.run(Request::new().input("text", texts)).await.unwrap();
    for (row, sentence) in sentences.iter().enumerate() {
        sentence.assert_embedding(&batch.tensor("embedding").unwrap().rows(row..row + 1).unwrap());
    }
}
