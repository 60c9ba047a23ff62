//! How well each text answers a query.

use std::sync::Arc;

use fanin::{GraphBuilder, Spec, Tensor};

use super::classify::sigmoid;
use super::text::{Row, TEXT, TextModel, text_input};
use super::{invalid, outputs};
use crate::tokenizer::rows::texts;

pub(super) const QUERY: &str = "query";
/// A shared query is tokenised with each text, so its length counts once for each.
const MOST_QUERY_BYTES: usize = 256 << 20;

/// One text's place in a ranking.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Ranked {
    /// Its position among the texts that were given.
    pub index: usize,
    /// From 0 to 1: the sigmoid of its logit.
    pub score: f32,
    /// What the model gave.
    pub logit: f32,
}

pub(super) fn add_to(
    model: &Arc<TextModel>,
    graph: &mut GraphBuilder,
    devices: &[String],
) -> fanin::Result<()> {
    let (query, text) = (graph.input(QUERY, Spec::bytes().dim("queries")), text_input(graph, TEXT));
    let this = model.clone();
    let encoded = model.add_to(
        graph,
        devices,
        text,
        |node| node.input(query),
        move |call, documents, encoder| {
            let queries = texts(call, 1, QUERY)?;
            if ![1, documents.len()].contains(&queries.len()) {
                let (queries, texts) = (queries.len(), documents.len());
                return Err(invalid(format!(
                    "there are {queries} queries for {texts} texts: give one, or one for each"
                )));
            }
            if let [query] = queries[..]
                && query.len().saturating_mul(documents.len()) > MOST_QUERY_BYTES
            {
                let (bytes, texts) = (query.len(), documents.len());
                return Err(invalid(format!(
                    "a query of {bytes} bytes is too long to be read for each of {texts} texts"
                )));
            }
            let text_tokens = this.defaults.overridden_by(call).text_tokens;
            let row = |(index, (query, &text)): (usize, (&&str, &&str))| {
                let text =
                    text_tokens.map_or(Ok(text), |tokens| this.tokenizer.start_of(text, tokens))?;
                Ok(Row::whole(index, encoder.encode(index, query, Some(text))?))
            };
            queries.iter().cycle().zip(documents).enumerate().map(row).collect()
        },
    )?;

    let ranking = model.add_answer(graph, encoded, |rows, _| {
        let rank = |(index, logits): (usize, &[f32])| Ranked {
            index,
            score: sigmoid(logits[0]),
            logit: logits[0],
        };
        let mut ranking: Vec<_> = rows.into_iter().enumerate().map(rank).collect();
        // By logits, which still differ where scores have come to 1.
        ranking.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok(ranking)
    });
    let ports = ["score", "logit"].map(|name| (name, Spec::f32().dim("batch")));
    outputs::add(graph, ranking, ports, |ranking| {
        let (mut scores, mut logits) = (vec![0.0; ranking.len()], vec![0.0; ranking.len()]);
        ranking.iter().for_each(|it| (scores[it.index], logits[it.index]) = (it.score, it.logit));
        Ok([scores, logits].map(Tensor::from))
    });
    Ok(())
}
