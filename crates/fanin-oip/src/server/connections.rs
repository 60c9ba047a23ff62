//! Accepts connections, bounds them, and ends them.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use futures::future::OptionFuture;
use futures::{FutureExt, TryFutureExt};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::activity::Activity;
use super::{GrpcService, Server, rest};

const LONGEST_HEAD: usize = 16 << 10;
const MOST_STREAMS: u32 = 256;
/// A stream may be idle for good, so only this shows that its client has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
/// A connection that has been told to close gets this many of the client's time-outs to read its answers.
const TIMEOUTS_TO_READ: u32 = 10;

/// Where [`Server::serve`] listens. Bind them to `127.0.0.1` unless other machines are to connect.
#[derive(Debug, Default)]
#[must_use]
pub struct Listeners {
    http: Option<TcpListener>,
    grpc: Option<TcpListener>,
    routes: Router,
    #[cfg(feature = "tls")]
    tls: Option<super::Tls>,
}

impl Listeners {
    /// None.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves REST there.
    pub fn http(self, listener: TcpListener) -> Self {
        Self { http: Some(listener), ..self }
    }

    /// Serves these routes too, beside the server's own REST routes. They can use [`Server::accept`].
    pub fn routes(self, routes: Router) -> Self {
        Self { routes: self.routes.merge(routes), ..self }
    }

    /// Serves gRPC there.
    pub fn grpc(self, listener: TcpListener) -> Self {
        Self { grpc: Some(listener), ..self }
    }

    /// Takes only TLS connections, on both listeners.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: super::Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }
}

#[derive(Clone)]
enum Protocol {
    Rest(Router),
    Grpc(GrpcService),
}

impl Server {
    /// Serves until `stop` resolves. Then it [drains](Server::drain), still answering probes, closes its
    /// connections and returns, within the [limit](super::ServerBuilder::drain_timeout).
    ///
    /// # Cancel safety
    /// Dropping the future closes the connections at once.
    pub async fn serve(&self, listeners: Listeners, stop: impl Future<Output = ()>) {
        let (mut connections, closing) = (JoinSet::new(), CancellationToken::new());
        #[cfg(feature = "tls")]
        let tls = listeners.tls.clone();
        let Listeners { http, grpc, routes, .. } = listeners;
        let routes = rest::with_fallbacks(routes.merge(self.router()).merge(self.metrics_router()));
        let listeners = [(http, Protocol::Rest(routes)), (grpc, Protocol::Grpc(self.grpc()))];
        let limit = self.0.limits.drain;
        let mut drained = pin!(async {
            stop.await;
            let start = tokio::time::Instant::now();
            _ = tokio::time::timeout(limit, self.drain()).await;
            limit.saturating_sub(start.elapsed())
        });
        let left = loop {
            let [first, second] = listeners.each_ref().map(|(listener, protocol)| {
                OptionFuture::from(
                    listener
                        .as_ref()
                        .map(|it| it.accept().map_ok(move |(stream, _)| (stream, protocol))),
                )
            });
            let accepted = tokio::select! {
                left = &mut drained => break left,
                Some(accepted) = first => accepted,
                Some(accepted) = second => accepted,
            };
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, protocol)) if connections.len() < self.0.limits.connections => {
                    _ = stream.set_nodelay(true);
                    _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
                    let (protocol, patience, closing) =
                        (protocol.clone(), self.0.limits.patience, closing.clone());
                    #[cfg(feature = "tls")]
                    if let Some(tls) = &tls {
                        connections.spawn(tls_connection(
                            stream,
                            tls.clone(),
                            protocol,
                            patience,
                            closing,
                        ));
                        continue;
                    }
                    connections.spawn(connection(stream, protocol, patience, closing));
                }
                Ok(_) => tracing::debug!("refused a connection over the limit"),
                // As when the process has no descriptors left, which passes.
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        };
        drop(listeners);
        closing.cancel();
        let closed = async { while connections.join_next().await.is_some() {} };
        if tokio::time::timeout(left, closed).await.is_err() {
            tracing::warn!(
                "dropped {} connections that had not finished within {limit:?}",
                connections.len()
            );
        }
    }
}

#[cfg(feature = "tls")]
async fn tls_connection(
    stream: tokio::net::TcpStream,
    tls: super::Tls,
    protocol: Protocol,
    patience: Duration,
    closing: CancellationToken,
) {
    match closing.run_until_cancelled(tokio::time::timeout(patience, tls.accept(stream))).await {
        Some(Ok(Ok(stream))) => connection(stream, protocol, patience, closing).await,
        Some(Ok(Err(cause))) => tracing::debug!("a TLS handshake failed: {cause}"),
        Some(Err(_)) | None => {}
    }
}

async fn connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    patience: Duration,
    closing: CancellationToken,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(4 * LONGEST_HEAD);
    builder.http2().max_concurrent_streams(MOST_STREAMS).max_header_list_size(LONGEST_HEAD as u32);

    let activity = Activity::default();
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let (unanswered, activity) = (activity.request(), activity.clone());
        let answer = match protocol.clone() {
            Protocol::Rest(mut router) => router.call(request).left_future(),
            Protocol::Grpc(mut grpc) => {
                grpc.call(request).map_ok(|it| it.map(axum::body::Body::new)).right_future()
            }
        };
        answer.map(move |answer: Result<_, Infallible>| {
            drop(unanswered);
            answer.map(|it| it.map(|body| activity.watch(body)))
        })
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let (mut seen, mut idle_ticks, mut is_closing) = (0, 0, false);
    loop {
        tokio::select! {
            _ = &mut connection => return,
            () = closing.cancelled(), if !is_closing => {}
            () = tokio::time::sleep(patience / 2) => {
                let count = activity.events();
                let is_idle = std::mem::replace(&mut seen, count) == count && !activity.is_client_waiting();
                idle_ticks = if is_idle { idle_ticks + 1 } else { 0 };
                if idle_ticks < 2 {
                    continue;
                }
            }
        }
        // One that has never asked has nothing to read.
        if activity.events() == 0 || idle_ticks > 2 * TIMEOUTS_TO_READ {
            return;
        } else if !std::mem::replace(&mut is_closing, true) {
            connection.as_mut().graceful_shutdown();
        }
    }
}
