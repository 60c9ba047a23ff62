//! A tokenizer as a node of a graph.

use fanin::{Call, DType, Dim, Program, Signature, Spec, TensorMut};

use super::rows::{RowEncoder, SHORT_TEXT, texts};
use super::{Side, Tokenizer, Tokens};

const INPUTS: [&str; 2] = ["text", "text_pair"];

impl Tokenizer {
    /// A program that turns `text: bytes[batch]` into `input_ids`, `attention_mask` and `token_type_ids`, each
    /// `i64[batch, tokens]`. It stops when its run does.
    ///
    /// With [offsets](super::TokenizerBuilder::offsets) it also gives `offsets: i64[batch, tokens, 2]`: each
    /// token's first byte and the one after its last, or zeros for padding and the special tokens that it adds.
    pub fn program(&self) -> Program {
        self.program_of(&INPUTS[..1])
    }

    /// As [`Tokenizer::program`], for [pairs](Tokenizer::encode_pair) from `text` and `text_pair`, both
    /// `bytes[batch]`.
    pub fn pair_program(&self) -> Program {
        self.program_of(&INPUTS)
    }

    fn program_of(&self, inputs: &[&str]) -> Program {
        let length = self.fixed_length.map_or("tokens".into(), Dim::Fixed);
        let tokens = Spec::i64().dim("batch").dim(length);
        let mut signature = Signature::new();
        for &name in inputs {
            signature = signature.input(name, Spec::bytes().dim("batch"));
        }
        for name in ["input_ids", "attention_mask", "token_type_ids"] {
            signature = signature.output(name, tokens.clone());
        }
        if self.has_offsets {
            signature = signature.output("offsets", tokens.dim(2));
        }
        let (tokenizer, takes_pairs) = (self.clone(), inputs.len() == 2);
        let tokenize = move |call: &mut Call| {
            let firsts = texts(call, 0, INPUTS[0])?;
            let seconds = if takes_pairs { texts(call, 1, INPUTS[1])? } else { Vec::new() };
            let mut encoder = RowEncoder::new(&tokenizer, call);
            // One by one: the library's batch calls would start a thread pool outside the budget.
            let rows = firsts.iter().enumerate();
            let rows =
                rows.map(|(row, first)| encoder.encode(row, first, seconds.get(row).copied()));
            let rows = rows.collect::<fanin::Result<Vec<_>>>()?;
            let _memory = encoder.finish();
            tokenizer.pad(call, &rows)
        };
        Program::blocking(tokenize)
            .with_label("tokenize")
            .with_signature(signature)
            .inline_below(SHORT_TEXT)
    }

    fn pad(&self, call: &Call, rows: &[Tokens]) -> anyhow::Result<Vec<TensorMut>> {
        let longest = rows.iter().map(|row| row.ids().len()).max().unwrap_or(0);
        let length = self.fixed_length.unwrap_or(longest);
        // Each row, and the position of its first token among all of the batch's.
        let placed = rows.iter().enumerate().map(|(index, row)| match self.pad_side {
            Side::Left => (row, (index + 1) * length - row.ids().len()),
            Side::Right => (row, index * length),
        });
        let output = |index, padding: u32, value: fn(&Tokens, usize) -> u32| {
            let mut output = call.alloc_output(index, DType::I64, [rows.len(), length])?;
            let elements = output.as_mut_slice::<i64>()?;
            elements.fill(padding.into());
            for (row, start) in placed.clone() {
                for token in 0..row.ids().len() {
                    elements[start + token] = value(row, token).into();
                }
            }
            anyhow::Ok(output)
        };
        let pad_type = self.file.padding.as_ref().map_or(0, |padding| padding.pad_type_id);
        let mut outputs = vec![
            output(0, self.pad_id, |row, token| row.ids()[token])?,
            output(1, 0, |_, _| 1)?,
            output(2, pad_type, |row, token| row.type_ids()[token])?,
        ];
        if self.has_offsets {
            let mut offsets = call.alloc_output(3, DType::I64, [rows.len(), length, 2])?;
            let (pairs, _) = offsets.as_mut_slice::<i64>()?.as_chunks_mut();
            for (row, start) in placed {
                for (pair, bytes) in
                    pairs[start..].iter_mut().zip(row.offsets().unwrap_or_default())
                {
                    *pair = [bytes.start.try_into()?, bytes.end.try_into()?];
                }
            }
            outputs.push(offsets);
        }
        Ok(outputs)
    }
}
