use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Span, dispatcher};

/// A `tracing` span with its subscriber, to carry to a thread or task that has neither.
///
/// A span alone is not enough: events go to the thread's default subscriber, and so do the
/// notices that close a span's parents. This enters and drops the span under its own.
#[doc(hidden)]
#[derive(Debug)]
pub struct CarriedSpan {
    span: Span,
    dispatch: Dispatch,
}

impl CarriedSpan {
    /// Carries the span that `make` returns, or the current one if that is disabled. `None`, at
    /// next to no cost, if no subscriber listens.
    #[inline]
    pub fn capture(make: impl FnOnce() -> Span) -> Option<Self> {
        if LevelFilter::current() == LevelFilter::OFF {
            return None;
        }
        let dispatch = dispatcher::get_default(|current| {
            (!current.is::<NoSubscriber>()).then(|| current.clone())
        })?;
        Some(Self { span: make().or_current(), dispatch })
    }

    /// Runs `work` inside the span, with the span's subscriber as the default.
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        dispatcher::with_default(&self.dispatch, || self.span.in_scope(work))
    }

    /// Runs `work` inside whatever [`CarriedSpan::capture`] returned.
    #[inline]
    pub fn within<R>(span: Option<&Self>, work: impl FnOnce() -> R) -> R {
        match span {
            Some(span) => span.in_scope(work),
            None => work(),
        }
    }
}

impl Drop for CarriedSpan {
    fn drop(&mut self) {
        let span = std::mem::replace(&mut self.span, Span::none());
        dispatcher::with_default(&self.dispatch, || drop(span));
    }
}
