//! What the files of sentence-transformers say, and the options that override them.

use fanin::{DType, Graph, Request, Spec};
use fanin_models::test::write_weights;
use fanin_models::tokenizer::Side;
use fanin_models::{Embedder, Pooling};
use serde_json::{Value, json};

use crate::support::{Repository, assert_close, assert_invalid, assert_says, executor, reference};

fn with_modules(kinds: &[&str], pooling: Value) -> Repository {
    let module = |(index, kind): (usize, &&str)| {
        let path = if index == 0 { String::new() } else { format!("{index}_{kind}") };
        json!({ "path": path, "type": format!("sentence_transformers.models.{kind}") })
    };
    let modules = ["Transformer", "Pooling"].iter().chain(kinds).enumerate().map(module).collect();
    Repository::bert()
        .with_json("modules.json", modules)
        .with_json("1_Pooling/config.json", pooling)
}

fn unit(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    vector.iter().map(|x| x / length).collect()
}

#[tokio::test]
async fn pooling_and_normalising_come_from_the_modules_unless_they_are_set() {
    for (config, pooling) in [
        (json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }), "cls"),
        (json!({ "pooling_mode_mean_tokens": true }), "mean"),
        (json!({ "pooling_mode": "lasttoken" }), "last-token"),
    ] {
        let expected: Vec<f32> = reference(&format!("/families/Bert/{pooling}/0"));
        let plain = with_modules(&[], config.clone()).embedder().await;
        assert_close(&plain.embed(["a cat"]).await.unwrap()[0], &expected, 1e-4);

        let normalizing = with_modules(&["Normalize"], config).embedder().await;
        assert_close(&normalizing.embed(["a cat"]).await.unwrap()[0], &unit(&expected), 1e-4);
        assert_close(
            &normalizing.embed(["a cat"]).normalize(false).await.unwrap()[0],
            &expected,
            1e-4,
        );
        assert_close(
            &normalizing.embed(["a cat"]).dimensions(3).await.unwrap()[0],
            &unit(&expected[..3]),
            1e-4,
        );
    }

    let by_maximum = with_modules(&[], json!({ "pooling_mode_max_tokens": true }));
    assert_says(by_maximum.model().read().await, "it pools by max_tokens");
    assert_eq!(
        by_maximum.model().pooling(Pooling::Cls).read().await.unwrap().pooling(),
        Some(Pooling::Cls)
    );
    assert_says(
        with_modules(&["LayerNorm"], json!({})).model().read().await,
        r#"the module "LayerNorm""#,
    );
}

#[tokio::test]
async fn a_dense_module_follows_the_pooling() {
    let activation = json!({ "activation_function": "torch.nn.modules.activation.Tanh" });
    let repository =
        with_modules(&["Dense"], json!({})).with_json("2_Dense/config.json", activation);
    assert_says(
        repository.model().read().await,
        "no 2_Dense/model.safetensors, and fanin reads no pickle",
    );

    write_weights(
        &repository.path.join("2_Dense/model.safetensors"),
        &[("linear.weight".into(), vec![3, 8])],
        DType::F32,
    )
    .unwrap();
    let file = repository.read("2_Dense/model.safetensors");
    let weights: Vec<_> =
        file[file.len() - 96..].as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
    let pooled: Vec<f32> = reference("/families/Bert/mean/0");
    let output = |row: &[f32]| row.iter().zip(&pooled).map(|(w, x)| w * x).sum::<f32>().tanh();
    let expected: Vec<_> = weights.chunks(8).map(output).collect();
    assert_close(&repository.embedder().await.embed(["a cat"]).await.unwrap()[0], &expected, 1e-4);
}

#[tokio::test]
async fn a_prompt_goes_before_the_text() {
    let prompts =
        json!({ "prompts": { "query": "a ", "passage": "the " }, "default_prompt_name": "query" });
    let repository =
        with_modules(&[], json!({})).with_json("config_sentence_transformers.json", prompts);
    let (embedder, a_cat) =
        (repository.embedder().await, reference::<Vec<f32>>("/families/Bert/mean/0"));
    assert_close(&embedder.embed(["cat"]).await.unwrap()[0], &a_cat, 1e-4);
    assert_close(&embedder.embed(["t"]).prefix("a ca").await.unwrap()[0], &a_cat, 1e-4);
    let passage = embedder.embed(["cat"]).prompt_name("passage").await.unwrap();
    assert_eq!(passage, embedder.embed(["the cat"]).prefix("").await.unwrap());
    assert_invalid(
        embedder.embed(["cat"]).prompt_name("qurey").await,
        r#"it has ["passage", "query"]"#,
    );
    assert_says(repository.model().prompt_name("qurey").read().await, "no prompt");

    let unpooled = with_modules(&[], json!({ "include_prompt": false })).embedder().await;
    assert_invalid(
        unpooled.embed(["cat"]).prefix("a ").await,
        "leaves a prompt out of its pooling",
    );
}

