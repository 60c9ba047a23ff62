//! The labelled spans in each text.
//!
//! A text that is longer than the model's limit is read in overlapping windows, so that none of its entities is lost.

use std::ops::Range;
use std::sync::Arc;

use fanin::{DType, GraphBuilder, Spec, Tensor};

use super::call::Aggregation;
use super::classify::{Classes, softmax};
use super::text::{Row, TEXT, TextModel, in_order, text_input};
use super::{ANSWER, invalid, outputs};
use crate::tokenizer::MOST_TOKENS;
use crate::tokenizer::rows::RowEncoder;

/// The label of a token outside any entity.
const OUTSIDE: &str = "O";
/// Each has an element for each entity. `row` is the number of its text, and the last two count code points.
const OUTPUTS: [(&str, DType); 6] = [
    ("row", DType::I64),
    ("label", DType::Bytes),
    ("word", DType::Bytes),
    ("score", DType::F32),
    ("start", DType::I64),
    ("end", DType::I64),
];

/// A span of a text that names something.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Entity {
    /// Its class, such as `PER`, without any `B-` or `I-`.
    pub label: Arc<str>,
    /// The mean probability of its tokens' labels.
    pub score: f32,
    /// Its words, as the text has them.
    pub word: String,
    /// Where it is in the text, in bytes.
    pub bytes: Range<usize>,
    /// The same in Unicode code points, as Python counts.
    pub chars: Range<usize>,
}

/// A token or a word, with its best label.
struct Piece<'a> {
    bytes: Range<usize>,
    label: &'a str,
    score: f32,
}

pub(super) fn add_to(
    model: &Arc<TextModel>,
    classes: &Classes,
    graph: &mut GraphBuilder,
    devices: &[String],
) -> fanin::Result<()> {
    let (text, limit) = (text_input(graph, TEXT), model.tokenizer.max_length());
    let (groups, outputs) = model.add_to(
        graph,
        devices,
        text,
        |node| node,
        move |_, texts, encoder| {
            // Each text's first window is free, as for any other task.
            let (mut rows, mut spare) = (Vec::new(), MOST_TOKENS / limit.unwrap_or(1));
            for (index, text) in texts.iter().enumerate() {
                add_windows(&mut rows, (index, text), (limit, &mut spare), encoder)?;
            }
            Ok(rows)
        },
    )?;

    let (model, classes) = (model.clone(), classes.clone());
    let answer =
        graph.blocking(ANSWER, (text, groups, outputs), move |(texts, groups, outputs), call| {
            let aggregation = model.defaults.overridden_by(call).aggregation.unwrap_or_default();
            let rows = in_order(&groups, &outputs)?;
            let by_text =
                texts.strings()?.into_iter().zip(rows.chunk_by(|a, b| a.0.text == b.0.text));
            let find = |(text, windows)| {
                entities(text, &pieces(text, windows, &model, &classes, aggregation))
            };
            Ok(by_text.map(find).collect::<Vec<_>>())
        });

    let ports = OUTPUTS.map(|(name, dtype)| (name, Spec::of(dtype).dim("entities")));
    outputs::add(graph, answer, ports, |texts| {
        let all = || {
            texts.iter().zip(0_i64..).flat_map(|(found, row)| found.iter().map(move |it| (row, it)))
        };
        let numbers =
            |of: fn((i64, &Entity)) -> i64| Tensor::from(all().map(of).collect::<Vec<_>>());
        let words =
            |of: fn(&Entity) -> &str| Tensor::from(all().map(|(_, it)| of(it)).collect::<Vec<_>>());
        Ok([
            numbers(|(row, _)| row),
            words(|it| &it.label),
            words(|it| &it.word),
            Tensor::from(all().map(|(_, it)| it.score).collect::<Vec<_>>()),
            numbers(|(_, it)| it.chars.start as i64),
            numbers(|(_, it)| it.chars.end as i64),
        ])
    });
    Ok(())
}

/// Each window but the first starts about two thirds into the one before, at a word if it can. It takes one of the
/// `spare` windows.
fn add_windows(
    rows: &mut Vec<Row>,
    (index, text): (usize, &str),
    (limit, spare): (Option<usize>, &mut usize),
    encoder: &mut RowEncoder<'_>,
) -> fanin::Result<()> {
    let (mut start, end) = (0, text.trim_end().len());
    loop {
        let row = rows.push_mut(Row {
            text: index,
            start,
            tokens: encoder.encode(index, &text[start..], None)?,
        });
        let spans: Vec<_> = spans(text, row).flatten().collect();
        let Some(last) = spans.last().filter(|last| Some(row.len()) == limit && last.end < end)
        else {
            return Ok(());
        };
        *spare = spare.checked_sub(1).ok_or_else(|| {
            invalid(format!("row {index}: past the model's limit, the texts need over {MOST_TOKENS} more tokens together"))
        })?;
        let starts =
            spans[spans.len() / 2..=spans.len() * 2 / 3].iter().rev().map(|span| span.start);
        let mut starts = starts.filter(|&next| next > start);
        start =
            starts.clone().find(|&at| starts_word(text, at)).or(starts.next()).unwrap_or(last.end);
    }
}

