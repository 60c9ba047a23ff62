use std::ptr;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Span, dispatcher};

/// A `tracing` span with its subscriber, to carry to a thread or task that has neither.
///
/// A span alone is not enough: events go to the thread's default subscriber, and so do the
/// notices that close a span's parents. So this makes a scoped subscriber the default while it enters or drops the span.
#[doc(hidden)]
#[derive(Debug)]
pub struct CarriedSpan {
    span: Span,
    /// `None` for the global subscriber, which every thread has. Making it a thread's default would write a counter
    /// that all threads share.
    scoped: Option<Dispatch>,
}

thread_local! {
    /// Where `tracing` keeps this thread's own default. It has no other way to tell that from the global one.
    static SCOPED_ADDRESS: usize =
        dispatcher::with_default(&Dispatch::none(), || dispatcher::get_default(address));
}

fn address(dispatch: &Dispatch) -> usize {
    ptr::from_ref(dispatch).addr()
}

impl CarriedSpan {
    /// Carries the span that `make` returns, or the current one if that is disabled. `None`, at
    /// next to no cost, if there is nothing to carry.
    #[inline]
    pub fn capture(make: impl FnOnce() -> Span) -> Option<Self> {
        if LevelFilter::current() == LevelFilter::OFF {
            return None;
        }
        let scoped_address = SCOPED_ADDRESS.with(|address| *address);
        let scoped = dispatcher::get_default(|current| {
            let is_scoped = address(current) == scoped_address;
            (!current.is::<NoSubscriber>()).then(|| is_scoped.then(|| current.clone()))
        })?;
        let span = make().or_current();
        (scoped.is_some() || !span.is_disabled()).then(|| Self { span, scoped })
    }

    /// Runs `work` inside the span, with the span's subscriber as the default.
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        let _default = self.scoped.as_ref().map(dispatcher::set_default);
        self.span.in_scope(work)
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
        let _default = self.scoped.as_ref().map(dispatcher::set_default);
        self.span = Span::none();
    }
}
