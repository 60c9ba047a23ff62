//! From a prompt and its options to a job for the scheduler.

use std::sync::Arc;

use fanin::Call;

use super::message::{Message, Prompt};
#[cfg(feature = "chat")]
use super::template::Template;
use crate::generation::{GenerationOptions, Job, Sampler, Schemas, Transcript};
use crate::invalid;
use crate::tokenizer::rows::RowEncoder;
use crate::tokenizer::{MayProceed, TokenBytes, Tokenizer};

pub(crate) struct Prompts {
    pub(crate) tokenizer: Tokenizer,
    /// The most tokens of a prompt and its text together.
    pub(crate) max_length: usize,
    pub(crate) defaults: GenerationOptions,
    /// Whether it has a chat template.
    pub(crate) chats: bool,
    #[cfg(feature = "chat")]
    pub(super) template: Option<Template>,
    pub(super) vocabulary: Arc<TokenBytes>,
    /// The tokens that end a text.
    pub(super) ends: Vec<u32>,
    pub(super) schemas: Schemas,
}

impl Prompts {
    /// This blocks.
    pub(super) fn job(&self, prompt: &Prompt, call: &Call) -> fanin::Result<Job> {
        let options = call.context().unwrap_or(&self.defaults).or(&self.defaults);
        options.check()?;
        let budget = RowEncoder::new(&self.tokenizer, call);
        let may_proceed = &|bytes| budget.may_proceed(bytes);
        let ids = match prompt {
            Prompt::Chat(messages) => self.encode_chat(messages, options.thinking, may_proceed)?,
            Prompt::Text(text) => {
                self.check_text(text, self.tokenizer.special_count(), may_proceed)?;
                self.tokenizer.encode_whole(text, may_proceed)?
            }
            Prompt::Ids(ids) => ids.clone(),
        };
        self.check_length(ids.len(), true)?;
        let known = self.vocabulary.by_id.len();
        if let Some(id) = ids.iter().find(|&&id| id as usize >= known) {
            return Err(invalid(format!(
                "the prompt has the token id {id}, and the model has {known} tokens"
            )));
        }
        if ids.is_empty() {
            return Err(invalid("the prompt is empty".into()));
        }
        let schema = options.json_schema.as_ref();
        let constraint =
            schema.map(|it| self.schemas.compile(it, &self.vocabulary, &self.ends)).transpose()?;
        let ends = if options.ignore_eos == Some(true) && schema.is_none() {
            Vec::new()
        } else {
            self.ends.clone()
        };
        let (stops, is_reply) =
            (options.stop.clone().unwrap_or_default(), matches!(prompt, Prompt::Chat(_)));
        Ok(Job {
            longest: ids
                .len()
                .saturating_add(options.max_tokens.unwrap_or(usize::MAX))
                .min(self.max_length),
            sampler: Sampler::new(&options, &ids, constraint),
            transcript: Transcript::new(self.vocabulary.clone(), ends, stops, is_reply),
            prompt: ids,
        })
    }

    #[cfg(feature = "chat")]
    fn encode_chat(
        &self,
        messages: &[Message],
        thinking: Option<bool>,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<Vec<u32>> {
        let no_template =
            || invalid("the model has no chat template, so it can only continue a text".into());
        let template = self.template.as_ref().ok_or_else(no_template)?;
        if messages.is_empty() {
            return Err(invalid("there are no messages".into()));
        }
        // A message takes at least one token, and no token has more bytes than the longest. This bounds the rendering.
        let longest_token = self.vocabulary.by_id.iter().map(Vec::len).max().unwrap_or(0).max(1);
        let least = messages.iter().map(|it| (it.content.len() / longest_token).max(1)).sum();
        self.check_length(least, false)?;
        let (text, escape) = template.render(messages, thinking)?;
        self.check_text(&text.replace(escape, ""), 0, may_proceed)?;
        self.tokenizer.encode_escaped(&text, escape, may_proceed)
    }

    #[cfg(not(feature = "chat"))]
    fn encode_chat(
        &self,
        _: &[Message],
        _: Option<bool>,
        _: MayProceed<'_>,
    ) -> fanin::Result<Vec<u32>> {
        Err(invalid("a chat template needs the feature `chat`, which this program lacks".into()))
    }

    /// Refuses a text that is too long without tokenising all of it.
    fn check_text(
        &self,
        text: &str,
        special_tokens: usize,
        may_proceed: MayProceed<'_>,
    ) -> fanin::Result<()> {
        if text.len() < self.max_length {
            return Ok(());
        }
        let (tokens, is_exact) = self.tokenizer.count(text, self.max_length, may_proceed)?;
        self.check_length(tokens + special_tokens, is_exact)
    }

    fn check_length(&self, tokens: usize, is_exact: bool) -> fanin::Result<()> {
        let (limit, about) = (self.max_length, if is_exact { "" } else { "at least " });
        if tokens < limit {
            return Ok(());
        }
        Err(invalid(format!(
            "the prompt has {about}{tokens} tokens, and the model has room for {limit}, the reply's included"
        )))
    }
}
