//! Which path goes to which handler, in which API's dialect.

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::{Method, Uri, header};
use axum::response::Response;
use axum::routing::{any, get, on};
use fanin_oip::{Refusal, RefusalKind};
use futures::future::BoxFuture;
use serde::Deserialize;
use tracing::Instrument;

use crate::dialect::Dialect;
use crate::exchange::{Answer, Exchange, invalid};
use crate::models::Models;
use crate::{cohere, completions, hugging_face, openai, openapi, tei};

#[derive(Clone, Copy)]
enum Handler {
    /// A `POST` that runs a model.
    Inference(fn(Exchange) -> BoxFuture<'static, Answer>),
    /// A `GET`, which is given the model that its URL names.
    Query(fn(&Models, Option<&str>) -> Answer),
    /// The same, without a token.
    Probe(fn(&Models, Option<&str>) -> Answer),
}

macro_rules! inference {
    ($handler:path) => {
        Handler::Inference(|exchange| Box::pin($handler(exchange)))
    };
}

/// The routes that each model also has under `/models/NAME`.
const TEI: &[(&str, Handler)] = &[
    ("/", inference!(hugging_face::infer)),
    ("/embed", inference!(tei::embed)),
    ("/similarity", inference!(tei::similarity)),
    ("/rerank", inference!(tei::rerank)),
    ("/predict", inference!(hugging_face::predict)),
    ("/tokenize", inference!(tei::tokenize)),
    ("/info", Handler::Query(tei::info)),
    ("/health", Handler::Probe(tei::health)),
];

const OTHERS: &[(&str, Dialect, Handler)] = &[
    ("/v1/embeddings", Dialect::OpenAi, inference!(openai::embeddings)),
    ("/embeddings", Dialect::OpenAi, inference!(openai::embeddings)),
    ("/v1/chat/completions", Dialect::OpenAi, inference!(completions::chat)),
    ("/v1/completions", Dialect::OpenAi, inference!(completions::complete)),
    ("/v1/models", Dialect::OpenAi, Handler::Query(openai::models)),
    ("/v1/rerank", Dialect::Cohere, inference!(cohere::rerank)),
    ("/v2/rerank", Dialect::Cohere, inference!(cohere::rerank)),
    ("/openapi.json", Dialect::Tei, Handler::Query(openapi::document)),
];

type Shared = State<Arc<Models>>;
type Rest = Result<Path<String>, PathRejection>;

pub(crate) fn router() -> Router<Arc<Models>> {
    let all = TEI
        .iter()
        .map(|&(path, handler)| (path, Dialect::Tei, handler))
        .chain(OTHERS.iter().copied());
    let router = all.fold(Router::new(), |router, (path, dialect, handler)| {
        let method = handler.method().try_into().expect("axum knows GET and POST");
        let handle = async move |State(models): Shared, request: Request| {
            respond(dialect, handler.handle(models, None, request).await)
        };
        router.route(path, on(method, handle))
    });
    let describe = async |State(models): Shared, name: Rest, request: Request| {
        let described = async {
            Handler::Query(openai::model)
                .handle(models, Some(name.map_err(invalid)?.0), request)
                .await
        };
        respond(Dialect::OpenAi, described.await)
    };
    let of_one_model = async |State(models): Shared, rest: Rest, request: Request| {
        respond(Dialect::Tei, of_one_model(models, rest, request).await)
    };
    router.route("/v1/models/{*model}", get(describe)).route("/models/{*rest}", any(of_one_model))
}

/// For a server of its own. An application may have other routes under `/v1`.
pub(crate) fn unknown_to_openai() -> Router {
    let refuse = async |uri: Uri| Dialect::OpenAi.respond(&no_route(&uri));
    Router::new().route("/v1/{*rest}", any(refuse))
}

/// `rest` is a model's name, which may have a slash, and then one of TEI's paths.
async fn of_one_model(models: Arc<Models>, rest: Rest, request: Request) -> Answer {
    let Path(rest) = rest.map_err(invalid)?;
    let is_model = |name: &str| models.all().iter().any(|model| model.task().name() == name);
    let mut routes =
        TEI.iter().filter_map(|&(path, handler)| Some((rest.strip_suffix(path)?, handler)));
    let (name, handler) = routes.next().filter(|_| !is_model(&rest)).unwrap_or((&rest, TEI[0].1));
    if handler.method() != request.method() {
        return Err(Refusal::new(
            RefusalKind::WrongMethod,
            format_args!("this route takes no {}", request.method()),
        ));
    }
    handler.handle(models, Some(name.into()), request).await
}

fn no_route(uri: &Uri) -> Refusal {
    Refusal::new(
        RefusalKind::NoRoute,
        format_args!("there is no route {}; /openapi.json lists those that there are", uri.path()),
    )
}

fn respond(dialect: Dialect, answer: Answer) -> Response {
    answer.unwrap_or_else(|refusal| dialect.respond(&refusal))
}

impl Handler {
    fn method(self) -> Method {
        if let Self::Inference(_) = self { Method::POST } else { Method::GET }
    }

    async fn handle(
        self,
        models: Arc<Models>,
        in_path: Option<String>,
        request: Request,
    ) -> Answer {
        #[derive(Deserialize)]
        struct Choice {
            model: Option<String>,
        }
        let Query(Choice { model }) = Query::try_from_uri(request.uri()).map_err(invalid)?;
        let model = in_path.or(model);
        match self {
            Self::Inference(infer) => {
                let kind = request.headers().get(header::CONTENT_TYPE);
                let is_said_to_be_image =
                    kind.is_some_and(|it| it.as_bytes().starts_with(b"image/"));
                let request = models.server.accept(request).await?;
                let span = request.span().clone();
                infer(Exchange { models, request, model, is_said_to_be_image })
                    .instrument(span)
                    .await
            }
            Self::Query(answer) => {
                models.server.authenticate(request.headers())?;
                answer(&models, model.as_deref())
            }
            Self::Probe(answer) => answer(&models, model.as_deref()),
        }
    }
}
