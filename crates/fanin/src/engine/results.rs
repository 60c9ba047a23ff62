//! A run's outputs, and the memory that they go into.

use std::sync::atomic::Ordering::Relaxed;

use super::Lease;
use crate::error::error;
use crate::graph::{NodeId, ValueId};
use crate::outputs::OutputList;
use crate::{DType, Data, Error, Outputs, Result, Tensor, TensorError, TensorMut};

impl Lease {
    pub(super) fn wants_on_host(&self, index: usize) -> bool {
        let value = self.schedule.outputs()[index];
        !self.leaves_on_device || self.results.lock().buffers.iter().any(|(own, _)| *own == value)
    }

    pub(super) fn set_output(&self, index: usize, data: Data) {
        self.results.lock().outputs[index] = Some(data);
    }

    pub(crate) fn alloc_output(
        &self,
        node: NodeId,
        index: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        let value = self.plan.wiring[node].outputs.get(index).copied().flatten();
        let callers = value.filter(|&value| !self.schedule.is_supplied(value)).and_then(|value| {
            let buffers = &mut self.results.lock().buffers;
            Some(buffers.swap_remove(buffers.iter().position(|(known, _)| *known == value)?))
        });
        match callers {
            Some((value, mut buffer)) => {
                buffer.reset(dtype, shape).map_err(|cause| self.unfit_buffer(value, &cause))?;
                Ok(buffer)
            }
            None => (self.plan.alloc(value, dtype, shape))
                .map_err(|cause| error!(KernelFailed, "output {index}: {cause}")),
        }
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
            let tensor = output.get::<Tensor>().expect("a value with a buffer is a tensor");
            buffer.copy_from(tensor).map_err(|cause| self.unfit_buffer(value, &cause))?;
            self.plan.executor.output_copies.fetch_add(1, Relaxed);
            *output = buffer.into();
        }
        Ok(Outputs::new(self.id, self.schedule.clone(), outputs))
    }
}
