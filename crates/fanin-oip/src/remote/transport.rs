//! One HTTP/2 connection under tonic's client, made anew when it has closed.
//!
//! tonic's own channel passes a call through two more tasks, and sends its headers and its body in separate
//! writes, which wakes the server twice.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use h2::client::SendRequest;
use http::Uri;
use http_body::Frame;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::tls::Tls;

/// Probes have a connection of their own, so only this shows that the one for calls has been cut.
const KEEPALIVE: Duration = Duration::from_secs(15);
const WINDOW: u32 = 8 << 20;

type Error = Box<dyn std::error::Error + Send + Sync>;
/// All calls that find no connection wait for the same attempt.
type Attempt = Shared<BoxFuture<'static, Result<SendRequest<Bytes>, Arc<io::Error>>>>;

#[derive(Clone)]
pub(super) struct Address {
    pub(super) uri: Uri,
    pub(super) tls: Option<Tls>,
}

#[derive(Clone)]
pub(super) struct Transport(Arc<(Address, Mutex<Option<Attempt>>)>);

impl Transport {
    pub(super) fn new(address: Address) -> Self {
        Self(Arc::new((address, Mutex::default())))
    }

    /// Makes the next call connect anew.
    pub(super) fn hang_up(&self) {
        *self.0.1.lock() = None;
    }

    async fn sender(&self) -> Result<SendRequest<Bytes>, Error> {
        let (address, current) = &*self.0;
        let attempt =
            current.lock().get_or_insert_with(|| connect(address.clone()).boxed().shared()).clone();
        let sender = async { Ok::<_, Error>(attempt.clone().await?.ready().await?) }.await;
        if sender.is_err() {
            current.lock().take_if(|current| current.ptr_eq(&attempt));
        }
        sender
    }

    async fn send(
        self,
        request: http::Request<tonic::body::Body>,
    ) -> Result<http::Response<Incoming>, Error> {
        let (head, body) = request.into_parts();
        let message = body.collect().await?.to_bytes();
        // The last connection may have closed since, and nothing has been sent on it.
        let mut sender = match self.sender().await {
            Err(error) if error.is::<h2::Error>() => self.sender().await?,
            sender => sender?,
        };
        let (response, mut stream) =
            sender.send_request(http::Request::from_parts(head, ()), false)?;
        // If the server has refused already, its response says why.
        _ = stream.send_data(message, true);
        Ok(response.await?.map(Incoming))
    }
}

async fn connect(Address { uri, tls }: Address) -> Result<SendRequest<Bytes>, Arc<io::Error>> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let stream =
        TcpStream::connect((host, uri.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 })))
            .await?;
    stream.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3);
    SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    Ok(match tls {
        Some(tls) => handshake(tls.connect(host, stream).await?).await?,
        None => handshake(stream).await?,
    })
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<SendRequest<Bytes>> {
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(WINDOW).initial_connection_window_size(WINDOW).enable_push(false);
    // Until the server has said how many streams it takes.
    builder.initial_max_send_streams(1).max_header_list_size(16 << 10);
    let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
    // It ends after the last sender and the last call.
    tokio::spawn(connection);
    Ok(sender)
}

impl tower_service::Service<http::Request<tonic::body::Body>> for Transport {
    type Response = http::Response<Incoming>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        self.clone().send(request).boxed()
    }
}

pub(super) struct Incoming(h2::RecvStream);

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if let Some(data) = ready!(self.0.poll_data(cx)?) {
            self.0.flow_control().release_capacity(data.len())?;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        Poll::Ready(ready!(self.0.poll_trailers(cx)?).map(|trailers| Ok(Frame::trailers(trailers))))
    }
}