fn starts_word(text: &str, at: usize) -> bool {
    text[..at].ends_with(char::is_whitespace) || text[at..].starts_with(char::is_whitespace)
}

/// The bytes of the whole text that each token stands for, unless the tokenizer has added it.
fn spans<'a>(text: &'a str, row: &'a Row) -> impl Iterator<Item = Option<Range<usize>>> + 'a {
    // A tokenizer that trims the space before a token can leave an offset inside a character.
    let place = |offset: usize| text.ceil_char_boundary(row.start + offset);
    let offsets = row.tokens.offsets().unwrap_or_default().iter();
    offsets.map(move |own| Some(place(own.start)..place(own.end)).filter(|bytes| !bytes.is_empty()))
}

/// The byte from which the window `next` labels the text, in place of the one before it.
///
/// That is once it has a little to look back on, since models are mostly trained on short texts and so are worst at their
/// last positions. It is at a word if it can be, where both windows have the same tokens.
fn handover(text: &str, before: &Row, next: &Row) -> usize {
    let end = spans(text, before).flatten().last().map_or(next.start, |last| last.end);
    let earliest = next.start + end.saturating_sub(next.start) / 16;
    let mut starts =
        spans(text, next).flatten().map(|span| span.start).filter(|&at| earliest < at && at < end);
    let first = starts.next();
    first.into_iter().chain(starts).find(|&at| starts_word(text, at)).or(first).unwrap_or(end)
}

fn pieces<'a>(
    text: &str,
    windows: &[(&Row, &[f32])],
    model: &TextModel,
    classes: &'a Classes,
    aggregation: Aggregation,
) -> Vec<Piece<'a>> {
    let (mut pieces, mut from) = (Vec::<Piece<'_>>::new(), 0);
    for (index, &(row, logits)) in windows.iter().enumerate() {
        let until =
            windows.get(index + 1).map_or(usize::MAX, |(next, _)| handover(text, row, next));
        let tokens = spans(text, row).zip(row.tokens.ids()).zip(logits.chunks(classes.names.len()));
        for ((bytes, &id), logits) in tokens {
            let Some(bytes) = bytes.filter(|bytes| (from..until).contains(&bytes.start)) else {
                continue;
            };
            if aggregation == Aggregation::First
                && let Some(word) = pieces.last_mut()
                && model
                    .tokenizer
                    .continues_word(id)
                    .unwrap_or_else(|| !starts_word(text, bytes.start))
            {
                word.bytes.end = bytes.end;
                continue;
            }
            let scores = softmax(logits).into_iter().zip(classes.names.iter());
            let (score, label) = scores
                .reduce(|best, it| if it.0 > best.0 { it } else { best })
                .expect("a model has a class");
            pieces.push(Piece { bytes, label, score });
        }
        from = until;
    }
    pieces
}

/// Joins each piece to the one before if they are of one class, and its label does not begin an entity.
fn entities(text: &str, pieces: &[Piece<'_>]) -> Vec<Entity> {
    fn class<'a>(piece: &Piece<'a>) -> &'a str {
        ["B-", "I-"]
            .iter()
            .find_map(|prefix| piece.label.strip_prefix(prefix))
            .unwrap_or(piece.label)
    }
    let runs = pieces.chunk_by(|a, b| class(a) == class(b) && !b.label.starts_with("B-"));
    // How many characters there are before a byte, which only moves on.
    let (mut counted, mut chars) = (0, 0);
    let entity = |run: &[Piece<'_>]| {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        // Some tokenizers count the space before a word as a part of it.
        let word = text[first.bytes.start..last.bytes.end].trim_start();
        let bytes = last.bytes.end - word.len()..last.bytes.end;
        chars += text[counted..first.bytes.start].chars().count();
        counted = first.bytes.start;
        let start = chars + text[counted..bytes.start].chars().count();
        Entity {
            label: class(first).into(),
            score: run.iter().map(|piece| piece.score).sum::<f32>() / run.len() as f32,
            word: word.into(),
            bytes,
            chars: start..start + word.chars().count(),
        }
    };
    runs.filter(|run| class(&run[0]) != OUTSIDE)
        .map(entity)
        .filter(|it| !it.word.is_empty())
        .collect()
}
