use std::path::Path;

use anyhow::anyhow;
use fanin::{Call, DType, Error, ErrorKind, Program, Signature, Spec, TensorMut};
use tokenizers::{Encoding, PaddingDirection, PaddingParams, Tokenizer};

/// Bytes that take under about 100 µs.
const SHORT_TEXT: usize = 256;

/// Turns `text: bytes[batch]` into `input_ids`, `attention_mask` and `token_type_ids`, each
/// `i64[batch, tokens]`, with the Hugging Face `tokenizer.json` at `path`. This blocks, to read it.
///
/// Rows are padded to the longest in the batch, whatever length the file asks for. They are cut off
/// where the file says so.
///
/// # Errors
/// If the file cannot be read or is not a tokenizer.
pub fn tokenize(path: impl AsRef<Path>) -> anyhow::Result<Program> {
    let path = path.as_ref();
    let mut tokenizer = Tokenizer::from_file(path)
        .map_err(|cause| anyhow!("{}: cannot read a tokenizer: {cause}", path.display()))?;
    let padding = tokenizer.get_padding().cloned().unwrap_or_default();
    tokenizer.with_padding(None);

    let tokens = || Spec::i64().shape(["batch", "tokens"]);
    let signature = Signature::new()
        .input("text", Spec::bytes().dim("batch"))
        .output("input_ids", tokens())
        .output("attention_mask", tokens())
        .output("token_type_ids", tokens());
    let program = Program::blocking(move |call| encode(&tokenizer, &padding, call));
    Ok(program.with_label("tokenize").with_signature(signature).inline_below(SHORT_TEXT))
}

fn encode(
    tokenizer: &Tokenizer,
    padding: &PaddingParams,
    call: &Call,
) -> anyhow::Result<[TensorMut; 3]> {
    let texts = call.input(0)?.strings();
    let texts = texts
        .map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("input \"text\": {cause}")))?;
    // One by one: the library's batch calls would start a thread pool outside the budget.
    let rows = texts.into_iter().map(|text| tokenizer.encode_fast(text, true));
    let rows: Vec<Encoding> = rows.collect::<Result<_, _>>().map_err(anyhow::Error::from_boxed)?;
    let longest = rows.iter().map(Encoding::len).max().unwrap_or(0);

    let output = |index, field: fn(&Encoding) -> &[u32], pad: u32| {
        let mut output = call.alloc_output(index, DType::I64, [rows.len(), longest])?;
        for (padded, row) in output.as_mut_slice::<i64>()?.chunks_mut(longest.max(1)).zip(&rows) {
            let start = match padding.direction {
                PaddingDirection::Left => longest - row.len(),
                PaddingDirection::Right => 0,
            };
            padded.fill(pad.into());
            padded[start..].iter_mut().zip(field(row)).for_each(|(wide, &id)| *wide = id.into());
        }
        anyhow::Ok(output)
    };
    Ok([
        output(0, Encoding::get_ids, padding.pad_id)?,
        output(1, Encoding::get_attention_mask, 0)?,
        output(2, Encoding::get_type_ids, padding.pad_type_id)?,
    ])
}
