use std::fmt;
use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll};

use fanin_pool::Proven;
use futures::FutureExt;
use futures::future::{BoxFuture, FusedFuture};
use tokio::sync::oneshot;

use crate::engine::{Interruption, Lease};
use crate::{Error, ErrorKind, Outputs, Result};

/// A label for a run, carried by its span, its calls, its outputs and its error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(u64);

impl From<u64> for RunId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl From<RunId> for u64 {
    fn from(id: RunId) -> Self {
        id.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A run in progress, from [`Plan::run`](crate::Plan::run). It advances whether or not it is
/// polled, and resolves to its outputs or its first error.
///
/// # Cancel safety
/// Dropping it cancels the run: no further node starts, and pending kernels' futures are dropped.
/// Work that is already on a thread or a device drains in the background. Polling `&mut run` in a
/// `select!` loses nothing.
#[must_use = "dropping a run cancels it"]
pub struct Run {
    id: RunId,
    answer: oneshot::Receiver<Result<Outputs>>,
    /// Weak, because the run ends when its lease is dropped.
    lease: Proven<Weak<Lease>>,
    /// The deadline and the caller's token. Nodes watch them too, but only this reaches the caller
    /// when a kernel blocks its Tokio worker. The mutex is never locked: it only makes `Run` `Sync`.
    alarm: Option<parking_lot::Mutex<BoxFuture<'static, Interruption>>>,
}

impl Run {
    pub(crate) fn new(
        id: RunId,
        answer: oneshot::Receiver<Result<Outputs>>,
        lease: Weak<Lease>,
        alarm: Option<BoxFuture<'static, Interruption>>,
    ) -> Self {
        Self { id, answer, lease: Proven::new(lease), alarm: alarm.map(Into::into) }
    }

    #[cold]
    pub(crate) fn refused(id: RunId, error: Error) -> Self {
        let (sender, answer) = oneshot::channel();
        _ = sender.send(Err(error.in_run(id)));
        Self::new(id, answer, Weak::new(), None)
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outputs>> {
        let answer = std::task::ready!(self.answer.poll_unpin(cx));
        self.lease = Proven::new(Weak::new());
        self.alarm = None;
        Poll::Ready(answer.unwrap_or_else(|_| {
            let message = "a kernel's destructor panicked while the run was ending";
            Err(Error::new(ErrorKind::Panicked, message).in_run(self.id))
        }))
    }
}

impl Future for Run {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Poll::Ready(answer) = self.poll_answer(cx) {
            return Poll::Ready(answer);
        }
        let Some(alarm) = &mut self.alarm else { return Poll::Pending };
        let cause = std::task::ready!(alarm.get_mut().poll_unpin(cx));
        self.alarm = None;
        if let Some(lease) = self.lease.upgrade() {
            lease.interrupt(cause);
        }
        self.poll_answer(cx)
    }
}

impl FusedFuture for Run {
    fn is_terminated(&self) -> bool {
        self.answer.is_terminated()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.upgrade() {
            lease.fail(Error::new(ErrorKind::Cancelled, "the run was dropped"));
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("id", &self.id).finish_non_exhaustive()
    }
}
