//! Keeps a text to a JSON schema, with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::invalid;
use crate::tokenizer::TokenBytes;

const LARGEST_SCHEMA: usize = 1 << 20;

/// Compiles schemas for one vocabulary. It indexes that when it gets its first.
#[derive(Default)]
pub(crate) struct Schemas(OnceLock<Result<ParserFactory, String>>);

#[derive(Clone)]
pub(crate) struct Constraint {
    matcher: Matcher,
    /// Accepted, and not yet given to the matcher, which may take a while.
    unread: Vec<u32>,
}

impl Schemas {
    /// `ends` are the tokens that end a text. This blocks.
    pub(crate) fn compile(
        &self,
        schema: &str,
        tokens: &TokenBytes,
        ends: &[u32],
    ) -> fanin::Result<Constraint> {
        let compile = || {
            anyhow::ensure!(schema.len() <= LARGEST_SCHEMA, "it has over {LARGEST_SCHEMA} bytes");
            let mut schema: Value = serde_json::from_str(schema.trim_start_matches('\u{feff}'))?;
            anyhow::ensure!(schema.is_object(), "it is not a JSON object");
            // Where any amount of white space is allowed, a small model may never stop writing it.
            schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
            let factory = self.0.get_or_init(|| factory(tokens, ends).map_err(|it| it.to_string()));
            let factory = factory.as_ref().map_err(|cause| anyhow::anyhow!("{cause}"))?;
            let mut matcher =
                Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_json_schema(schema))?));
            matcher.compute_mask().map(|_| Constraint { matcher, unread: Vec::new() })
        };
        compile().map_err(unusable)
    }
}

fn factory(tokens: &TokenBytes, ends: &[u32]) -> anyhow::Result<ParserFactory> {
    let count = tokens.by_id.len() as u32;
    let ends: Vec<_> = ends.iter().copied().filter(|&end| end < count).collect();
    anyhow::ensure!(!ends.is_empty(), "the model has no token that ends a text");
    let spelling = |(bytes, id): (&Vec<u8>, u32)| match bytes.is_empty() || ends.contains(&id) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
        false => bytes.clone(),
    };
    let words: Vec<_> = tokens.by_id.iter().zip(0..).map(spelling).collect();
    let trie = TokTrie::from(&TokRxInfo::new(count, ends[0]), &words).with_eos_tokens(&ends);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let slices = llguidance::earley::SlicedBiasComputer::json_slices();
    let mut factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &slices)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn unusable(cause: anyhow::Error) -> fanin::Error {
    invalid(format!("cannot follow the JSON schema: {cause:#}"))
}

impl Constraint {
    pub(super) fn accept(&mut self, token: u32) {
        self.unread.push(token);
    }

    /// Rules out the tokens that may not come next.
    pub(super) fn apply(&mut self, logits: &mut [f32]) -> fanin::Result<()> {
        self.matcher.consume_tokens(&std::mem::take(&mut self.unread)).map_err(unusable)?;
        let allowed = self.matcher.compute_mask_or_eos().map_err(unusable)?;
        for (token, logit) in logits.iter_mut().enumerate() {
            if token >= allowed.len() || !allowed.is_allowed(token as u32) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}
