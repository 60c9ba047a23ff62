use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request};
use fanin::{Executor, Spec};
use fanin_api::{Api, Server, ServerBuilder};
use fanin_models::test::TinyModel;
use fanin_models::{LoadedTask, Pretrained};
use fanin_onnx::Embedded;
use fanin_onnx::test::ModelBuilder;
use serde_json::{Value, json};
use tower::ServiceExt;

pub async fn load(executor: &Executor, name: &str, model: TinyModel) -> LoadedTask {
    let folder = tempfile::tempdir().unwrap();
    let model = Pretrained::new(model.write(folder.path()).unwrap()).name(name);
    model.read().await.unwrap().load(executor).await.unwrap()
}

/// It tells which channel is the brightest.
async fn colours(executor: &Executor) -> LoadedTask {
    let (folder, model) =
        (tempfile::tempdir().unwrap(), ModelBuilder::new().input("pixels", Spec::f32()));
    let write =
        |name: &str, contents: &[u8]| std::fs::write(folder.path().join(name), contents).unwrap();
    write(
        "model.onnx",
        &model.operator("Flatten", ["pixels"], "logits").output("logits", Spec::f32()).to_bytes(),
    );
    write(
        "config.json",
        br#"{"model_type": "vit", "architectures": ["ViTForImageClassification"]}"#,
    );
    write("preprocessor_config.json", br#"{"size": 1}"#);
    let model = Pretrained::new(folder.path()).name("colours").labels(["red", "green", "blue"]);
    model.read().await.unwrap().load(executor).await.unwrap()
}

pub struct Client {
    pub api: Api,
    router: Router,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Client {
    pub fn new(server: ServerBuilder, models: impl IntoIterator<Item = LoadedTask>) -> Self {
        let api = Api::new(server, models).unwrap();
        Self { router: api.router().merge(api.server().router()), api }
    }

    /// One model for each task.
    pub async fn of_all() -> Self {
        let executor =
            Executor::builder().device("cpu", Embedded::new().threads(1)).build().unwrap();
        let models = [
            load(&executor, "owner/embed", TinyModel::new("BertModel")).await,
            load(&executor, "ranker", TinyModel::new("BertForSequenceClassification")).await,
            load(
                &executor,
                "mood",
                TinyModel::new("BertForSequenceClassification").labels(["bad", "good", "so-so"]),
            )
            .await,
            load(
                &executor,
                "names",
                TinyModel::new("BertForTokenClassification").labels(["O", "B-X", "I-X"]),
            )
            .await,
            colours(&executor).await,
        ];
        Self::new(Server::builder(), models)
    }

    pub async fn send(
        &self,
        request: axum::http::request::Builder,
        body: impl Into<Body>,
    ) -> Reply {
        let (head, body) = self
            .router
            .clone()
            .oneshot(request.body(body.into()).unwrap())
            .await
            .unwrap()
            .into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let body =
            if body.is_empty() { json!(null) } else { serde_json::from_slice(&body).unwrap() };
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.send(Request::post(path), body.to_string()).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(Request::get(path), "").await
    }

    pub async fn ok(&self, path: &str, body: Value) -> Value {
        let Reply { status, body, .. } = self.post(path, body).await;
        assert_eq!(status, 200, "{path}: {body}");
        body
    }
}
