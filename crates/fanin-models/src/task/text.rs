//! What all tasks on text share: texts become groups of similar length, and the model runs on each group.
//!
//! A group is no larger than a batch, so a large request is cut up by its tokens and not by its texts. The groups of
//! small requests are joined again by the model node's batching.

use std::sync::Arc;
use std::thread::available_parallelism;

use fanin::graph::NodeBuilder;
use fanin::{Batching, Call, Graph, GraphBuilder, Program, Reply, Spec, Tensor, Value};

use super::call::CallOptions;
use super::{ANSWER, invalid};
use crate::network::{INPUTS, Network, TOKENS};
use crate::tokenizer::rows::{RowEncoder, SHORT_TEXT, texts};
use crate::tokenizer::{MOST_TOKENS, Tokenizer, Tokens};

pub(super) const TEXT: &str = "text";
/// The node whose value is the groups.
pub(super) const TOKENIZE: &str = "tokenize";
/// The node whose value is the tokens of the whole texts. It runs only for a request that asks for that.
pub(super) const SPLIT: &str = "split";

/// The padding in a batch for an export, in tokens. It is about what one more call would cost.
const EXPORT_PADDING: usize = 32;
/// The same in batches, for a packed model. It matters only to a device that runs the padded form.
const PACKED_PADDING: usize = 8;
/// An answer of fewer takes less time than waking a thread would.
const FEW_NUMBERS: usize = 2048;

pub(super) struct TextModel {
    pub(super) tokenizer: Tokenizer,
    pub(super) network: Network,
    pub(super) batch_tokens: usize,
    pub(super) defaults: CallOptions,
}

/// One sequence for the model.
pub(super) struct Row {
    /// Which of the request's texts it is from.
    pub(super) text: usize,
    /// The byte of that text at which it starts.
    pub(super) start: usize,
    pub(super) tokens: Tokens,
}

impl Row {
    pub(super) fn whole(text: usize, tokens: Tokens) -> Self {
        Self { text, start: 0, tokens }
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.ids().len()
    }
}

/// Rows for one call, the shortest first.
pub(super) type Group = Arc<[Row]>;

/// The values from which a task computes its answer: the groups, and the model's output for each.
pub(super) type Encoded = (Value<Vec<Group>>, Value<Vec<Tensor>>);

/// Each row with its part of the model's output, in the order of the texts.
pub(super) fn in_order<'a>(
    groups: &'a [Group],
    outputs: &'a [Tensor],
) -> anyhow::Result<Vec<(&'a Row, &'a [f32])>> {
    let mut rows = Vec::new();
    for (group, output) in groups.iter().zip(outputs) {
        rows.extend(group.iter().zip(output.as_slice()?.chunks(output.len() / group.len())));
    }
    rows.sort_unstable_by_key(|(row, _)| (row.text, row.start));
    Ok(rows)
}

pub(super) fn text_input(graph: &mut GraphBuilder, name: &str) -> Value {
    graph.input(name, Spec::bytes().dim("batch"))
}

impl TextModel {
    /// Adds the nodes up to the model's output. The node that tokenises reads `text` and then what `wire` gives it,
    /// and calls `rows`.
    pub(super) fn add_to(
        self: &Arc<Self>,
        graph: &mut GraphBuilder,
        devices: &[String],
        text: Value,
        wire: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
        rows: impl Fn(&Call, &[&str], &mut RowEncoder<'_>) -> fanin::Result<Vec<Row>>
        + Send
        + Sync
        + 'static,
    ) -> fanin::Result<Encoded> {
        let this = self.clone();
        let tokenize = move |call: &mut Call| {
            let (options, texts) = (this.defaults.overridden_by(call), texts(call, 0, TEXT)?);
            // Windows, which have offsets, are cut from the start of what is left of a text.
            let side = options.truncate_side.filter(|_| !this.tokenizer.has_offsets());
            let tokenizer = this.tokenizer.cutting(options.truncates, side);
            let rows = rows(call, &texts, &mut RowEncoder::new(&tokenizer, call))?;
            Ok(Reply::value(this.group(rows)?))
        };
        let tokenize = Program::blocking(tokenize).with_label("tokenize").inline_below(SHORT_TEXT);
        let groups = wire(graph.node(TOKENIZE, tokenize).input(text)).output_value::<Vec<Group>>();
        graph.weigh(|groups: &Vec<Group>| {
            groups.iter().flat_map(|it| &**it).map(|row| row.tokens.bytes()).sum()
        });

        let whole = self.tokenizer.without_limit();
        _ = graph
            .blocking(SPLIT, text, move |text: Tensor, call| split(&whole, &text.strings()?, call));

        let (body, group, output) = self.body(devices)?;
        // Enough to keep a device busy, and few enough for other requests to get in between.
        let concurrency = 2 * devices.len() * available_parallelism().map_or(1, usize::from);
        let outputs = graph.map("encode", &body).each(group, groups).concurrency(concurrency);
        Ok((groups, outputs.collect(output)))
    }

    /// Adds the node that makes the task's answer of each row's numbers, in the order of the texts.
    pub(super) fn add_answer<T: Send + Sync + 'static>(
        &self,
        graph: &mut GraphBuilder,
        (groups, outputs): Encoded,
        answer: impl Fn(Vec<&[f32]>, CallOptions) -> fanin::Result<Vec<T>> + Send + Sync + 'static,
    ) -> Value<Vec<T>> {
        let defaults = self.defaults.clone();
        let program = Program::blocking(move |call: &mut Call| {
            let rows = in_order(call.value::<Vec<Group>>(0)?, call.value::<Vec<Tensor>>(1)?)?;
            let numbers = rows.into_iter().map(|(_, numbers)| numbers).collect();
            Ok(Reply::value(answer(numbers, defaults.overridden_by(call))?))
        });
        let node =
            graph.node(ANSWER, program.inline_below(FEW_NUMBERS)).input(groups).input(outputs);
        node.work_size(|call| Ok(call.value::<Vec<Tensor>>(1)?.iter().map(Tensor::len).sum()))
            .output_value()
    }

