//! A tokenizer as a node of a graph.

use std::cell::RefCell;

use fanin::{
    Call, DType, Dim, Error, ErrorKind, MemoryReservation, Program, Signature, Spec, TensorMut,
};

use super::{Side, Tokenizer, Tokens};

/// Bytes that take under about 100 µs.
const SHORT_TEXT: usize = 256;
/// So much memory is left to the budget's headroom, so that ordinary texts are never refused for other calls.
const UNCOUNTED: usize = 4 << 20;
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
            let memory = RefCell::new(call.memory().empty_reservation());
            tokenizer.pad(call, &tokenizer.rows(call, takes_pairs, &memory)?)
        };
        Program::blocking(tokenize)
            .with_label("tokenize")
            .with_signature(signature)
            .inline_below(SHORT_TEXT)
    }

    /// `memory` grows to cover the rows and the work on them.
    fn rows(
        &self,
        call: &Call,
        takes_pairs: bool,
        memory: &RefCell<MemoryReservation>,
    ) -> fanin::Result<Vec<Tokens>> {
        let texts = |index: usize| {
            call.input(index)?.strings().map_err(|cause| {
                Error::new(ErrorKind::InvalidInput, format!("input {:?}: {cause}", INPUTS[index]))
            })
        };
        let (firsts, seconds) = (texts(0)?, if takes_pairs { texts(1)? } else { Vec::new() });
        let cover = |bytes: usize| {
            let (needed, mut memory) =
                (bytes.saturating_sub(UNCOUNTED) as u64, memory.borrow_mut());
            match needed.checked_sub(memory.bytes()) {
                Some(more @ 1..) => memory.grow(more),
                _ => Ok(()),
            }
        };
        let (mut rows, mut kept) = (Vec::new(), 0);
        // One by one: the library's batch calls would start a thread pool outside the budget.
        for (index, first) in firsts.iter().enumerate() {
            let may_proceed = |bytes: usize| match call.is_cancelled() {
                true => Err(Error::new(ErrorKind::Cancelled, "the run has ended")),
                false => cover(kept + bytes * (1 + usize::from(takes_pairs))),
            };
            let row = self.encode_row(first, seconds.get(index).copied(), &may_proceed);
            let row =
                row.map_err(|cause| Error::new(cause.kind(), format!("row {index}: {cause}")))?;
            kept += rows.push_mut(row).bytes();
        }
        let mut memory = memory.borrow_mut();
        let spare = memory.bytes().saturating_sub(kept as u64);
        memory.shrink(spare);
        Ok(rows)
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
