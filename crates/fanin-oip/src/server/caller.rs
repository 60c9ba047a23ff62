//! What a request's headers say about its run.

use std::sync::Arc;

use fanin::Request;
use fanin::trace::TraceContext;
use http::HeaderMap;

use super::refusal::Refusal;
use crate::wire::{LONGEST_TENANT, TENANT, trace};

pub(super) struct Caller {
    pub(super) tenant: Option<Arc<str>>,
    trace: Option<TraceContext>,
}

impl Caller {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
        let mut tenants =
            headers.get_all(TENANT).iter().map(|value| std::str::from_utf8(value.as_bytes()));
        let tenant = match (tenants.next(), tenants.next()) {
            (None, _) => None,
            (Some(Ok(name)), None) if (1..=LONGEST_TENANT).contains(&name.len()) => {
                Some(name.into())
            }
            _ => Err(Refusal::invalid(format_args!(
                "the header {TENANT} must be given once, as 1 to {LONGEST_TENANT} bytes of UTF-8"
            )))?,
        };
        Ok(Self { tenant, trace: trace::extract(headers) })
    }

    pub(super) fn apply(&self, request: Request) -> Request {
        let request = self.tenant.iter().cloned().fold(request, Request::tenant);
        self.trace.iter().cloned().fold(request, Request::trace_context)
    }

    /// For one of its requests.
    pub(super) fn span(&self, method: &str) -> tracing::Span {
        trace::server_span(method, self.trace.as_ref())
    }
}
