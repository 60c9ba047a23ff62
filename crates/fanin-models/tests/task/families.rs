//! Each architecture against transformers.

use fanin::{DType, Executor, Request, Tensor};
use fanin_models::test::TinyModel;
use fanin_models::{Classifier, Embedder, Pooling, Precision, Reranker, Scoring};
use fanin_onnx::{Ort, Strategy};

use crate::support::{Repository, assert_close, executor, executor_with, reference};

const FAMILIES: [&str; 4] = ["Bert", "Roberta", "DistilBert", "MPNet"];

fn classifier(family: &str) -> Repository {
    Repository::of(
        TinyModel::new(&format!("{family}ForSequenceClassification")).labels(["0", "1", "2"]),
    )
}

fn logits(mut labels: Vec<fanin_models::Label>) -> Vec<f32> {
    labels.sort_by(|a, b| a.name.cmp(&b.name));
    labels.iter().map(|label| label.logit).collect()
}

async fn assert_all_equal_transformers(executor: &Executor) {
    let texts: Vec<String> = reference("/texts");
    for family in FAMILIES {
        let encoder = Repository::of(TinyModel::new(&format!("{family}Model")));
        for pooling in [Pooling::Mean, Pooling::Cls, Pooling::LastToken] {
            let expected: Vec<Vec<f32>> = reference(&format!("/families/{family}/{pooling}"));
            let embedder =
                Embedder::load(executor, encoder.model().pooling(pooling)).await.unwrap();
            assert_close(&embedder.embed(&texts).await.unwrap().concat(), &expected.concat(), 1e-4);
            for (text, expected) in texts.iter().zip(&expected) {
                assert_close(&embedder.embed([text]).await.unwrap()[0], expected, 1e-4);
            }
        }

        let repository = classifier(family);
        let classifier = Classifier::load(executor, &repository.path).await.unwrap();
        let ours: Vec<_> =
            classifier.classify(&texts).await.unwrap().into_iter().flat_map(logits).collect();
        assert_close(
            &ours,
            &reference::<Vec<Vec<f32>>>(&format!("/families/{family}/logits")).concat(),
            1e-4,
        );
        let pair =
            classifier.classify_pairs([reference::<(String, String)>("/pair")]).await.unwrap();
        assert_close(
            &logits(pair[0].clone()),
            &reference::<Vec<f32>>(&format!("/families/{family}/pair")),
            1e-4,
        );
    }
}

#[tokio::test]
async fn every_family_equals_transformers_alone_and_in_a_mixed_batch() {
    assert_all_equal_transformers(&executor()).await;
}

#[tokio::test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
async fn every_family_equals_transformers_on_onnx_runtime() {
    assert_all_equal_transformers(&executor_with(Ort::new().threads(2))).await;
}

/// A partition is made from the padded form, which is also what a GPU runs.
#[tokio::test]
async fn the_padded_form_gives_the_same_and_keeps_its_rows_apart() {
    let (texts, executor) = (reference::<Vec<String>>("/texts"), executor());
    for family in FAMILIES {
        let repository = Repository::of(TinyModel::new(&format!("{family}Model")));
        let task = repository.model().read().await.unwrap();
        assert!(!task.model().couples_rows());
        let rows: Vec<_> =
            texts.iter().map(|text| task.tokenizer().unwrap().encode(text).unwrap()).collect();
        let length = rows.iter().map(|row| row.ids().len()).max().unwrap();
        let tensor = |value: fn(&u32) -> i64| {
            let elements = rows
                .iter()
                .flat_map(|row| (0..length).map(move |at| row.ids().get(at).map_or(0, value)));
            Tensor::new([rows.len(), length], elements.collect()).unwrap()
        };
        let parts =
            task.model().partition(&Strategy::parts(2)).unwrap().on(["cpu"]).graph().unwrap();
        let inputs = [
            ("input_ids", tensor(|&id| id.into())),
            ("attention_mask", tensor(|_| 1)),
            ("token_type_ids", tensor(|_| 0)),
        ];
        let request =
            inputs.into_iter().fold(Request::new(), |request, (name, it)| request.input(name, it));
        let outputs = executor.load(&parts).await.unwrap().run(request).await.unwrap();
        let expected: Vec<Vec<f32>> = reference(&format!("/families/{family}/mean"));
        assert_close(outputs.slice("output").unwrap(), &expected.concat(), 1e-4);
    }
}

