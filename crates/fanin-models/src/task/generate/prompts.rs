//! From a prompt and its options to a job for the scheduler.

use std::sync::Arc;

use super::message::{Message, Prompt};
#[cfg(feature = "chat")]
use super::template::Template;
use crate::generation::{GenerationOptions, Job, Sampler, Schemas, Transcript};
use crate::invalid;
use crate::tokenizer::{TokenBytes, Tokenizer};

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
    pub(super) fn job(
        &self,
        prompt: &Prompt,
        given: Option<&GenerationOptions>,
    ) -> fanin::Result<Job> {
        let options = given.unwrap_or(&self.defaults).or(&self.defaults);
        options.check()?;
        let ids = match prompt {
            Prompt::Chat(messages) => self.encode_chat(messages, options.thinking)?,
            Prompt::Text(text) => {
                self.check_text(text).and_then(|()| self.tokenizer.encode_whole(text))?
            }
            Prompt::Ids(ids) => self.check_length(ids.len(), true).map(|()| ids.clone())?,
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
    fn encode_chat(&self, messages: &[Message], thinking: Option<bool>) -> fanin::Result<Vec<u32>> {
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
        self.check_text(&text.replace(escape, ""))?;
        self.tokenizer.encode_escaped(&text, escape)
    }

    #[cfg(not(feature = "chat"))]
    fn encode_chat(&self, _: &[Message], _: Option<bool>) -> fanin::Result<Vec<u32>> {
        Err(invalid("a chat template needs the feature `chat`, which this program lacks".into()))
    }

    /// Refuses a text that is too long without tokenising all of it.
    fn check_text(&self, text: &str) -> fanin::Result<()> {
        if text.len() < self.max_length {
            return Ok(());
        }
        match self.tokenizer.count(text, self.max_length)? {
            // The exact length, with the special tokens, is checked later.
            (_, true) => Ok(()),
            (tokens, false) => self.check_length(tokens, false),
        }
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
