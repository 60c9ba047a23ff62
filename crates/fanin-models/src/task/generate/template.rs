//! A repository's chat template.

use anyhow::Context;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Value, json};

use super::message::{Message, Role};
use crate::invalid;
use crate::tokenizer::Tokenizer;

const NAME: &str = "chat";
/// Characters that Unicode keeps for a program's own use.
const ESCAPES: std::ops::RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';
/// A template comes with the model, so its work is bounded: this many instructions, and as many for each message.
const FUEL: u64 = 100_000;

pub(super) struct Template {
    environment: Environment<'static>,
    /// The tokenizer's special tokens, and its other added ones that the template writes, each with whether it is special.
    markers: Vec<(String, bool)>,
}

impl Template {
    /// `tokens` are the variables such as `eos_token`.
    pub(super) fn new(
        source: &str,
        tokens: impl IntoIterator<Item = (&'static str, String)>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(&format, jiff::Timestamp::now())
                .map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))
        });
        let mut spelled = source.to_owned();
        for (name, token) in tokens {
            spelled += &token;
            environment.add_global(name, token);
        }
        // transformers has a block of its own, which marks text for training.
        let source = [" generation ", " endgeneration "]
            .into_iter()
            .zip([" if true ", " endif "])
            .fold(source.replace("\r\n", "\n"), |source, (old, new)| {
                ["%}", "-%}"].iter().fold(source, |it, end| {
                    it.replace(&format!("{old}{end}"), &format!("{new}{end}"))
                })
            });
        let markers = tokenizer
            .added_tokens()
            .filter(|(token, is_special)| {
                *is_special || !token.trim().is_empty() && spelled.contains(token)
            })
            .collect();
        environment.add_template_owned(NAME, source).context("cannot read its chat template")?;
        Ok(Self { environment, markers })
    }

    /// The prompt that asks for the next message, and the character that [escapes](Tokenizer::encode_escaped) each special
    /// token that a message has in its text.
    pub(super) fn render(
        &self,
        messages: &[Message],
        thinking: Option<bool>,
    ) -> fanin::Result<(String, char)> {
        let is_unused = |&escape: &char| messages.iter().all(|it| !it.content.contains(escape));
        let escape = ESCAPES.clone().find(is_unused);
        let escape =
            escape.ok_or_else(|| invalid("the messages have every noncharacter".into()))?;
        let escaped = |message: &Message| json!({ "role": message.role.to_string(), "content": self.escape(message, escape) });
        let mut variables = json!({
            "messages": messages.iter().map(escaped).collect::<Value>(),
            "add_generation_prompt": true,
            "tools": null,
            "documents": null,
        });
        thinking.into_iter().for_each(|it| variables["enable_thinking"] = it.into());

        let mut environment = self.environment.clone();
        environment.set_fuel(Some(FUEL * (messages.len() as u64 + 1)));
        let prompt = environment.get_template(NAME).and_then(|it| it.render(Serde(variables)));
        let refusal = |cause: Error| {
            let cause = cause.detail().map_or_else(|| cause.to_string(), String::from);
            invalid(format!("the model's chat template does not take these messages: {cause}"))
        };
        Ok((prompt.map_err(refusal)?, escape))
    }

    /// Puts `escape` after the first character of each marker in the message. The model itself writes those that are
    /// not special, such as `</think>`, and a template may look for them in its earlier replies.
    fn escape(&self, message: &Message, escape: char) -> String {
        let (mut text, is_models) = (message.content.clone(), message.role == Role::Assistant);
        for (token, _) in self.markers.iter().filter(|&&(_, is_special)| is_special || !is_models) {
            let (first, rest) = token.split_at(token.ceil_char_boundary(1));
            // Two that overlap take two rounds.
            while !rest.is_empty() && text.contains(token) {
                text = text.replace(token, &format!("{first}{escape}{rest}"));
            }
        }
        text
    }
}
