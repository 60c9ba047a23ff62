//! How well a set-up predicts a text, from its ONNX model's logits for every token.

use anyhow::Context;
use fanin::Request;
use fanin_onnx::decoder::{Batch, PAGE_TOKENS, Page};

use super::subject::Subject;

const TEXTS: [&str; 2] =
    [include_str!("../../../../docs/guide.md"), include_str!("../../../../docs/serving.md")];
const WINDOW: usize = 512;
const LAYERS: usize = 30;

pub fn of(subject: &Subject) -> anyhow::Result<f64> {
    let (task, executor) = (subject.generator.task(), subject.generator.plan().executor());
    let plan = subject.runtime.block_on(executor.load(&task.model().graph("onnx")?))?;
    let (mut surprise, mut count) = (0.0, 0.0);
    for text in TEXTS {
        for ids in
            task.tokenizer().context("it has no tokenizer")?.encode(text)?.ids().chunks(WINDOW)
        {
            let (mut batch, places) = (Batch::new(), Vec::from_iter(0..ids.len() as i64));
            batch.push(0, ids.len(), (0..WINDOW / PAGE_TOKENS).map(|_| Page::new(LAYERS)));
            let request = Request::new()
                .input("input_ids", ids.iter().map(|&id| i64::from(id)).collect::<Vec<_>>())
                .input("position_ids", places.clone())
                .input("rows", places);
            let outputs =
                subject.runtime.block_on(async { plan.run(request.context(batch)).await })?;
            let logits = outputs.slice::<f32>("logits")?;
            for (logits, &next) in logits.chunks(logits.len() / ids.len()).zip(&ids[1..]) {
                let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
                (surprise, count) =
                    (surprise + total.ln() - f64::from(logits[next as usize]), count + 1.0);
            }
        }
    }
    Ok((surprise / count).exp())
}
