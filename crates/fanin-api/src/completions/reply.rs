//! The body of a completion, and the chunks of one that is streamed.

use std::time::{SystemTime, UNIX_EPOCH};

use fanin_models::{Completion, FinishReason};
use serde::Serialize;
use utoipa::ToSchema;

use super::request::Route;

/// A stream has one in each event.
#[derive(Serialize, ToSchema)]
pub(super) struct CompletionReply {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<CompletionUsage>,
}

#[derive(Default, Serialize, ToSchema)]
struct Choice {
    index: usize,
    /// Of a whole chat.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<ReplyMessage>,
    /// Of a chunk of a chat.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<ReplyMessage>,
    /// Of a text that is continued.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// Always null.
    #[schema(value_type = Option<Object>)]
    logprobs: (),
    /// `stop` or `length`.
    finish_reason: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ReplyMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

/// Writes the reply to one request.
pub(super) struct Writer {
    route: Route,
    id: String,
    created: u64,
    model: String,
    choices_of_each: usize,
    usage: CompletionUsage,
}

impl Writer {
    pub(super) fn new(route: Route, model: &str, choices_of_each: usize) -> Self {
        let prefix = if route == Route::Chat { "chatcmpl" } else { "cmpl" };
        let created = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs());
        let id = format!("{prefix}-{:032x}", fastrand::u128(..));
        Self { route, id, created, model: model.into(), choices_of_each, usage: Default::default() }
    }

    pub(super) fn whole(mut self, completions: Vec<Completion>) -> CompletionReply {
        let choice = |(index, completion): (usize, Completion)| {
            self.count(index, &completion);
            let (finish_reason, content) =
                (Some(completion.finish_reason.to_string()), Some(completion.text));
            let choice = Choice { index, finish_reason, ..Choice::default() };
            match self.route {
                Route::Chat => Choice {
                    message: Some(ReplyMessage { role: Some("assistant"), content }),
                    ..choice
                },
                Route::Text => Choice { text: content, ..choice },
            }
        };
        let choices = completions.into_iter().enumerate().map(choice).collect();
        self.reply("chat.completion", choices, Some(self.usage))
    }

    /// A chat's first chunk says who speaks.
    pub(super) fn start(&self, index: usize) -> Option<CompletionReply> {
        let delta = ReplyMessage { role: Some("assistant"), content: Some(String::new()) };
        (self.route == Route::Chat).then(|| self.chunk(index, delta, None))
    }

    pub(super) fn piece(&self, index: usize, text: String) -> CompletionReply {
        self.chunk(index, ReplyMessage { role: None, content: Some(text) }, None)
    }

    pub(super) fn end(&mut self, index: usize, completion: &Completion) -> CompletionReply {
        self.count(index, completion);
        self.chunk(
            index,
            ReplyMessage { role: None, content: None },
            Some(completion.finish_reason),
        )
    }

    /// For the choices that have ended.
    pub(super) fn usage(&self) -> CompletionReply {
        self.reply("chat.completion.chunk", Vec::new(), Some(self.usage))
    }

    fn chunk(
        &self,
        index: usize,
        delta: ReplyMessage,
        finish: Option<FinishReason>,
    ) -> CompletionReply {
        let choice =
            Choice { index, finish_reason: finish.map(|it| it.to_string()), ..Choice::default() };
        let choice = match self.route {
            Route::Chat => Choice { delta: Some(delta), ..choice },
            Route::Text => Choice { text: Some(delta.content.unwrap_or_default()), ..choice },
        };
        self.reply("chat.completion.chunk", vec![choice], None)
    }

    fn reply(
        &self,
        object_of_chat: &'static str,
        choices: Vec<Choice>,
        usage: Option<CompletionUsage>,
    ) -> CompletionReply {
        let object = if self.route == Route::Chat { object_of_chat } else { "text_completion" };
        let (id, model) = (self.id.clone(), self.model.clone());
        CompletionReply { id, object, created: self.created, model, choices, usage }
    }

    /// A prompt counts once, however many choices it has.
    fn count(&mut self, index: usize, completion: &Completion) {
        let usage = &mut self.usage;
        if index.is_multiple_of(self.choices_of_each) {
            usage.prompt_tokens += completion.prompt_tokens;
            usage.prompt_tokens_details.cached_tokens += completion.cached_tokens;
        }
        usage.completion_tokens += completion.token_ids.len();
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens;
    }
}
