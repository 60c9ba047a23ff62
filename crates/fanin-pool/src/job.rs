use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;
use tracing::Span;

use crate::CarriedSpan;
use crate::spin::spin_for_result;

pub(crate) type Work = Box<dyn FnOnce() + Send>;

/// Boxes `job` with the caller's span, which takes no room if nothing listens.
#[inline]
pub(crate) fn in_current_span(job: impl FnOnce() + Send + 'static) -> Work {
    match CarriedSpan::capture(Span::none) {
        Some(span) => Box::new(move || span.in_scope(|| contain(job))),
        None => Box::new(job),
    }
}

/// Logs a panic that no job's future can report, and goes on.
pub(crate) fn contain(work: impl FnOnce()) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { return };
    tracing::error!("work on a compute thread {}", JobError::from_panic(&*payload));
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
}

/// The result of [`Pool::spawn`](crate::Pool::spawn), or of an async launch.
///
/// # Cancel safety
/// Dropped before its job starts, the job never runs. Dropped later, the job runs to its end and
/// its result is discarded.
#[derive(Debug)]
#[must_use = "dropping a job before it starts cancels it"]
pub struct Job<T> {
    result: oneshot::Receiver<Result<T, JobError>>,
    /// Whether its first poll may spin for a moment.
    may_spin: bool,
}

impl<T: Send + 'static> Job<T> {
    pub(crate) fn new(job: impl FnOnce() -> T + Send + 'static, may_spin: bool) -> (Self, Work) {
        let (sender, receiver) = oneshot::channel();
        let span = CarriedSpan::capture(Span::none);
        let work = move || {
            if sender.is_closed() {
                return;
            }
            let result =
                catch_unwind(AssertUnwindSafe(move || CarriedSpan::within(span.as_ref(), job)));
            match result {
                Ok(output) => _ = sender.send(Ok(output)),
                // Sent before the payload is dropped, which may panic too.
                Err(payload) => _ = sender.send(Err(JobError::from_panic(&*payload))),
            }
        };
        (Self { result: receiver, may_spin }, Box::new(work))
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T, JobError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if std::mem::take(&mut self.may_spin) {
            spin_for_result(|| !self.result.is_empty());
        }
        Pin::new(&mut self.result).poll(cx).map(|sent| sent.unwrap_or(Err(JobError::refused())))
    }
}

/// A job panicked, or was refused because its pool had shut down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobError {
    panic: Option<String>,
}

impl JobError {
    pub(crate) fn refused() -> Self {
        Self { panic: None }
    }

    /// Describes a caught panic.
    #[doc(hidden)]
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self { panic: Some(text.unwrap_or("the payload is not a string").to_owned()) }
    }

    /// Whether the job ran and panicked.
    pub fn is_panic(&self) -> bool {
        self.panic.is_some()
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.panic {
            Some(message) => write!(f, "panicked: {message}"),
            None => f.write_str("the compute pool has shut down"),
        }
    }
}

impl std::error::Error for JobError {}