#[tokio::test]
async fn weights_may_be_halves_in_shards_or_quantised_at_load() {
    let (texts, expected) =
        (reference::<Vec<String>>("/texts"), reference::<Vec<Vec<f32>>>("/families/Bert/mean"));
    for (dtype, precision, tolerance) in [
        (DType::F32, Precision::F32, 1e-4),
        (DType::F16, Precision::F32, 5e-3),
        (DType::BF16, Precision::F32, 4e-2),
        (DType::F32, Precision::Int8, 4e-2),
        (DType::F16, Precision::Int8, 4e-2),
        (DType::BF16, Precision::Int8, 6e-2),
    ] {
        let repository = Repository::of(TinyModel::new("BertModel").stored_as(dtype, 3));
        let embedder =
            Embedder::load(&executor(), repository.model().precision(precision)).await.unwrap();
        let together = embedder.embed(&texts).await.unwrap();
        assert_close(&together.concat(), &expected.concat(), tolerance);
        assert_close(&embedder.embed(&texts[..1]).await.unwrap()[0], &together[0], 1e-6);
    }
}

#[tokio::test]
async fn scores_follow_the_kind_of_problem() {
    let scores = async |repository: Repository, scoring: Option<Scoring>| {
        let classifier = Classifier::load(&executor(), repository.model().labels(["a", "b", "c"]))
            .await
            .unwrap();
        let call = scoring
            .into_iter()
            .fold(classifier.classify(["a cat"]).top_k(2), |call, it| call.scoring(it));
        let best = call.await.unwrap().into_vec().remove(0);
        assert_eq!(best.iter().map(|label| &*label.name).collect::<Vec<_>>(), ["b", "c"]);
        best[0].score
    };
    // The logits are -0.428, 0.730 and 0.306.
    let of = |problem: &str| classifier("Bert").configured("problem_type", problem);
    let ours = [
        scores(classifier("Bert"), None).await,
        scores(of("multi_label_classification"), None).await,
        scores(of("regression"), None).await,
        scores(of("regression"), Some(Scoring::Softmax)).await,
    ];
    assert_close(&ours, &[0.5079, 0.6747, 0.7296, 0.5079], 1e-3);
}

#[tokio::test]
async fn a_ranking_has_every_text_with_the_best_first() {
    let repository = Repository::of(TinyModel::new("BertForSequenceClassification"));
    let reranker = Reranker::load(&executor(), &repository.path).await.unwrap();
    let texts = [
        "a long text that is cut before its end, as it has too many letters",
        "",
        "the miller",
        "x",
    ];
    let ranking = reranker.rerank("who", texts).await.unwrap();
    assert!(
        ranking.len() == 4 && ranking.is_sorted_by(|a, b| a.logit > b.logit && a.score > b.score)
    );
    for ranked in &ranking {
        assert_close(
            &[ranked.logit],
            &[reranker.rerank("who", [texts[ranked.index]]).await.unwrap()[0].logit],
            1e-6,
        );
    }
    // Its one output has the weights of a classifier's first.
    let miller = ranking.iter().find(|ranked| ranked.index == 2).unwrap();
    assert_close(&[miller.logit], &[reference("/families/Bert/pair/0")], 1e-4);

    let cut = reranker.rerank("who", ["the miller sleeps"]).max_text_tokens(9).await.unwrap();
    assert_close(&[cut[0].logit], &[miller.logit], 1e-6);
    crate::support::assert_invalid(
        reranker.rerank(" ".repeat(1 << 20), [""; 300]).await,
        "too long to be read for each",
    );
    assert!(reranker.rerank("who", [""; 0]).await.unwrap().is_empty());
}
