//! One request for an inference, from its arrival to its reply.

use std::fmt::Display;
use std::sync::Arc;

use axum::response::Response;
use fanin_models::{LoadedTask, Pending, Results, TaskKind};
use fanin_oip::{Accepted, Refusal, RefusalKind};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::models::Models;

pub(crate) type Answer = Result<Response, Refusal>;

pub(crate) fn invalid(message: impl Display) -> Refusal {
    Refusal::new(RefusalKind::InvalidInput, message)
}

pub(crate) struct Exchange {
    pub(crate) models: Arc<Models>,
    pub(crate) request: Accepted,
    /// The model that its URL names, which outranks one in its body.
    pub(crate) model: Option<String>,
    /// Whether its `Content-Type` is that of an image.
    pub(crate) is_said_to_be_image: bool,
}

impl Exchange {
    /// Its body, whatever its `Content-Type` says.
    pub(crate) async fn json<T: DeserializeOwned + Send + 'static>(&self) -> Result<T, Refusal> {
        let parse = |body: &[u8]| {
            let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
            // This names the field that is wrong.
            axum::Json::from_bytes(body).map(|axum::Json(parsed)| parsed)
        };
        let parsed = self.request.decode(parse).await;
        parsed.map_err(|cause| {
            let cause = std::error::Error::source(&cause).unwrap_or(&cause);
            invalid(format_args!("cannot read the request's JSON: {cause}"))
        })
    }

    pub(crate) fn find(
        &self,
        in_body: Option<&str>,
        kinds: &[TaskKind],
    ) -> Result<LoadedTask, Refusal> {
        self.models.find(self.model.as_deref().or(in_body), kinds)
    }

    /// As [`Exchange::find`], with the handle that goes with `kind`.
    pub(crate) fn handle<H>(&self, in_body: Option<&str>, kind: TaskKind) -> Result<H, Refusal>
    where
        H: TryFrom<LoadedTask, Error = anyhow::Error>,
    {
        self.find(in_body, &[kind])?.try_into().map_err(invalid)
    }

    pub(crate) async fn run<T: Clone + Send + Sync + 'static>(
        &self,
        call: Pending<T>,
    ) -> Result<Results<T>, Refusal> {
        Ok(call.with(|request| self.request.apply(request)).await?)
    }

    /// `items` is about how many numbers or words the answer has.
    pub(crate) async fn reply<T: Serialize>(
        self,
        items: usize,
        answer: impl FnOnce() -> T + Send + 'static,
    ) -> Answer {
        // Printing a number takes about as long as copying sixteen bytes.
        let bytes = items.saturating_mul(16).saturating_add(self.request.body().len());
        self.request.reply(bytes, answer).await
    }
}
