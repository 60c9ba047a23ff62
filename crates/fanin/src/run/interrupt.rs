//! How a run ends though no node has failed: by its deadline, or by a token.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;

use futures::FutureExt;
use futures::future::{select, select_all};
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until};

use super::RunState;
use crate::base::now_on;
use crate::kernel::Activity;
use crate::{CancellationToken, Error, ErrorKind};

impl RunState {
    /// The time, from any thread, if the run has a deadline.
    #[inline]
    pub(super) fn now_if_deadline(&self) -> Option<Instant> {
        self.params.deadline.map(|_| now_on(&self.params.runtime))
    }

    /// Whether it has failed or is interrupted.
    #[inline]
    pub(super) fn has_ended_at(&self, now: Option<Instant>) -> bool {
        self.has_failed() || self.is_interrupted_at(now)
    }

    /// Whether it is cancelled, or past its deadline at `now`. That may be `None` if it has no deadline.
    #[inline]
    fn is_interrupted_at(&self, now: Option<Instant>) -> bool {
        self.params.token.is_cancelled_from_outside() || self.has_expired_at(now)
    }

    #[inline]
    fn has_expired_at(&self, now: Option<Instant>) -> bool {
        self.params.deadline.is_some() && now >= self.params.deadline
    }

    /// Fails the run if it is cancelled or past its deadline. Any thread may call this.
    pub(crate) fn fail_if_interrupted(&self) {
        self.fail_if_interrupted_at(self.now_if_deadline());
    }

    #[inline]
    pub(super) fn fail_if_interrupted_at(&self, now: Option<Instant>) {
        if !self.has_failed() && self.is_interrupted_at(now) {
            self.fail(self.interruption(self.has_expired_at(now)));
        }
    }

    #[cold]
    fn interruption(&self, has_expired: bool) -> Error {
        // A parent that expires cancels its children, who have the same deadline.
        if self.params.token.is_cancelled_from_outside() && (self.lineage.is_none() || !has_expired)
        {
            return self
                .lineage
                .as_ref()
                .and_then(|it| it.sequence_failure())
                .unwrap_or_else(Error::cancelled);
        }
        if self.is_queued() {
            let message = "the run's deadline passed while it waited for admission";
            return Error::new(ErrorKind::DeadlineExceeded, message);
        }
        let error = Error::new(ErrorKind::DeadlineExceeded, "the run's deadline passed");
        match self.nodes(Activity::Calling).chain(self.nodes(Activity::Queued)).next() {
            Some(slow) => error.at_node(slow),
            None => error,
        }
    }

    /// Resolves once the run has failed, and fails it if it is interrupted. A task of the run awaits this beside
    /// whatever it waits for, so the deadline holds even if nobody polls the `Run`.
    pub(super) async fn failed(&self) {
        cancelled_or_expired(self.params.token.get(), self.params.deadline).await;
        self.fail_if_interrupted();
    }

    /// Starts a task that watches for an interruption when no node does: for a call that outlives its reply, or
    /// because `other_tokens` cancel the run too. Once is enough.
    #[cold]
    pub(super) fn watch(self: &Arc<Self>, other_tokens: Vec<CancellationToken>) {
        let (watcher, run_is_over) = oneshot::channel();
        if self.on_demand.watcher.set(watcher).is_err() {
            return;
        }
        let (token, deadline) = (self.params.token.get().clone(), self.params.deadline);
        let mut run = Watched { run: Arc::downgrade(self), other_tokens };
        run.pass_on_cancellation(&token);
        self.plan.shared.spawn(&self.params.runtime, async move {
            let tokens = run.other_tokens.iter().chain([&token]);
            select(
                run_is_over,
                select_all(tokens.map(|it| Box::pin(cancelled_or_expired(it, deadline)))),
            )
            .await;
            run.pass_on_cancellation(&token);
            if let Some(run) = std::mem::take(&mut run.run).upgrade() {
                run.fail_if_interrupted();
                run.note_if_work_outlives_reply();
            }
        });
    }
}

/// As a `RunGuard`, for a task that must not keep its run from ending.
struct Watched {
    run: Weak<RunState>,
    other_tokens: Vec<CancellationToken>,
}

impl Watched {
    fn pass_on_cancellation(&self, own: &CancellationToken) {
        if self.run.strong_count() > 0
            && self.other_tokens.iter().any(CancellationToken::is_cancelled)
        {
            own.cancel();
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if let Some(run) = self.run.upgrade() {
            run.fail(Error::runtime_stopped());
        }
    }
}

async fn cancelled_or_expired(token: &CancellationToken, deadline: Option<Instant>) {
    // Boxed, to keep every node's task small. Unconstrained, or a kernel that uses up the task's budget would hide it.
    let mut timer = deadline
        .filter(|_| !token.is_cancelled())
        .map(|deadline| Box::pin(unconstrained(sleep_until(deadline))));
    let mut cancelled = pin!(token.cancelled());
    let either = poll_fn(|cx| match (cancelled.poll_unpin(cx), &mut timer) {
        (Poll::Pending, Some(timer)) => timer.poll_unpin(cx),
        (polled, _) => polled,
    });
    either.await;
}
