//! A node on a server that behaves as Triton's source says that it does.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use fanin::{ErrorKind, Plan, Priority, Retry, Signature, Spec};
use fanin_oip::Endpoints;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::server::TcpIncoming;

use crate::support::*;

struct Triton {
    requests: Mutex<Vec<Bytes>>,
    /// Each inference takes one before it answers.
    answers: Semaphore,
    is_restricted: bool,
    /// Closes its listener, and lets it finish the calls that it has.
    stop: CancellationToken,
}

impl Triton {
    async fn start(is_restricted: bool) -> (Arc<Self>, Plan) {
        let (requests, stop) = Default::default();
        let triton = Arc::new(Self { requests, answers: Semaphore::new(0), is_restricted, stop });
        let (listener, own) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), triton.clone());
        let endpoints = Endpoints::new([listener.local_addr().unwrap().to_string()]);
        let routes =
            axum::Router::new().fallback(async move |uri, body| own.answer(uri, body).await);
        let incoming = futures::StreamExt::take_until(
            TcpIncoming::from(listener),
            triton.stop.clone().cancelled_owned(),
        );
        let server = tonic::transport::Server::builder().add_routes(routes.into());
        tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));

        let signature = Signature::new().input("x", Spec::any()).output("y", Spec::any());
        let (endpoints, model) = (endpoints.probe_interval(Duration::ZERO), fanin_oip::model("m"));
        let plan =
            connect_with(endpoints, model.with_signature(signature), |it| it.retry(Retry::new(3)));
        (triton, plan.await.unwrap())
    }

    async fn answer(&self, uri: http::Uri, request: Bytes) -> Response {
        let message = match uri.path().rsplit('/').next() {
            Some("ModelInfer") => {
                self.requests.lock().push(request);
                if self.is_restricted {
                    let refusal =
                        "This protocol is restricted, expecting header 'triton-grpc-protocol-key'";
                    return Status::unavailable(refusal).into_http();
                }
                self.answers.acquire().await.unwrap().forget();
                tensor("y", "INT64", 1, &field(3, [4]))
            }
            Some("ModelReady") => vec![1 << 3, 1],
            // Two levels of priority.
            Some("ModelConfig") => field(1, field(11, [4 << 3, 2])),
            _ => Vec::new(),
        };
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = Full::<Bytes>::from(framed(&message));
        Body::new(body.with_trailers(std::future::ready(Some(Ok(trailers))))).into_response()
    }
}

#[tokio::test]
async fn a_call_finishes_on_a_server_that_has_closed_its_listener() {
    let (triton, plan) = Triton::start(false).await;
    let accepted = plan.run(x([1_u8]));
    until(|| triton.requests.lock().len() == 1).await;
    triton.stop.cancel();
    until(|| plan.check_ready().is_err()).await;
    triton.answers.add_permits(1);
    assert_eq!(accepted.await.unwrap().tensor("y").unwrap(), &[4_i64].into());
    assert_eq!(triton.requests.lock().len(), 1);
}

#[tokio::test]
async fn low_priority_is_the_models_own_lowest_level() {
    let (triton, plan) = Triton::start(false).await;
    triton.answers.add_permits(1);
    plan.run(x([1_u8]).priority(Priority::Low)).await.unwrap();
    let level = field(4, [field(1, "priority"), field(2, [2 << 3, 2])].concat());
    assert!(triton.requests.lock()[0].windows(level.len()).any(|it| it == level));
}

#[tokio::test]
async fn a_missing_header_is_named_and_not_retried() {
    let (triton, plan) = Triton::start(true).await;
    let error = apply(&plan, [1_u8]).await.unwrap_err();
    assert_eq!((error.kind(), triton.requests.lock().len()), (ErrorKind::KernelFailed, 1));
    assert!(error.to_string().contains("triton-grpc-protocol-key"), "{error}");
}
