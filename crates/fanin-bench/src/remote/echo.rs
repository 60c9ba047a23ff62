//! A bare tonic echo, written as tonic's generated code would be.

use std::convert::Infallible;
use std::net::SocketAddr;

use tokio::net::TcpListener;
use tonic::codegen::{BoxFuture, Context, Poll, Service, http};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

#[derive(Clone, prost::Message)]
struct Floats {
    #[prost(float, repeated, tag = "1")]
    values: Vec<f32>,
}

#[derive(Clone)]
struct Echo;

impl tonic::server::NamedService for Echo {
    const NAME: &'static str = "bench.Echo";
}

impl tonic::server::UnaryService<Floats> for Echo {
    type Response = Floats;
    type Future = std::future::Ready<Result<tonic::Response<Floats>, tonic::Status>>;

    fn call(&mut self, request: tonic::Request<Floats>) -> Self::Future {
        std::future::ready(Ok(tonic::Response::new(request.into_inner())))
    }
}

impl Service<http::Request<tonic::body::Body>> for Echo {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        Box::pin(async {
            Ok(tonic::server::Grpc::new(ProstCodec::default()).unary(Self, request).await)
        })
    }
}

pub(super) async fn serve() -> anyhow::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, incoming) =
        (listener.local_addr()?, TcpIncoming::from(listener).with_nodelay(Some(true)));
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(Echo, incoming));
    Ok(address)
}

#[derive(Clone)]
pub(super) struct Client(tonic::client::Grpc<Channel>);

impl Client {
    pub(super) async fn connect(address: &str) -> anyhow::Result<Self> {
        Ok(Self(tonic::client::Grpc::new(
            Endpoint::from_shared(format!("http://{address}"))?.connect().await?,
        )))
    }

    pub(super) async fn echo(&mut self, values: Vec<f32>) -> anyhow::Result<Vec<f32>> {
        self.0.ready().await?;
        let (request, path) = (tonic::Request::new(Floats { values }), "/bench.Echo/Echo".parse()?);
        let answer: tonic::Response<Floats> =
            self.0.unary(request, path, ProstCodec::default()).await?;
        Ok(answer.into_inner().values)
    }
}
