//! Where a call's outputs go.

use anyhow::Context;
use fanin::{Call, DType, Dim, Port, Reply, Signature, Tensor, TensorMut};
use ort::memory::MemoryInfo;
use ort::session::{IoBinding, SessionOutputs};

use super::values;
use crate::signature::dims;

/// Memory for the outputs whose shapes have been guessed from the declared ones.
pub(super) struct Outputs<'a> {
    ports: &'a [Port],
    buffers: Vec<Option<TensorMut>>,
    /// Whether the engine is to write into the buffers. It fails if their shapes are wrong.
    pub(super) are_in_place: bool,
}

impl<'a> Outputs<'a> {
    /// The engine allocates every output, and it is copied.
    pub(super) fn copied(signature: &'a Signature) -> Self {
        let ports = signature.outputs();
        Self { ports, buffers: ports.iter().map(|_| None).collect(), are_in_place: false }
    }

    /// With a buffer for each output whose shape follows from the declared names and the inputs.
    pub(super) fn guessed(signature: &'a Signature, call: &Call) -> Self {
        let extent = |dim: &Dim| match dim {
            Dim::Fixed(extent) => Some(*extent),
            Dim::Named(_) => signature.inputs().iter().enumerate().find_map(|(index, port)| {
                let axis = dims(port)?.iter().position(|own| own == dim)?;
                call.input(index).ok()?.shape().get(axis).copied()
            }),
            _ => None,
        };
        let buffer = |(index, port): (usize, &Port)| {
            let shape: Vec<_> = dims(port)?.iter().map(extent).collect::<Option<_>>()?;
            let dtype = port.ty().spec()?.dtype().filter(|&dtype| dtype != DType::Bytes)?;
            // If there is no room for the guess, there may be for the real shape.
            call.alloc_output(index, dtype, shape).ok()
        };
        let ports = signature.outputs();
        let buffers: Vec<_> = ports.iter().enumerate().map(buffer).collect();
        Self { ports, are_in_place: buffers.iter().any(Option::is_some), buffers }
    }

    /// The binding may point into the buffers from now on.
    pub(super) fn bind(&mut self, binding: &mut IoBinding) -> anyhow::Result<()> {
        for (port, buffer) in self.ports.iter().zip(&mut self.buffers) {
            match buffer.as_mut().filter(|_| self.are_in_place) {
                Some(buffer) => values::bind_output(binding, port.name(), buffer)?,
                None => binding.bind_output_to_device(port.name(), &MemoryInfo::default())?,
            }
        }
        Ok(())
    }

    /// Copies what was not written in place, which would otherwise keep the session alive.
    pub(super) fn reply(
        &mut self,
        call: &Call,
        computed: &SessionOutputs<'_>,
    ) -> anyhow::Result<Reply> {
        let mut strings: Vec<Option<Tensor>> = vec![None; self.ports.len()];
        for (index, (port, buffer)) in self.ports.iter().zip(&mut self.buffers).enumerate() {
            let dtype = port.ty().spec().and_then(|spec| spec.dtype());
            let value = &computed[port.name()];
            match dtype.context("an output has no type")? {
                DType::Bytes => strings[index] = Some(values::extract_strings(value)?),
                dtype => {
                    let shape = values::shape(value);
                    buffer.take_if(|buffer| buffer.capacity() < shape.iter().product());
                    let buffer = match buffer {
                        Some(buffer) => buffer,
                        None => buffer.insert(call.alloc_output(index, dtype, shape)?),
                    };
                    values::fill(buffer, value)?;
                }
            }
        }
        // Only now, so that a call which fails above and starts again still has its buffers.
        let numbers = self.buffers.iter_mut().map(|buffer| buffer.take().map(TensorMut::freeze));
        Ok(numbers.zip(strings).filter_map(|(numbers, strings)| numbers.or(strings)).collect())
    }
}
