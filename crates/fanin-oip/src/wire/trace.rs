//! The headers that carry a trace from a client to a server.
//!
//! Where spans go to OpenTelemetry, each side names its own span as the parent. Otherwise the headers pass unchanged.

use fanin::trace::TraceContext;
use http::{HeaderMap, HeaderValue};

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

pub(crate) fn extract(headers: &HeaderMap) -> Option<TraceContext> {
    let parent = headers.get(PARENT)?.to_str().ok()?;
    let state: Vec<_> = headers.get_all(STATE).iter().filter_map(|it| it.to_str().ok()).collect();
    TraceContext::new(parent, &state.join(","))
}

pub(crate) fn inject(of_run: Option<&TraceContext>, headers: &mut HeaderMap) {
    #[cfg(feature = "opentelemetry")]
    let of_span = exported::of_current_span(of_run);
    #[cfg(feature = "opentelemetry")]
    let of_run = of_span.as_ref().or(of_run);
    for (name, text) in of_run.iter().flat_map(|it| [(PARENT, it.parent()), (STATE, it.state())]) {
        if let Some(value) = HeaderValue::from_str(text).ok().filter(|it| !it.is_empty()) {
            headers.insert(name, value);
        }
    }
}

/// The span of one request that a server has received.
pub(crate) fn server_span(method: &str, context: Option<&TraceContext>) -> tracing::Span {
    let traceparent = context.map(TraceContext::parent);
    let span = tracing::info_span!(
        "request",
        traceparent,
        model = tracing::field::Empty,
        refusal = tracing::field::Empty,
        otel.name = method,
        otel.kind = "server",
        otel.status_code = tracing::field::Empty,
    );
    #[cfg(feature = "opentelemetry")]
    if let Some(context) = context {
        exported::set_parent(&span, context);
    }
    span
}

#[cfg(feature = "opentelemetry")]
mod exported {
    use std::collections::HashMap;

    use opentelemetry::propagation::TextMapPropagator;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{PARENT, STATE, TraceContext};

    /// `None` if the span is not exported, or is of another trace than the run, as in a batch.
    pub(super) fn of_current_span(of_run: Option<&TraceContext>) -> Option<TraceContext> {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
        let own = TraceContext::new(headers.get(PARENT)?, headers.get(STATE).map_or("", |it| it))?;
        let has_own_trace =
            |it: &TraceContext| it.parent().split('-').nth(1) == own.parent().split('-').nth(1);
        of_run.is_none_or(has_own_trace).then_some(own)
    }

    pub(super) fn set_parent(span: &Span, context: &TraceContext) {
        let headers = [(PARENT, context.parent()), (STATE, context.state())];
        let headers = HashMap::from(headers.map(|(name, text)| (name.to_owned(), text.to_owned())));
        // It fails if spans are not exported.
        _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
}
