//! Why a request gets no answer, in the statuses of both protocols.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use fanin::ErrorKind;
use http::{HeaderValue, StatusCode, header};
use tonic::{Code, Status};

/// Most clients take no more than 8 KiB of trailers, and a byte can become three there.
const LONGEST: usize = 2000;

#[derive(Debug)]
pub(super) struct Refusal {
    http: StatusCode,
    grpc: Code,
    message: String,
}

macro_rules! refusals {
    ($($name:ident: $http:ident, $grpc:ident;)*) => {
        impl Refusal {$(
            pub(super) fn $name(message: impl Display) -> Self {
                let mut message = format!("{message:#}");
                message.truncate(message.floor_char_boundary(LONGEST));
                Self { http: StatusCode::$http, grpc: Code::$grpc, message }
            }
        )*}
    };
}

refusals! {
    invalid: BAD_REQUEST, InvalidArgument;
    cancelled: BAD_REQUEST, Cancelled;
    unauthenticated: UNAUTHORIZED, Unauthenticated;
    not_found: NOT_FOUND, NotFound;
    too_slow: REQUEST_TIMEOUT, DeadlineExceeded;
    too_large: PAYLOAD_TOO_LARGE, ResourceExhausted;
    internal: INTERNAL_SERVER_ERROR, Internal;
    unsupported: NOT_IMPLEMENTED, Unimplemented;
    unavailable: SERVICE_UNAVAILABLE, Unavailable;
    expired: GATEWAY_TIMEOUT, DeadlineExceeded;
}

impl Refusal {
    /// For tensors that cannot be decoded.
    pub(super) fn unreadable(error: anyhow::Error) -> Self {
        if error.is::<crate::wire::TooLarge>() {
            Self::too_large(error)
        } else {
            Self::invalid(error)
        }
    }
}

impl From<fanin::Error> for Refusal {
    fn from(error: fanin::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::invalid(error),
            // The same request would fail again, so the status is not one that clients retry.
            ErrorKind::OutOfMemory => Self::too_large(error),
            ErrorKind::Cancelled => Self::cancelled(error),
            ErrorKind::DeadlineExceeded => Self::expired(error),
            ErrorKind::ShuttingDown | ErrorKind::Unloaded | ErrorKind::RuntimeUnavailable => {
                Self::unavailable(error)
            }
            _ if error.is_transient() => Self::unavailable(error),
            _ => {
                tracing::warn!("{}", format!("{error:#}").escape_debug());
                Self::internal(error)
            }
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.grpc, refusal.message)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response =
            (self.http, Json(serde_json::json!({ "error": self.message }))).into_response();
        if self.http == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
