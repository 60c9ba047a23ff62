//! The body of a request for a completion, of a chat or of a text.

use fanin_models::{GenerationOptions, Generator, Message, PendingCompletion};
use fanin_oip::Refusal;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::exchange::invalid;
use crate::input::Input;

/// The most texts for one request, over all its prompts.
pub(super) const MOST_CHOICES: usize = 128;

type Raw = Option<Box<RawValue>>;

/// Any other parameter is refused, as it might be meant to change the answer.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CompletionRequest {
    /// By default the only generator.
    pub(super) model: Option<String>,
    /// For a chat.
    messages: Option<Vec<ChatMessage>>,
    /// For a text to continue.
    prompt: Option<Input>,
    pub(super) stream: Option<bool>,
    #[schema(inline)]
    stream_options: Option<StreamOptions>,
    n: Option<usize>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// Zero and -1 mean all tokens.
    top_k: Option<i64>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<i64>,
    stop: Option<Input>,
    #[schema(inline)]
    response_format: Option<ResponseFormat>,
    ignore_eos: Option<bool>,
    #[schema(inline)]
    chat_template_kwargs: Option<TemplateVariables>,

    // These are taken only with a value that asks for nothing.
    #[schema(ignore, value_type = Object)]
    best_of: Raw,
    #[schema(ignore, value_type = Object)]
    echo: Raw,
    #[schema(ignore, value_type = Object)]
    logit_bias: Raw,
    #[schema(ignore, value_type = Object)]
    logprobs: Raw,
    #[schema(ignore, value_type = Object)]
    modalities: Raw,
    #[schema(ignore, value_type = Object)]
    suffix: Raw,
    #[schema(ignore, value_type = Object)]
    tool_choice: Raw,
    #[schema(ignore, value_type = Object)]
    tools: Raw,
    #[schema(ignore, value_type = Object)]
    top_logprobs: Raw,

    // These do not change the answer.
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "metadata")]
    _metadata: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "parallel_tool_calls")]
    _parallel_tool_calls: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "prompt_cache_key")]
    _prompt_cache_key: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "safety_identifier")]
    _safety_identifier: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "service_tier")]
    _service_tier: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "store")]
    _store: Option<IgnoredAny>,
    #[schema(ignore, value_type = Object)]
    #[serde(rename = "user")]
    _user: Option<IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
