//! A vector for each text.

use std::borrow::Cow;
use std::sync::Arc;

use fanin::{GraphBuilder, Spec, Tensor};

use super::call::{CallOptions, Prompt};
use super::sentence::Prompts;
use super::text::{Group, Row, TEXT, TextModel, text_input};
use super::{invalid, outputs};
use crate::Pooling;
use crate::tokenizer::Tokens;

pub(super) struct Embedding {
    pub(super) model: Arc<TextModel>,
    pub(super) pooling: Pooling,
    pub(super) dense_layers: usize,
    pub(super) prompts: Prompts,
    pub(super) vocabulary_size: usize,
}

impl Embedding {
    pub(super) fn add_to(
        self: &Arc<Self>,
        graph: &mut GraphBuilder,
        devices: &[String],
    ) -> fanin::Result<()> {
        let (this, text) = (self.clone(), text_input(graph, TEXT));
        let encoded = self.model.add_to(
            graph,
            devices,
            text,
            |node| node,
            move |call, texts, encoder| {
                let options = this.model.defaults.overridden_by(call);
                // Here too, so that a wrong number costs no arithmetic.
                this.dimensions(&options)?;
                let prefix = this.prefix(&options)?;
                let row = |(index, text): (usize, &&str)| {
                    Ok(Row::whole(index, encoder.encode(index, &this.prepare(prefix, text), None)?))
                };
                texts.iter().enumerate().map(row).collect()
            },
        )?;

        let this = self.clone();
        let vectors = self.model.add_answer(graph, encoded, move |rows, options| {
            let dimensions = this.dimensions(&options)?;
            let finish =
                if options.normalizes == Some(true) { normalized } else { <[f32]>::to_vec };
            Ok(rows.into_iter().map(|all| finish(&all[..dimensions])).collect())
        });
        let width = self.dimensions(&self.model.defaults)?;
        let ports = [("embedding", Spec::f32().dim("batch").dim(width))];
        outputs::add(graph, vectors, ports, move |all| {
            Ok([Tensor::new([all.len(), width], all.concat())?])
        });
        Ok(())
    }

    pub(super) fn dimensions(&self, options: &CallOptions) -> fanin::Result<usize> {
        let width = self.model.network.width;
        match options.dimensions.unwrap_or(width) {
            dimensions if (1..=width).contains(&dimensions) => Ok(dimensions),
            other => Err(invalid(format!(
                "`dimensions` is {other}, and must be from 1 to the model's {width}"
            ))),
        }
    }

    pub(super) fn prefix<'a>(&'a self, options: &'a CallOptions) -> fanin::Result<&'a str> {
        let Prompts { by_name, are_pooled, .. } = &self.prompts;
        let prefix = match &options.prompt {
            None => "",
            Some(Prompt::Text(text)) => text,
            Some(Prompt::Named(name)) => by_name.get(name).ok_or_else(|| {
                let known: Vec<_> = by_name.keys().collect();
                invalid(format!("the model has no prompt {name:?}; it has {known:?}"))
            })?,
        };
        match *are_pooled || prefix.is_empty() {
            true => Ok(prefix),
            false => Err(invalid(
                "the model leaves a prompt out of its pooling, which fanin cannot do".into(),
            )),
        }
    }

    fn prepare<'a>(&self, prefix: &str, text: &'a str) -> Cow<'a, str> {
        let text =
            if prefix.is_empty() { Cow::from(text) } else { format!("{prefix}{text}").into() };
        if self.prompts.lowercases { text.to_lowercase().into() } else { text }
    }

    /// For rows that a client has tokenised, which get no prompt and no special tokens.
    pub(super) fn group_ids(
        &self,
        rows: Vec<Vec<u32>>,
        options: &CallOptions,
    ) -> fanin::Result<Vec<Group>> {
        let TextModel { tokenizer, defaults, .. } = &*self.model;
        let limit = tokenizer.max_length().unwrap_or(usize::MAX);
        let row = |(index, mut ids): (usize, Vec<u32>)| {
            if ids.len() > limit && options.truncates.or(defaults.truncates) == Some(false) {
                return Err(invalid(format!(
                    "row {index} has {} tokens, and the limit is {limit}",
                    ids.len()
                )));
            }
            if options.truncate_side == Some(crate::tokenizer::Side::Left) {
                ids.drain(..ids.len().saturating_sub(limit));
            }
            ids.truncate(limit);
            match ids.iter().find(|&&id| id as usize >= self.vocabulary_size) {
                Some(id) => Err(invalid(format!("row {index}: the model has no token {id}"))),
                None => Ok(Row::whole(index, Tokens::from_ids(ids))),
            }
        };
        self.model.group(rows.into_iter().enumerate().map(row).collect::<fanin::Result<_>>()?)
    }
}

/// A vector of zeros stays as it is.
fn normalized(vector: &[f32]) -> Vec<f32> {
    let length =
        vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    vector.iter().map(|&x| (f64::from(x) / length) as f32).collect()
}
