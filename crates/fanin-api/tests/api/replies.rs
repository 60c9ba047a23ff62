use axum::http::Request;
use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::Client;

fn floats(vector: &Value) -> Vec<f32> {
    serde_json::from_value(vector.clone()).unwrap()
}

fn length(vector: &Value) -> f32 {
    floats(vector).iter().map(|x| x * x).sum::<f32>().sqrt()
}

#[tokio::test]
async fn openai_embeds_texts_and_ids_as_floats_or_base64() {
    let client = Client::of_all().await;
    let reply = client
        .ok(
            "/v1/embeddings",
            json!({ "model": "owner/embed", "input": ["a cat", "b".repeat(90)], "user": "u" }),
        )
        .await;
    assert_eq!((&reply["object"], &reply["model"]), (&json!("list"), &json!("owner/embed")));
    assert_eq!(reply["usage"], json!({ "prompt_tokens": 46, "total_tokens": 46 }));
    assert_eq!(
        (&reply["data"][1]["object"], &reply["data"][1]["index"]),
        (&json!("embedding"), &json!(1))
    );
    let cat = &reply["data"][0]["embedding"];
    assert!((length(cat) - 1.0).abs() > 0.5, "its repository does not normalise");

    let first = async |body| client.ok("/v1/embeddings", body).await["data"][0]["embedding"].take();
    for input in [json!("a cat"), json!([0, 7, 11, 8, 46, 2]), json!([[0, 7, 11, 8, 46, 2]])] {
        assert_eq!(first(json!({ "input": input, "encoding_format": null })).await, *cat);
    }
    let encoded =
        first(json!({ "input": "a cat", "encoding_format": "base64", "dimensions": 3 })).await;
    let bytes: Vec<_> = floats(cat)[..3].iter().flat_map(|x| x.to_le_bytes()).collect();
    assert_eq!(encoded, BASE64_STANDARD.encode(bytes));

    let listed = client.get("/v1/models").await.body;
    assert_eq!(
        (listed["data"].as_array().unwrap().len(), &listed["data"][1]["task"]),
        (5, &json!("rerank"))
    );
    for path in ["/v1/models/owner/embed", "/v1/models/owner%2Fembed"] {
        assert_eq!(client.get(path).await.body, listed["data"][0]);
    }
}

#[tokio::test]
async fn tei_embeds_compares_tokenises_and_describes() {
    let client = Client::of_all().await;
    let vectors = client.ok("/embed", json!({ "inputs": "a cat" })).await;
    assert!((length(&vectors[0]) - 1.0).abs() < 1e-6);
    assert!(
        length(&client.ok("/embed", json!({ "inputs": ["a cat"], "normalize": false })).await[0])
            > 1.5
    );
    for path in [
        "/models/owner/embed",
        "/models/owner/embed/",
        "/models/owner/embed/embed",
        "/?model=owner/embed",
    ] {
        assert_eq!(client.ok(path, json!({ "inputs": "a cat" })).await, vectors);
    }
    let cut = async |text: String, side| {
        client.ok("/embed", json!({ "inputs": text, "truncation_direction": side })).await
    };
    assert_eq!(
        cut(format!("x {}", "a".repeat(38)), "Left").await,
        cut("a".repeat(50), "right").await
    );

    let sentences =
        json!({ "inputs": { "source_sentence": "a cat", "sentences": ["zzz", "a cat"] } });
    let cosines = floats(&client.ok("/similarity", sentences.clone()).await);
    assert!(cosines[0] < 0.999 && (cosines[1] - 1.0).abs() < 1e-6, "{cosines:?}");
    assert_eq!(floats(&client.ok("/", sentences).await), cosines);

    let tokens = client.ok("/tokenize", json!({ "model": "ranker", "inputs": "Éb" })).await;
    assert_eq!(
        tokens[0][0],
        json!({ "id": 0, "text": "[CLS]", "special": true, "start": null, "stop": null })
    );
    assert_eq!(
        tokens[0][2],
        json!({ "id": 10, "text": "b", "special": false, "start": 2, "stop": 3 })
    );
    let plain = client
        .ok(
            "/tokenize?model=mood",
            json!({ "inputs": ["a".repeat(70)], "add_special_tokens": false }),
        )
        .await;
    assert_eq!(plain[0].as_array().unwrap().len(), 70);

    let info = client.get("/models/owner/embed/info").await.body;
    assert_eq!(
        (&info["max_input_length"], &info["model_type"]),
        (&json!(40), &json!({ "embedding": { "pooling": "mean" } }))
    );
    assert_eq!(
        client.get("/info?model=mood").await.body["model_type"]["classifier"]["id2label"]["1"],
        "good"
    );
    assert_eq!(client.get("/health").await.status, 200);
}

