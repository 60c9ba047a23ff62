//! The caller's end of a run.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::FusedFuture;
use tokio::sync::oneshot;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::RunState;
use super::timer::Timer;
use crate::graph::Key;
use crate::{CancellationToken, Error, ErrorKind, Outputs, Result, RunId};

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
    /// Weak, because only work holds a run (invariant 1).
    run: Weak<RunState>,
    /// Nodes watch the deadline and the token too, but only these reach the caller when a kernel blocks its Tokio
    /// worker.
    timer: Option<Timer>,
    cancelled: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

impl Run {
    #[inline]
    pub(super) fn new(
        run: &Arc<RunState>,
        answer: oneshot::Receiver<Result<Outputs>>,
        timer: Option<Timer>,
        token: Option<CancellationToken>,
    ) -> Self {
        let cancelled = token.map(|token| Box::pin(token.cancelled_owned()));
        Self { id: run.params.id, answer, run: Arc::downgrade(run), timer, cancelled }
    }

    #[cold]
    pub(crate) fn refused(id: RunId, error: Error) -> Self {
        Self::ended(id, Err(error.in_run(id)))
    }

    fn ended(id: RunId, result: Result<Outputs>) -> Self {
        let (sender, answer) = oneshot::channel();
        _ = sender.send(result);
        Self { id, answer, run: Weak::new(), timer: None, cancelled: None }
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// Waits for one of the run's outputs, and returns a clone of it as soon as its node has replied. The run goes on,
    /// and may still fail. Its [`Outputs`] have this value too.
    ///
    /// ```
    /// # use fanin::{Plan, Request};
    /// # async fn search(plan: Plan, request: Request) -> fanin::Result<()> {
    /// let mut run = plan.run(request);
    /// let hits: Vec<String> = run.output("hits").await?;
    /// println!("{hits:?}");
    /// let summary: String = run.await?.take("summary")?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The run's error if it has failed, and otherwise as [`Outputs::get`].
    ///
    /// # Panics
    /// If the run has been awaited to its end.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn output<T: Clone + 'static>(&mut self, key: impl Key<T>) -> Result<T> {
        poll_fn(move |cx| self.poll_output(&key, cx)).await
    }

    pub(crate) fn poll_output<T: Clone + 'static>(
        &mut self,
        key: &impl Key<T>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T>> {
        if let Poll::Ready(result) = self.poll_unpin(cx) {
            let value = result.as_ref().map_err(Error::clone).and_then(|it| it.read(key).cloned());
            *self = Self::ended(self.id, result);
            return Poll::Ready(value);
        }
        // A run that is gone is about to answer.
        let Some(run) = self.run.upgrade() else { return Poll::Pending };
        run.poll_output(&key.selector(), cx).map(|only| only.read(key).cloned())
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outputs>> {
        let answer = ready!(self.answer.poll_unpin(cx));
        (self.run, self.timer, self.cancelled) = (Weak::new(), None, None);
        Poll::Ready(answer.expect("a run answers before it ends"))
    }
}

impl Future for Run {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Poll::Ready(answer) = self.poll_answer(cx) {
            return Poll::Ready(answer);
        }
        let is_cancelled = self.cancelled.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready());
        let interrupted = match &mut self.timer {
            _ if is_cancelled => Ok(()),
            Some(timer) => ready!(timer.poll(cx)),
            None => return Poll::Pending,
        };
        (self.timer, self.cancelled) = (None, None);
        match (self.run.upgrade(), interrupted) {
            (Some(run), Ok(())) => run.fail_if_interrupted(),
            (Some(run), Err(error)) => run.fail(error),
            (None, _) => {}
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
        if let Some(run) = self.run.upgrade() {
            run.fail(Error::new(ErrorKind::Cancelled, "the run was dropped"));
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("id", &self.id).finish_non_exhaustive()
    }
}
