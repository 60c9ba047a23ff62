//! A run's outputs, and the memory that they go into.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::Lease;
use super::lease::Results;
use crate::error::error;
use crate::graph::{NodeId, ValueId};
use crate::outputs::OutputList;
use crate::{DType, Data, Error, ErrorKind, Outputs, Result, Tensor, TensorError, TensorMut};

impl Lease {
    pub(super) fn wants_on_host(&self, index: usize) -> bool {
        let value = self.schedule.outputs()[index];
        !self.leaves_on_device || self.results.lock().buffers.iter().any(|(own, _)| *own == value)
    }

    pub(super) fn set_output(&self, index: usize, data: Data) {
        let mut results = self.results.lock();
        results.outputs[index] = Some(data);
        if results.has_abandoned_work {
            self.answer_if_complete(results);
        }
    }

    /// Lets the run answer once it has its outputs, though work that nobody waits for still holds it.
    #[cold]
    pub(super) fn note_abandoned_work(&self) {
        let mut results = self.results.lock();
        results.has_abandoned_work = true;
        self.answer_if_complete(results);
        self.lineage.iter().for_each(|lineage| lineage.parent.note_abandoned_work());
    }

    #[cold]
    fn answer_if_complete(&self, results: MutexGuard<'_, Results>) {
        let is_complete = results.answer.is_some() && results.outputs.iter().all(Option::is_some);
        drop(results);
        if !is_complete || self.is_sequence() || self.has_ended_from_any_thread() {
            return;
        }
        let mut results = self.results.lock();
        let Some(answer) = results.answer.take() else { return };
        let outputs = std::mem::take(&mut results.outputs);
        let buffers = std::mem::take(&mut results.buffers);
        drop(results);
        self.answer(answer, self.collect(outputs, buffers));
    }

    pub(crate) fn alloc_output(
        &self,
        node: NodeId,
        index: usize,
        dtype: DType,
        shape: &[usize],
        may_take_buffer: bool,
    ) -> Result<TensorMut> {
        let value = self.plan.wiring[node].outputs.get(index).copied().flatten();
        let is_callers = |&value: &ValueId| may_take_buffer && !self.schedule.is_supplied(value);
        let callers = value.filter(is_callers).and_then(|value| {
            let buffers = &mut self.results.lock().buffers;
            Some(buffers.swap_remove(buffers.iter().position(|(known, _)| *known == value)?))
        });
        match callers {
            Some((value, mut buffer)) => match buffer.reset(dtype, shape) {
                Ok(()) => Ok(buffer),
                Err(cause) => {
                    // The kernel may have guessed the shape, and go on to ask for another.
                    self.results.lock().buffers.push((value, buffer));
                    Err(self.unfit_buffer(value, &cause))
                }
            },
            None => {
                let buffer = self.plan.alloc(value, dtype, shape);
                buffer.map_err(|cause| no_buffer("output", index, &cause))
            }
        }
    }

    pub(crate) fn alloc_input(
        &self,
        node: NodeId,
        index: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        let buffer = self.plan.alloc(self.plan.wiring[node].value_at(index), dtype, shape);
        buffer.map_err(|cause| no_buffer("input", index, &cause))
    }

    fn unfit_buffer(&self, value: ValueId, cause: &TensorError) -> Error {
        error!(
            InvalidInput,
            "the buffer for {:?} does not fit: {cause}", self.plan.ports[value].name
        )
    }

    /// The outputs of a run that no error has ended.
    pub(super) fn collect(
        &self,
        mut outputs: OutputList,
        buffers: Vec<(ValueId, TensorMut)>,
    ) -> Result<Outputs> {
        // Every needed node leads to an output, so a gap means that a wake-up was lost.
        if outputs.iter().any(Option::is_none) {
            return Err(Error::runtime_stopped());
        }
        for (value, mut buffer) in buffers {
            let output =
                self.schedule.output_index(value).and_then(|index| outputs[index].as_mut());
            let output = output.expect("a value with a buffer is among the outputs");
            // It is a tensor unless it is absent.
            let Some(tensor) = output.get::<Tensor>() else { continue };
            buffer.copy_from(tensor).map_err(|cause| self.unfit_buffer(value, &cause))?;
            self.plan.executor.output_copies.fetch_add(1, Relaxed);
            *output = buffer.into();
        }
        Ok(Outputs::new(self.id, self.schedule.clone(), outputs))
    }
}

/// A shape that makes no sense is the kernel's fault, and not the request's.
#[cold]
fn no_buffer(side: &str, index: usize, cause: &Error) -> Error {
    match cause.kind() {
        kind @ (ErrorKind::OutOfMemory | ErrorKind::Overloaded) => {
            Error::new(kind, format!("{side} {index}: {cause}"))
        }
        _ => error!(KernelFailed, "{side} {index}: {cause}"),
    }
}
