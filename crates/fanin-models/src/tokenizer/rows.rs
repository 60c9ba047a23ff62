//! Tokenising the texts of one call, within its memory budget and only while it is wanted.

use std::cell::RefCell;

use fanin::{Call, Error, ErrorKind, MemoryReservation};

use super::{Tokenizer, Tokens};

/// Bytes that take under about 100 µs.
pub(crate) const SHORT_TEXT: usize = 256;
/// So much memory is left to the budget's headroom, so that ordinary texts are never refused for other calls.
const UNCOUNTED: usize = 4 << 20;

/// The call's input at `index`, which messages call `name`.
pub(crate) fn texts<'a>(call: &'a Call, index: usize, name: &str) -> fanin::Result<Vec<&'a str>> {
    let strings = call.input(index)?.strings();
    strings.map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("input {name:?}: {cause}")))
}

pub(crate) struct RowEncoder<'a> {
    tokenizer: &'a Tokenizer,
    call: &'a Call,
    /// It grows to cover the rows and the work on them.
    memory: RefCell<MemoryReservation>,
    /// The bytes of the rows so far.
    kept: usize,
}

impl<'a> RowEncoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, call: &'a Call) -> Self {
        Self { tokenizer, call, memory: call.memory().empty_reservation().into(), kept: 0 }
    }

    /// `row` is for messages.
    pub(crate) fn encode(
        &mut self,
        row: usize,
        first: &str,
        second: Option<&str>,
    ) -> fanin::Result<Tokens> {
        let may_proceed =
            |bytes: usize| self.may_proceed(bytes * (1 + usize::from(second.is_some())));
        let tokens = self.tokenizer.encode_row(first, second, &may_proceed);
        let tokens =
            tokens.map_err(|cause| Error::new(cause.kind(), format!("row {row}: {cause}")))?;
        self.kept += tokens.bytes();
        Ok(tokens)
    }

    /// Fails unless the call is still wanted, and can have `bytes` for work beside its rows.
    pub(crate) fn may_proceed(&self, bytes: usize) -> fanin::Result<()> {
        if self.call.is_cancelled() {
            return Err(Error::new(ErrorKind::Cancelled, "the run has ended"));
        }
        let (needed, mut memory) =
            ((self.kept + bytes).saturating_sub(UNCOUNTED) as u64, self.memory.borrow_mut());
        match needed.checked_sub(memory.bytes()) {
            Some(more @ 1..) => memory.grow(more),
            _ => Ok(()),
        }
    }

    /// What the rows hold of the budget.
    pub(crate) fn finish(self) -> MemoryReservation {
        let mut memory = self.memory.into_inner();
        memory.shrink(memory.bytes().saturating_sub(self.kept as u64));
        memory
    }
}