#[tokio::test]
async fn every_rerank_route_gives_the_same_ranking() {
    let (client, texts) = (Client::of_all().await, ["the miller", "", "x"]);
    let tei =
        client.ok("/rerank", json!({ "query": "who", "texts": texts, "return_text": true })).await;
    let raw = client.ok("/", json!({ "query": "who", "texts": texts, "raw_scores": true })).await;
    let documents = json!([texts[0], { "text": texts[1], "title": "none" }, texts[2]]);
    let jina = client
        .ok(
            "/v1/rerank",
            json!({ "query": "who", "documents": documents, "return_documents": true }),
        )
        .await;
    let cohere = client
        .ok(
            "/v2/rerank",
            json!({ "model": "ranker", "query": "who", "documents": texts, "top_n": 2 }),
        )
        .await;

    for place in 0..3 {
        let (index, score) = (&tei[place]["index"], &tei[place]["score"]);
        let text = texts[index.as_u64().unwrap() as usize];
        assert_eq!(tei[place]["text"], text);
        let logit = raw[place]["score"].as_f64().unwrap();
        assert!((1.0 / (1.0 + (-logit).exp()) - score.as_f64().unwrap()).abs() < 1e-6);
        assert_eq!(
            jina["results"][place],
            json!({ "index": index, "relevance_score": score, "document": { "text": text } })
        );
        let expected = if place < 2 {
            json!({ "index": index, "relevance_score": score })
        } else {
            json!(null)
        };
        assert_eq!(cohere["results"][place], expected);
    }
    assert_eq!((&jina["usage"]["total_tokens"], &jina["model"]), (&json!(28), &json!("ranker")));
}

#[tokio::test]
async fn predict_has_the_shapes_of_tei_and_of_hugging_face() {
    let client = Client::of_all().await;
    let predict = async |body| client.ok("/predict?model=mood", body).await;
    let (one, pair) = (
        predict(json!({ "inputs": "a cat" })).await,
        predict(json!({ "inputs": ["a", "cat"] })).await,
    );
    assert_eq!((&one[0]["label"], one.as_array().unwrap().len()), (&json!("good"), 3));
    assert!(pair[0]["label"].is_string() && pair != one);
    assert_eq!(predict(json!({ "inputs": [["a cat"]] })).await, json!([one]));
    assert_eq!(predict(json!({ "inputs": [["a", "cat"]] })).await, json!([pair]));
    assert_eq!(
        predict(json!({ "inputs": "a cat", "parameters": { "top_k": 1 } })).await,
        json!([[one[0]]])
    );
    assert_eq!(
        client.ok("/models/mood", json!({ "inputs": ["a cat", "a cat"] })).await,
        json!([one, one])
    );
    assert_eq!(
        client.ok("/models/mood", json!({ "inputs": { "text": "a", "text_pair": "cat" } })).await,
        json!([pair])
    );
    let raw = predict(json!({ "inputs": "a cat", "raw_scores": true })).await;
    assert!((raw[0]["score"].as_f64().unwrap() - 0.729646).abs() < 1e-4);

    let request = json!({ "inputs": "é ada: lives in old lisbon. by the sea", "parameters": { "aggregation_strategy": "first" } });
    let mut entity = client.ok("/models/names", request).await[1].take();
    assert!(entity["score"].take().is_number());
    assert_eq!(
        entity,
        json!({ "entity_group": "X", "word": "ada", "start": 2, "end": 5, "score": null })
    );

    let mut green = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_pixel(2, 2, [0, 255, 0].into())
        .write_to(&mut green, image::ImageFormat::Png)
        .unwrap();
    let labels = client.send(Request::post("/"), green.get_ref().clone()).await.body;
    assert_eq!(labels[0]["label"], "green");
    assert_eq!(
        client
            .ok("/models/colours", json!({ "inputs": BASE64_STANDARD.encode(green.get_ref()) }))
            .await,
        labels
    );
}

#[tokio::test]
async fn a_task_is_also_a_model_of_the_open_inference_protocol() {
    let client = Client::of_all().await;
    let request = json!({ "inputs": [{ "name": "text", "datatype": "BYTES", "shape": [1], "data": ["a cat"] }] });
    for model in ["owner/embed", "owner%2Fembed", "owner/embed/versions/1"] {
        let reply = client.ok(&format!("/v2/models/{model}/infer"), request.clone()).await;
        assert_eq!(
            (&reply["model_name"], &reply["outputs"][0]["shape"]),
            (&json!("owner/embed"), &json!([1, 8]))
        );
        assert_eq!(client.get(&format!("/v2/models/{model}/ready")).await.status, 200);
        let output = client.get(&format!("/v2/models/{model}")).await.body["outputs"][0].take();
        assert_eq!(output, json!({ "name": "embedding", "datatype": "FP32", "shape": [-1, 8] }));
    }
}

#[tokio::test]
async fn the_openapi_document_has_routes_that_exist_and_schemas_that_resolve() {
    let client = Client::of_all().await;
    let document = client.get("/openapi.json").await.body;
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 17);
    for (path, methods) in paths {
        let path = path.replace("{model}", "mood");
        let reply = if methods["post"].is_null() {
            client.get(&path).await
        } else {
            client.post(&path, json!({})).await
        };
        let lacks_model = reply.body["error"]["code"] == "model_not_found";
        assert!([200, 400, 422].contains(&reply.status) || lacks_model, "{path}: {}", reply.status);
    }
    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
}