    pub(super) fn group(&self, mut rows: Vec<Row>) -> fanin::Result<Vec<Group>> {
        if let Some(Row { text, .. }) = rows.iter().find(|row| row.len() == 0) {
            return Err(invalid(format!(
                "row {text}: the text has no tokens, and the model needs one"
            )));
        }
        rows.sort_by_key(Row::len);
        let (mut groups, mut group, mut tokens) = (Vec::new(), Vec::new(), 0);
        for row in rows {
            let length = self.network.fixed_length.unwrap_or(row.len());
            let is_full = self.network.takes_one_row
                || tokens + length > self.batch_tokens
                || group.len() * length - tokens > self.most_padding();
            if is_full && !group.is_empty() {
                groups.push(std::mem::take(&mut group).into());
                tokens = 0;
            }
            tokens += length;
            group.push(row);
        }
        groups.extend((!group.is_empty()).then(|| group.into()));
        Ok(groups)
    }

    fn most_padding(&self) -> usize {
        match self.network.is_packed {
            true => self.batch_tokens.saturating_mul(PACKED_PADDING),
            false => EXPORT_PADDING,
        }
    }

    /// The graph for one group, with its input and its output.
    fn body(&self, devices: &[String]) -> fanin::Result<(Graph, Value<Group>, Value)> {
        let Network { ref model, is_packed, takes_one_row, fixed_length, .. } = self.network;
        let (mut body, pad_id) = (Graph::builder("encode"), self.tokenizer.pad_id());
        let group = body.input_value::<Group>("group");
        let (ids, mask, types) =
            body.task_outputs("pad", group, INPUTS, async move |group: Group, _| {
                let length = fixed_length.or(group.last().map(Row::len)).unwrap_or(0);
                let pad = |padding: u32, value: fn(&Tokens, usize) -> u32| {
                    let element = |row: &Row, at| {
                        if at < row.len() { value(&row.tokens, at) } else { padding }
                    };
                    let rows = group
                        .iter()
                        .flat_map(|row| (0..length).map(move |at| i64::from(element(row, at))));
                    Tensor::new([group.len(), length], rows.collect())
                };
                Ok((
                    pad(pad_id, |it, at| it.ids()[at])?,
                    pad(0, |_, _| 1)?,
                    pad(0, |it, at| it.type_ids()[at])?,
                ))
            });

        let mut node =
            body.node("model", model.program()).on_any(devices.to_vec()).inputs([ids, mask, types]);
        if is_packed {
            node = node.work_size(|call| {
                Ok(call.input(1)?.as_slice::<i64>()?.iter().sum::<i64>() as usize)
            });
        }
        if !takes_one_row {
            // Unless the node states it, a call's size is the elements of all its inputs.
            let size = self.batch_tokens.saturating_mul(if is_packed { 1 } else { INPUTS.len() });
            let batching = Batching::new(self.batch_tokens).max_size(size);
            node = node.batch(match fixed_length {
                Some(_) => batching,
                None => batching
                    .pad([TOKENS], self.most_padding().saturating_mul(INPUTS.len()))
                    .pad_with(INPUTS[0], i64::from(pad_id)),
            });
        }
        let output = node.output();
        body.output("output", output);
        Ok((body.build()?, group, output))
    }
}

fn split(tokenizer: &Tokenizer, texts: &[&str], call: &Call) -> anyhow::Result<Vec<Tokens>> {
    let (mut encoder, mut rows, mut count) = (RowEncoder::new(tokenizer, call), Vec::new(), 0);
    for (index, text) in texts.iter().enumerate() {
        count += rows.push_mut(encoder.encode(index, text, None)?).ids().len();
        if count > MOST_TOKENS {
            Err(invalid(format!("the texts have over {MOST_TOKENS} tokens together")))?;
        }
    }
    Ok(rows)
}
