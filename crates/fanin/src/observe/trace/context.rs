//! The place of a run in a trace that spans services.

use std::sync::Arc;

/// The headers of [W3C Trace Context](https://www.w3.org/TR/trace-context/), for
/// [`Request::trace_context`](crate::Request::trace_context). Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext(Arc<(String, String)>);

impl TraceContext {
    /// From the values of `traceparent` and `tracestate`, which may be empty.
    ///
    /// `None` if `parent` is malformed, since the standard has a service ignore such a header. A `state` is left out
    /// unless it is printable ASCII of at most 512 bytes.
    pub fn new(parent: &str, state: &str) -> Option<Self> {
        let mut fields = parent.split('-');
        let mut hex = |digits: usize| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            fields.next().filter(|it| it.len() == digits && it.bytes().all(is_digit))
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let is_zero = |id: &str| id.bytes().all(|digit| digit == b'0');
        // Only a later version may have more fields.
        let is_too_long = version == "00" && fields.next().is_some();
        if version == "ff" || is_too_long || is_zero(trace) || is_zero(span) {
            return None;
        }
        let has_state = state.len() <= 512 && state.bytes().all(|it| matches!(it, b' '..=b'~'));
        let state = if has_state { state } else { "" };
        Some(Self(Arc::new((format!("00-{trace}-{span}-{flags}"), state.into()))))
    }

    /// The value of `traceparent`.
    pub fn parent(&self) -> &str {
        &self.0.0
    }

    /// The value of `tracestate`, which may be empty.
    pub fn state(&self) -> &str {
        &self.0.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_parent_is_taken() {
        let (trace, span) = ("1a".repeat(16), "2b".repeat(8));
        let parent = format!("00-{trace}-{span}-01");
        let later = TraceContext::new(&format!("01-{trace}-{span}-01-more"), "a=\n").unwrap();
        assert_eq!((later.parent(), later.state()), (&*parent, ""));
        for wrong in [
            format!("{parent}-more"),
            parent.to_uppercase(),
            parent.replace("2b", "00"),
            format!("ff-{trace}-{span}-01"),
            String::new(),
        ] {
            assert_eq!(TraceContext::new(&wrong, ""), None, "{wrong}");
        }
    }
}