struct ChatMessage {
    /// `system`, `developer`, `user` or `assistant`.
    role: String,
    /// A text, or a list of parts of the type `text`.
    #[schema(value_type = Value)]
    content: Raw,
    #[schema(ignore, value_type = Object)]
    tool_calls: Raw,
    #[schema(ignore, value_type = Object)]
    audio: Raw,
    #[schema(ignore, value_type = Object)]
    function_call: Raw,
    #[schema(ignore, value_type = Object)]
    name: Raw,
    #[schema(ignore, value_type = Object)]
    prefix: Raw,
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseFormat {
    /// `text`, `json_object` or `json_schema`.
    r#type: String,
    #[schema(inline)]
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    #[schema(value_type = Object)]
    schema: Raw,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TemplateVariables {
    enable_thinking: Option<bool>,
}

/// Which of the two routes a request has come to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Text,
}

impl CompletionRequest {
    pub(super) fn wants_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|it| it.include_usage == Some(true))
    }

    /// How many choices each prompt gets.
    pub(super) fn choices_of_each(&self) -> usize {
        self.n.unwrap_or(1)
    }

    /// A call for each choice.
    pub(super) fn into_calls(
        mut self,
        route: Route,
        generator: &Generator,
    ) -> Result<Vec<PendingCompletion>, Refusal> {
        self.check_supported()?;
        let (options, each) = (self.options(route)?, self.choices_of_each());
        let mut starts: Vec<Box<dyn Fn() -> PendingCompletion>> = Vec::new();
        match (route, self.messages, self.prompt) {
            (Route::Chat, Some(messages), None) => {
                let messages: Vec<_> =
                    messages.into_iter().map(ChatMessage::read).collect::<Result<_, _>>()?;
                starts.push(Box::new(move || generator.chat(messages.clone())));
            }
            (Route::Text, None, Some(prompt)) => {
                for prompt in prompt.into_items()? {
                    starts.push(match prompt {
                        Input::Text(text) => Box::new(move || generator.complete(&text)),
                        Input::Ids(ids) => Box::new(move || generator.complete_ids(&*ids)),
                        _ => return Err(invalid("`prompt` must be a text, a list of token ids, or a list of either one")),
                    });
                }
            }
            (Route::Chat, ..) => {
                return Err(invalid("this route needs `messages`, and takes no `prompt`"));
            }
            (Route::Text, ..) => {
                return Err(invalid("this route needs `prompt`, and takes no `messages`"));
            }
        }
        if !(1..=MOST_CHOICES).contains(&each.saturating_mul(starts.len())) {
            return Err(invalid(format_args!(
                "`n` times the number of prompts must be from 1 to {MOST_CHOICES}"
            )));
        }
        // Several choices are of use only if they differ, and a seed turns sampling on.
        let seed = self.seed.map(i64::cast_unsigned).or((each > 1).then(|| fastrand::u64(..)));
        let call = |start: &dyn Fn() -> PendingCompletion, index: usize| {
            let seed = seed.map(|seed| seed.wrapping_add(index as u64));
            seed.into_iter().fold(start().options(&options), PendingCompletion::seed)
        };
        Ok(starts.iter().flat_map(|start| (0..each).map(|index| call(start, index))).collect())
    }

    fn check_supported(&self) -> Result<(), Refusal> {
        check_neutral([
            ("best_of", &self.best_of, &["1"]),
            ("echo", &self.echo, &["false"]),
            ("logit_bias", &self.logit_bias, &["{}"]),
            ("logprobs", &self.logprobs, &["false"]),
            ("modalities", &self.modalities, &[r#"["text"]"#]),
            ("suffix", &self.suffix, &[r#""""#]),
            ("tool_choice", &self.tool_choice, &[r#""none""#, r#""auto""#]),
            ("tools", &self.tools, &["[]"]),
            ("top_logprobs", &self.top_logprobs, &["0"]),
        ])
    }

    fn options(&mut self, route: Route) -> Result<GenerationOptions, Refusal> {
        type Options = GenerationOptions;
        // OpenAI's older route has this default.
        let max_tokens =
            self.max_completion_tokens.or(self.max_tokens).or((route == Route::Text).then_some(16));
        let top_k =
            self.top_k.map(|k| if k == -1 { Ok(0) } else { usize::try_from(k) }).transpose();
        let top_k = top_k.map_err(|_| invalid("`top_k` must be at least -1"))?;
        let stop = match self.stop.take() {
            Some(Input::List(none)) if none.is_empty() => None,
            stop => stop.map(|it| it.into_texts("stop")).transpose()?,
        };
        let schema =
            self.response_format.as_ref().map(ResponseFormat::schema).transpose()?.flatten();
        let thinking = self.chat_template_kwargs.as_ref().and_then(|it| it.enable_thinking);

        let options = max_tokens.into_iter().fold(Options::new(), Options::max_tokens);
        let options = self.temperature.into_iter().fold(options, Options::temperature);
        let options = self.top_p.into_iter().fold(options, Options::top_p);
        let options = top_k.into_iter().fold(options, Options::top_k);
        let options = self.presence_penalty.into_iter().fold(options, Options::presence_penalty);
        let options = self.frequency_penalty.into_iter().fold(options, Options::frequency_penalty);
        let options =
            self.repetition_penalty.into_iter().fold(options, Options::repetition_penalty);
        let options = self.ignore_eos.into_iter().fold(options, Options::ignore_eos);
        let options = thinking.into_iter().fold(options, Options::thinking);
        let options = stop.into_iter().fold(options, Options::stop);
        Ok(schema.into_iter().fold(options, Options::json_schema))
    }
}

/// Each parameter has its name, its value, and the values that ask for nothing.
fn check_neutral<const N: usize>(parameters: [(&str, &Raw, &[&str]); N]) -> Result<(), Refusal> {
    for (name, value, neutral) in parameters {
        let compact = value.as_ref().map(|it| it.get().replace(char::is_whitespace, ""));
        if compact.is_some_and(|it| !neutral.contains(&&*it)) {
            return Err(invalid(format_args!("the parameter `{name}` is not supported")));
        }
    }
    Ok(())
}

impl ResponseFormat {
    fn schema(&self) -> Result<Option<&str>, Refusal> {
        match (&*self.r#type, self.json_schema.as_ref().and_then(|it| it.schema.as_ref())) {
            ("text", _) => Ok(None),
            ("json_object", _) => Ok(Some(r#"{"type": "object"}"#)),
            ("json_schema", Some(schema)) => Ok(Some(schema.get())),
            ("json_schema", None) => Err(invalid("`response_format` has no `json_schema.schema`")),
            (other, _) => {
                Err(invalid(format_args!("the `response_format` {other:?} is not supported")))
            }
        }
    }
}

impl ChatMessage {
    fn read(self) -> Result<Message, Refusal> {
        check_neutral([
            ("audio", &self.audio, &[]),
            ("function_call", &self.function_call, &[]),
            ("name", &self.name, &[]),
            ("prefix", &self.prefix, &["false"]),
            ("tool_calls", &self.tool_calls, &["[]"]),
        ])?;
        let from = match &*self.role {
            "system" | "developer" => Message::system,
            "user" => Message::user,
            "assistant" => Message::assistant,
            other => return Err(invalid(format_args!("the role {other:?} is not supported"))),
        };
        let content = self.content.ok_or_else(|| invalid("a message has no `content`"))?;
        let wrong = |cause| {
            invalid(format_args!(
                "a message's `content` must be a text or a list of parts: {cause}"
            ))
        };
        if content.get().starts_with('"') {
            return serde_json::from_str::<String>(content.get()).map(from).map_err(wrong);
        }
        let text = |Part { r#type, text }| {
            let unsupported = || {
                invalid(format_args!(
                    "a part of the type {type:?} is not supported: it needs a `text`"
                ))
            };
            text.filter(|_| r#type == "text").ok_or_else(unsupported)
        };
        let parts: Vec<Part> = serde_json::from_str(content.get()).map_err(wrong)?;
        Ok(from(parts.into_iter().map(text).collect::<Result<Vec<_>, _>>()?.join("\n")))
    }
}
