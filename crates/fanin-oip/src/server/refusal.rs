//! Why a request gets no answer, in the statuses of both protocols.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use fanin::ErrorKind;
use http::{StatusCode, header};
use tonic::{Code, Status};

/// Most clients take no more than 8 KiB of trailers, and a byte can become three there.
const LONGEST: usize = 2000;

/// Why a request gets no answer. As a response it has the body and the status of the Open Inference Protocol.
#[derive(Debug)]
pub struct Refusal {
    kind: RefusalKind,
    message: String,
}

macro_rules! refusals {
    ($($(#[$doc:meta])* $kind:ident $(, $name:ident)?: $http:ident, $grpc:ident;)*) => {
        /// The cause of a [`Refusal`], from which each API chooses its status.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum RefusalKind {$(
            $(#[$doc])*
            $kind,
        )*}

        impl RefusalKind {
            /// Its status in the Open Inference Protocol.
            pub fn status(self) -> StatusCode {
                match self {$(Self::$kind => StatusCode::$http,)*}
            }

            fn code(self) -> Code {
                match self {$(Self::$kind => Code::$grpc,)*}
            }
        }

        impl Refusal {$($(
            pub(super) fn $name(message: impl Display) -> Self {
                Self::new(RefusalKind::$kind, message)
            }
        )?)*}
    };
}

refusals! {
    /// The request is malformed, or its model cannot take it.
    InvalidInput, invalid: BAD_REQUEST, InvalidArgument;
    /// It has a list of inputs with none in it.
    EmptyInput: BAD_REQUEST, InvalidArgument;
    /// Its client has left, or its run was cancelled.
    Cancelled, cancelled: BAD_REQUEST, Cancelled;
    /// It lacks the token.
    Unauthenticated, unauthenticated: UNAUTHORIZED, Unauthenticated;
    /// There is no such model.
    NotFound, not_found: NOT_FOUND, NotFound;
    /// There is no such route.
    NoRoute, no_route: NOT_FOUND, Unimplemented;
    /// Its route takes another method.
    WrongMethod, wrong_method: METHOD_NOT_ALLOWED, Unimplemented;
    /// It is arriving too slowly.
    TooSlow, too_slow: REQUEST_TIMEOUT, DeadlineExceeded;
    /// It, or the work on it, is larger than the server ever takes.
    TooLarge, too_large: PAYLOAD_TOO_LARGE, ResourceExhausted;
    /// Its model has failed.
    Internal, internal: INTERNAL_SERVER_ERROR, Internal;
    /// It uses a feature that the server lacks.
    Unsupported, unsupported: NOT_IMPLEMENTED, Unimplemented;
    /// The server has too much to do. A later try may succeed.
    Overloaded, overloaded: SERVICE_UNAVAILABLE, Unavailable;
    /// The server is shutting down, or a device is lost.
    Unavailable, unavailable: SERVICE_UNAVAILABLE, Unavailable;
    /// Its deadline has passed.
    DeadlineExceeded, expired: GATEWAY_TIMEOUT, DeadlineExceeded;
}

impl Refusal {
    /// A long message is cut.
    pub fn new(kind: RefusalKind, message: impl Display) -> Self {
        let mut message = format!("{message:#}");
        message.truncate(message.floor_char_boundary(LONGEST));
        // These are fields of a request's span.
        let span = tracing::Span::current();
        span.record("refusal", tracing::field::debug(kind));
        if kind.status().is_server_error() {
            span.record("otel.status_code", "error");
        }
        Self { kind, message }
    }

    /// Its cause.
    pub fn kind(&self) -> RefusalKind {
        self.kind
    }

    /// What to tell the client.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// A response with another API's status and body, and the headers that its cause calls for.
    pub fn respond(&self, status: StatusCode, body: serde_json::Value) -> Response {
        let header = match self.kind {
            RefusalKind::Unauthenticated => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            RefusalKind::Overloaded | RefusalKind::Unavailable => {
                Some([(header::RETRY_AFTER, "1")])
            }
            _ => None,
        };
        (status, header, Json(body)).into_response()
    }

    pub(super) fn draining() -> Self {
        Self::unavailable("the server is shutting down")
    }

    pub(super) fn unsupported_parameter(name: &str) -> Self {
        Self::unsupported(format_args!(
            "the parameter {:?} is not supported",
            crate::wire::clip(name)
        ))
    }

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
            ErrorKind::Overloaded => Self::overloaded(error),
            _ if error.http_status() == StatusCode::SERVICE_UNAVAILABLE => Self::unavailable(error),
            _ => {
                tracing::warn!("{}", format!("{error:#}").escape_debug());
                Self::internal(error)
            }
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.kind.code(), refusal.message)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.respond(self.kind.status(), serde_json::json!({ "error": self.message }))
    }
}
