//! Labels with scores, for texts and for images.

use std::sync::Arc;

use anyhow::{Context, ensure};
use fanin::{GraphBuilder, Spec, Tensor, Value};

use super::call::{CallOptions, Scoring};
use super::text::{Row, TEXT, TextModel, text_input};
use super::{invalid, outputs};
use crate::tokenizer::rows::texts;

pub(super) const TEXT_PAIR: &str = "text_pair";

/// A class, and how well it fits.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Label {
    /// Its name in the model's `config.json`.
    pub name: Arc<str>,
    /// What the model's [scoring](Scoring) makes of its logit, which is usually a probability.
    pub score: f32,
    /// What the model gave.
    pub logit: f32,
}

/// A model's classes, and how its logits become scores.
#[derive(Clone)]
pub(super) struct Classes {
    pub(super) names: Arc<[Arc<str>]>,
    pub(super) scoring: Scoring,
}

impl Classes {
    /// As transformers reads `config.json`, which leaves out the names of two classes that have none.
    pub(super) fn new(
        config: &serde_json::Value,
        given: Option<&[String]>,
    ) -> anyhow::Result<Self> {
        let own: Vec<Arc<str>> = match config["id2label"].as_object() {
            Some(by_id) => {
                let name = |id: usize| {
                    let name = by_id
                        .get(&id.to_string())
                        .context(format!("config.json has no label for class {id}"))?;
                    Ok(name.as_str().map_or_else(|| name.to_string().into(), Arc::from))
                };
                (0..by_id.len()).map(name).collect::<anyhow::Result<_>>()?
            }
            None => {
                let count = config["num_labels"].as_u64().or(config["_num_labels"].as_u64());
                let count = count.or(given.map(|it| it.len() as u64)).unwrap_or(2);
                (0..count.min(1 << 20)).map(|id| format!("LABEL_{id}").into()).collect()
            }
        };
        let count = own.len();
        let names: Arc<[_]> =
            given.map_or(own.into(), |given| given.iter().map(|it| Arc::from(&**it)).collect());
        ensure!(
            names.len() == count,
            "it has {count} classes, but {} labels are given",
            names.len()
        );
        let scoring = match config["problem_type"].as_str() {
            Some("regression") => Scoring::Logits,
            Some("multi_label_classification") => Scoring::Sigmoid,
            _ if count == 1 => Scoring::Sigmoid,
            _ => Scoring::Softmax,
        };
        Ok(Self { names, scoring })
    }

    /// The `top_k` best, the best first.
    pub(super) fn best(&self, logits: &[f32], options: &CallOptions) -> Vec<Label> {
        let scores = match options.scoring.unwrap_or(self.scoring) {
            Scoring::Softmax => softmax(logits),
            Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
            Scoring::Logits => logits.to_vec(),
        };
        let mut order: Vec<_> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let label = |id: usize| Label {
            name: self.names[id].clone(),
            score: scores[id],
            logit: logits[id],
        };
        order.into_iter().take(options.top_k.unwrap_or(usize::MAX)).map(label).collect()
    }

    /// Gives `graph` the outputs `label` and `score`.
    pub(super) fn add_outputs(
        &self,
        graph: &mut GraphBuilder,
        answer: Value<Vec<Vec<Label>>>,
        options: &CallOptions,
    ) {
        let columns = options.top_k.unwrap_or(usize::MAX).min(self.names.len());
        let table = |spec: Spec| spec.dim("batch").dim(columns);
        outputs::add(
            graph,
            answer,
            [("label", table(Spec::bytes())), ("score", table(Spec::f32()))],
            move |rows| {
                let (names, scores): (Vec<_>, Vec<_>) =
                    rows.iter().flatten().map(|it| (&*it.name, it.score)).unzip();
                let shape = [rows.len(), columns];
                Ok([Tensor::from(names).reshape(shape)?, Tensor::new(shape, scores)?])
            },
        );
    }
}

pub(super) fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

pub(super) fn softmax(logits: &[f32]) -> Vec<f32> {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = || logits.iter().map(|logit| (logit - most).exp());
    let sum: f32 = weights().sum();
    weights().map(|weight| weight / sum).collect()
}

pub(super) fn add_to(
    model: &Arc<TextModel>,
    classes: &Classes,
    graph: &mut GraphBuilder,
    devices: &[String],
) -> fanin::Result<()> {
    let (text, pair) =
        (text_input(graph, TEXT), graph.optional_input(TEXT_PAIR, Spec::bytes().dim("batch")));
    let encoded = model.add_to(
        graph,
        devices,
        text,
        |node| node.optional_input(pair),
        |call, firsts, encoder| {
            let seconds = call.has_input(1).then(|| texts(call, 1, TEXT_PAIR)).transpose()?;
            if let Some(count) =
                seconds.as_ref().map(Vec::len).filter(|&count| count != firsts.len())
            {
                return Err(invalid(format!(
                    "{TEXT_PAIR:?} has {count} rows, but {TEXT:?} has {}",
                    firsts.len()
                )));
            }
            let row = |(index, first): (usize, &&str)| {
                Ok(Row::whole(
                    index,
                    encoder.encode(index, first, seconds.as_ref().map(|all| all[index]))?,
                ))
            };
            firsts.iter().enumerate().map(row).collect()
        },
    )?;

    let own = classes.clone();
    let answer = model.add_answer(graph, encoded, move |rows, options| {
        Ok(rows.into_iter().map(|logits| own.best(logits, &options)).collect())
    });
    classes.add_outputs(graph, answer, &model.defaults);
    Ok(())
}
