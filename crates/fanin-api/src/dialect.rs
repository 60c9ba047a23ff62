//! Each API's statuses and bodies for errors.

use axum::http::StatusCode;
use axum::response::Response;
use fanin_oip::{Refusal, RefusalKind};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

#[derive(Clone, Copy)]
pub(crate) enum Dialect {
    OpenAi,
    /// And Jina's.
    Cohere,
    /// Hugging Face's inference API too.
    Tei,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct OpenAiError<'a> {
    #[schema(inline)]
    error: OpenAiCause<'a>,
}

#[derive(Serialize, ToSchema)]
struct OpenAiCause<'a> {
    message: &'a str,
    r#type: &'a str,
    code: Option<&'a str>,
    param: Option<&'a str>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CohereError<'a> {
    message: &'a str,
    /// The same message, where Jina's clients look for it.
    detail: &'a str,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TeiError<'a> {
    error: &'a str,
    error_type: &'a str,
}

impl Dialect {
    pub(crate) fn respond(self, refusal: &Refusal) -> Response {
        let (status, body) = self.describe(refusal);
        refusal.respond(status, body)
    }

    pub(crate) fn describe(self, refusal: &Refusal) -> (StatusCode, serde_json::Value) {
        let (kind, message) = (refusal.kind(), refusal.message());
        let status = match kind {
            RefusalKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            RefusalKind::Unsupported => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            _ => kind.status(),
        };
        match self {
            Self::OpenAi => {
                let (r#type, code) = match kind {
                    RefusalKind::Overloaded => ("rate_limit_error", Some("rate_limit_exceeded")),
                    RefusalKind::Unauthenticated => {
                        ("invalid_request_error", Some("invalid_api_key"))
                    }
                    RefusalKind::NotFound => ("invalid_request_error", Some("model_not_found")),
                    _ if status.is_server_error() => ("server_error", None),
                    _ => ("invalid_request_error", None),
                };
                let error = OpenAiCause { message, r#type, code, param: None };
                (status, json!(OpenAiError { error }))
            }
            Self::Cohere => (status, json!(CohereError { message, detail: message })),
            Self::Tei => {
                let (status, error_type) = match kind {
                    RefusalKind::EmptyInput => (status, "Empty"),
                    RefusalKind::InvalidInput => (StatusCode::UNPROCESSABLE_ENTITY, "Validation"),
                    RefusalKind::Overloaded => (status, "Overloaded"),
                    RefusalKind::Unavailable => (status, "Unhealthy"),
                    RefusalKind::Internal => (StatusCode::FAILED_DEPENDENCY, "Backend"),
                    _ if status.is_server_error() => (status, "Backend"),
                    _ => (status, "Validation"),
                };
                (status, json!(TeiError { error: message, error_type }))
            }
        }
    }
}
