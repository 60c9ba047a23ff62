//! The steps that run a model by its name.

use fanin::{Outputs, Request};
use fanin_models::test::TinyModel;

async fn run(nodes: &str) -> anyhow::Result<Outputs> {
    let folder = tempfile::tempdir()?;
    TinyModel::new("BertModel").write(folder.path().join("embedder"))?;
    TinyModel::new("BertForSequenceClassification").write(folder.path().join("ranker"))?;
    TinyModel::new("BertForSequenceClassification")
        .labels(["a", "b", "c"])
        .write(folder.path().join("mood"))?;
    TinyModel::new("BertForTokenClassification")
        .labels(["O", "B-X", "I-X"])
        .write(folder.path().join("names"))?;
    let file =
        format!("format = 2\ninputs.text = {{ type = 'bytes', shape = ['batch'] }}\n{nodes}");
    std::fs::write(folder.path().join("p.toml"), file)?;
    let (_executor, plan) = fanin_pipeline::load(folder.path().join("p.toml")).await?;
    Ok(plan.run(Request::new().input("text", ["a cat", "ada"])).await?)
}

#[tokio::test]
async fn each_task_is_a_step_with_its_options() {
    let outputs = run("
        nodes.embed = { step = 'embed', model = 'embedder', inputs = ['text'], dimensions = 3, normalize = true, cache.size = 9999 }
        nodes.best = { step = 'top-k', k = 1, inputs = ['embed'] }
        nodes.rank = { step = 'rerank', model = 'ranker', inputs = { query = 'text', text = 'text' }, precision = 'int8' }
        nodes.mood = { step = 'classify', model = 'mood', inputs = ['text'], top_k = 1, labels = ['x', 'y', 'z'], map = {} }
        nodes.names = { step = 'entities', model = 'names', inputs = ['text'], aggregation = 'first' }
        outputs = { vector = 'embed', best = 'best.values', score = 'rank.score', label = 'mood.label', word = 'names.word' }")
    .await
    .unwrap();
    let shapes = ["vector", "best", "score"].map(|name| outputs.tensor(name).unwrap().shape());
    assert_eq!(shapes, [&[2, 3][..], &[2, 1], &[2]]);
    let squares: f32 = outputs.slice::<f32>("vector").unwrap().iter().map(|x| x * x).sum();
    assert!((squares - 2.0).abs() < 1e-5);
    assert_eq!(outputs.tensor("label").unwrap().strings().unwrap(), ["y", "y"]);
    assert!(
        outputs
            .tensor("word")
            .unwrap()
            .strings()
            .unwrap()
            .iter()
            .all(|word| ["a", "cat", "a cat", "ada"].contains(word))
    );
}

#[tokio::test]
async fn a_task_goes_on_the_files_devices_and_its_mistakes_have_lines() {
    let file = |keys: &str| {
        format!(
            "outputs.y = 'n'\ndevices.a.kind = 'embedded'\ndevices.b.kind = 'embedded'\n[nodes.n]\ninputs = ['text']\n{keys}"
        )
    };
    let embed = |keys: &str| file(&format!("step = 'embed'\nmodel = 'embedder'\n{keys}"));
    assert_eq!(
        run(&embed("device = ['a', 'b']")).await.unwrap().tensor("y").unwrap().shape(),
        [2, 8]
    );
    for (file, cause) in [
        (embed(""), "p.toml:6: node \"n\": `device` is missing"),
        (embed("pooling = 'max'"), "p.toml:10: node \"n\": there is no pooling \"max\""),
        (embed("batch.rows = 4"), "p.toml:10: node \"n\": the step `embed` takes no `batch`"),
        (embed("top_k = 4"), "which takes no `top_k`"),
        (file("step = 'rerank'\nmodel = 'embedder'"), "which cannot `rerank`"),
        (file("model = 'embedder'"), "p.toml:8: node \"n\": `model` names a whole repository"),
    ] {
        let error = run(&file).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