#[tokio::test]
async fn a_long_text_is_cut_where_the_files_or_the_options_say() {
    let repository =
        Repository::bert().with_json("sentence_bert_config.json", json!({ "max_seq_length": 6 }));
    let (embedder, a_cat) =
        (repository.embedder().await, reference::<Vec<f32>>("/families/Bert/mean/0"));
    let cut = embedder.embed(["a cat sleeps"]).await.unwrap();
    assert_close(&cut[0], &a_cat, 1e-4);
    assert_eq!(cut.token_count(), 6);
    assert_close(
        &embedder.embed(["see a cat"]).truncate_side(Side::Left).await.unwrap()[0],
        &a_cat,
        1e-4,
    );
    assert_invalid(
        embedder.embed(["", "a cat sleeps"]).truncate(false).await,
        "row 1: the text has 12 tokens",
    );
    assert_eq!(embedder.tokenize(["a cat sleeps"]).await.unwrap()[0].ids().len(), 12);

    let longer = Embedder::load(&executor(), repository.model().max_length(40)).await.unwrap();
    assert_eq!(longer.embed(["a cat sleeps"]).await.unwrap().token_count(), 12);
    assert_says(repository.model().max_length(41).read().await, "the model takes 40 tokens");
    let boastful =
        repository.with_json("sentence_bert_config.json", json!({ "max_seq_length": 512 }));
    assert_eq!(boastful.embedder().await.embed(["a".repeat(60)]).await.unwrap().token_count(), 40);
}

#[tokio::test]
async fn token_ids_are_taken_as_they_are() {
    let embedder = Repository::bert().embedder().await;
    let ids = embedder.tokenize(["a cat"]).await.unwrap()[0].ids().to_vec();
    assert_eq!(embedder.embed_ids([ids]).await.unwrap(), embedder.embed(["a cat"]).await.unwrap());
    assert_eq!(embedder.embed_ids([vec![7; 100]]).await.unwrap().token_count(), 40);
    assert_invalid(embedder.embed_ids([vec![7; 100]]).truncate(false).await, "100 tokens");
    assert_invalid(
        embedder.embed_ids([vec![7], vec![59]]).await,
        "row 1: the model has no token 59",
    );
    assert_invalid(embedder.embed_ids([vec![]]).await, "no tokens");
    assert_invalid(embedder.embed(["a"]).dimensions(9).await, "from 1 to the model's 8");
}

#[tokio::test]
async fn a_task_is_a_node_of_a_larger_graph_and_shares_its_weights() {
    let (repository, executor) = (Repository::bert(), executor());
    let embedder = Embedder::load(&executor, &repository.path).await.unwrap();
    let weights = executor.devices()[0].memory_used;

    let mut graph = Graph::builder("outer");
    let text = graph.input("text", Spec::bytes().dim("batch"));
    let program = repository.model().read().await.unwrap().program(["cpu"]).unwrap();
    let vectors = graph.node("embed", program).input(text).output();
    let by_handle = graph.task("by handle", (), async move |(), call| {
        Ok(embedder.embed(["a cat"]).within(&call).await?)
    });
    graph.output("vectors", vectors);
    graph.output("by handle", by_handle);
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    assert_eq!(executor.devices()[0].memory_used, weights);

    drop(repository);
    let outputs = plan.run(Request::new().input(text, ["a cat"])).await.unwrap();
    assert_eq!(outputs.slice::<f32>(vectors).unwrap(), outputs.get(by_handle).unwrap()[0]);
    let none = plan.run(Request::new().input(text, [""; 0])).await.unwrap();
    assert_eq!(none.tensor(vectors).unwrap().shape(), [0, 8]);
}
