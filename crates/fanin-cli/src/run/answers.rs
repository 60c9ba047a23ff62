//! A task's outputs as a table of labels and words.

use fanin::Outputs;
use fanin_models::TaskKind;

use crate::inputs::Inputs;
use crate::output;

/// The characters of a text that are shown.
const CAPTION: usize = 60;

/// `None` for a task whose outputs are only numbers.
pub fn table(
    kind: TaskKind,
    inputs: &Inputs,
    outputs: &Outputs,
) -> anyhow::Result<Option<Vec<String>>> {
    let captions = inputs.captions(if kind == TaskKind::ClassifyImage { "image" } else { "text" });
    let caption = |row: usize| match captions.get(row) {
        Some(text) if let Some((end, _)) = text.char_indices().nth(CAPTION) => {
            format!("{}...", &text[..end])
        }
        Some(text) => text.clone(),
        None => format!("row {row}"),
    };
    let words = |name| anyhow::Ok(outputs.tensor(name)?.strings()?);
    let Ok(scores) = outputs.slice::<f32>("score") else { return Ok(None) };
    let score = |index: usize| format!("{:.4}", scores[index]);

    Ok(Some(match kind {
        TaskKind::Rerank => {
            let (logits, mut rows) =
                (outputs.slice::<f32>("logit")?, (0..scores.len()).collect::<Vec<_>>());
            rows.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let line = |row| [score(row), format!("{:.3}", logits[row]), caption(row)];
            with_header(["score", "logit", "text"], rows.into_iter().map(line))
        }
        TaskKind::Entities => {
            let [rows, starts, ends] =
                ["row", "start", "end"].map(|name| outputs.slice::<i64>(name));
            let (rows, starts, ends, labels, found) =
                (rows?, starts?, ends?, words("label")?, words("word")?);
            let line = |index: usize| {
                let is_first = index == 0 || rows[index - 1] != rows[index];
                let text = if is_first { caption(rows[index] as usize) } else { String::new() };
                [
                    found[index].into(),
                    labels[index].into(),
                    score(index),
                    format!("{}..{}", starts[index], ends[index]),
                    text,
                ]
            };
            with_header(["word", "label", "score", "at", "in"], (0..scores.len()).map(line))
        }
        _ => {
            let (labels, [_, columns]) = (words("label")?, outputs.tensor("label")?.dims()?);
            let line = |index: usize| {
                let input = if index.is_multiple_of(columns) {
                    caption(index / columns)
                } else {
                    String::new()
                };
                [labels[index].into(), score(index), input]
            };
            with_header(["label", "score", "input"], (0..scores.len()).map(line))
        }
    }))
}

fn with_header<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    output::table([header.map(String::from)].into_iter().chain(rows))
}
