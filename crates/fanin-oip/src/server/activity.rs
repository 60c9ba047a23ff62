//! Whether a connection is waiting for the server, or the server for its client.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use hyper::body::{Body, Frame, SizeHint};

/// Its clones can be counted apart from those of an [`Activity`].
#[derive(Clone, Default)]
pub(super) struct Token(Arc<()>);

/// Of one connection. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Activity {
    /// Counts requests, and the parts of responses.
    events: Arc<AtomicU64>,
    /// Whatever the client is waiting for holds a clone of this.
    awaited: Arc<Token>,
}

impl Activity {
    /// Notes a request. The client waits for its response until the result is dropped.
    pub(super) fn request(&self) -> Token {
        self.events.fetch_add(1, Relaxed);
        Token::clone(&self.awaited)
    }

    pub(super) fn events(&self) -> u64 {
        self.events.load(Relaxed)
    }

    pub(super) fn is_client_waiting(&self) -> bool {
        Arc::strong_count(&self.awaited.0) > 1
    }

    /// A response may be a long stream, and is idle only while its client does not read it.
    pub(super) fn watch<B>(&self, body: B) -> Watched<B> {
        Watched { body, activity: self.clone(), _awaited: None }
    }
}

pub(super) struct Watched<B> {
    body: B,
    activity: Activity,
    _awaited: Option<Token>,
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let (awaited, polled) = (self.activity.request(), Pin::new(&mut self.body).poll_frame(cx));
        self._awaited = polled.is_pending().then_some(awaited);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
