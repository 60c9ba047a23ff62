//! Chats and completions, whole and streamed.

use axum::body::Body;
use axum::http::Request;
use fanin::Executor;
use fanin_api::Server;
use fanin_models::Generator;
use fanin_models::test::TinyDecoder;
use fanin_onnx::Embedded;
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::support::Client;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

async fn start() -> (Client, Generator) {
    let (folder, executor) = (
        tempfile::tempdir().unwrap(),
        Executor::builder().device("cpu", Embedded::new().threads(1)),
    );
    let path = TinyDecoder::new("Llama").write(folder.path().join("tiny")).unwrap();
    let generator = Generator::load(&executor.build().unwrap(), path).await.unwrap();
    (Client::new(Server::builder(), [generator.clone().into()]), generator)
}

fn chat(more: Value) -> Value {
    let mut body = json!({ "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 9, "ignore_eos": true });
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

async fn open(client: &Client, path: &str, body: Value) -> Body {
    let request = Request::post(path).body(Body::from(body.to_string())).unwrap();
    let response = client.api.router::<()>().oneshot(request).await.unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    response.into_body()
}

async fn events(body: Body) -> Vec<Value> {
    let text =
        String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    let chunks = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    chunks
        .filter_map(|it| it.strip_prefix("data: "))
        .map(|it| serde_json::from_str(it).unwrap())
        .collect()
}

#[tokio::test]
async fn a_chat_is_the_same_whole_and_streamed() {
    let (client, generator) = start().await;
    let expected = generator.chat(["hi"]).max_tokens(9).await.unwrap().text;
    let parts = json!([{ "role": "user", "content": [{ "type": "text", "text": "hi" }] }]);
    let neutral = json!({ "messages": parts, "tools": [], "logprobs": false, "stop": [], "user": "u", "seed": null });
    let reply = client.ok(CHAT, chat(neutral)).await;
    let message = json!({ "role": "assistant", "content": expected });
    assert_eq!(
        reply["choices"],
        json!([{ "index": 0, "message": message, "logprobs": null, "finish_reason": "length" }])
    );
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!("tiny")));
    assert_eq!(
        ["prompt_tokens", "completion_tokens", "total_tokens"].map(|it| reply["usage"][it].clone()),
        [20, 9, 29]
    );

    let streamed = chat(json!({ "stream": true, "stream_options": { "include_usage": true } }));
    let all = events(open(&client, CHAT, streamed).await).await;
    let [first, pieces @ .., last, usage] = &all[..] else { panic!("{all:?}") };
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(
        pieces
            .iter()
            .map(|it| it["choices"][0]["delta"]["content"].as_str().unwrap())
            .collect::<String>(),
        expected
    );
    assert_eq!(
        (&last["choices"][0]["finish_reason"], &usage["choices"]),
        (&json!("length"), &json!([]))
    );
    assert!(usage["usage"] == reply["usage"] && all.iter().all(|it| it["id"] == first["id"]));
}

#[tokio::test]
async fn each_prompt_gets_n_choices() {
    let (client, _) = start().await;
    let mut body = json!({ "prompt": ["ab", "cde"], "n": 2, "seed": -1, "ignore_eos": true });
    let reply = client.ok(TEXT, body.clone()).await;
    assert_eq!(
        (&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]),
        (&json!(5), &json!(64))
    );
    assert_ne!(reply["choices"][0]["text"], reply["choices"][1]["text"]);

    (body["stream"], body["prompt"]) = (json!(true), json!([[97, 98], [99, 100, 101]]));
    let mut texts = vec![String::new(); 4];
    for event in events(open(&client, TEXT, body).await).await {
        let choice = &event["choices"][0];
        texts[choice["index"].as_u64().unwrap() as usize] += choice["text"].as_str().unwrap();
    }
    assert!(texts.iter().enumerate().all(|(index, text)| reply["choices"][index]["text"] == *text));
}

#[tokio::test]
async fn what_is_not_supported_or_does_not_fit_is_a_400() {
    let (client, _) = start().await;
    let message = |message: Value| json!({ "messages": [message] });
    for (more, expected) in [
        (json!({ "tools": [{ "type": "function" }] }), "`tools` is not supported"),
        (json!({ "logprobs": true }), "`logprobs` is not supported"),
        (json!({ "logit_bias": { "5": 1 } }), "`logit_bias` is not supported"),
        (json!({ "min_p": 0.1 }), "`min_p`"),
        (json!({ "temperature": -1 }), "`temperature` is -1"),
        (json!({ "max_tokens": -1 }), "JSON: max_tokens: invalid value"),
        (json!({ "n": 0 }), "from 1 to 128"),
        (json!({ "n": 1_u64 << 60 }), "from 1 to 128"),
        (json!({ "prompt": "a" }), "takes no `prompt`"),
        (json!({ "response_format": { "type": "grammar" } }), "\"grammar\" is not supported"),
        (
            json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": { "type": "nothing" } } } }),
            "JSON schema",
        ),
        (message(json!({ "role": "tool", "content": "1" })), "\"tool\" is not supported"),
        (message(json!({ "role": "user" })), "no `content`"),
        (
            message(json!({ "role": "user", "content": [{ "type": "image_url" }] })),
            "\"image_url\" is not supported",
        ),
        (
            message(json!({ "role": "user", "content": "a".repeat(250) })),
            "268 tokens, and the model has room for 256",
        ),
    ] {
        for is_streamed in [false, true] {
            let mut body = chat(more.clone());
            body["stream"] = is_streamed.into();
            let reply = client.post(CHAT, body).await;
            let text = reply.body["error"]["message"].as_str().unwrap();
            assert!(reply.status == 400 && text.contains(expected), "{more}: {text}");
        }
    }
}

#[tokio::test]
async fn a_drain_waits_for_a_stream_and_a_failure_is_its_last_event() {
    let (client, generator) = start().await;
    let long = chat(json!({ "stream": true, "max_tokens": 200 }));
    let (cancelled, left) =
        (open(&client, CHAT, long.clone()).await, open(&client, CHAT, long).await);
    let mut drained = client.api.server().drain().boxed();
    generator.plan().executor().cancel_runs();
    let all = events(cancelled).await;
    assert!(
        all.last().unwrap()["error"]["message"].as_str().unwrap().contains("cancel"),
        "{all:?}"
    );

    let mut left = left.into_data_stream();
    assert!(left.next().await.is_some() && (&mut drained).now_or_never().is_none());
    drop(left);
    drained.await;
}
