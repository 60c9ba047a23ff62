//! One model, loaded by ONNX Runtime.

use std::collections::HashMap;
use std::ffi::CString;

use anyhow::{Context, anyhow};
use fanin::{Call, DType, Dim, Port, Reply, Signature, TensorMut};
use ort::AsPointer;
use ort::memory::MemoryInfo;
use ort::session::builder::SessionBuilder;
use ort::session::{IoBinding, RunOptions, SessionInputValue};
use parking_lot::Mutex;
use prost::Message;

use super::library::Library;
use super::{Ort, values};
use crate::{Model, signature};

pub(super) struct Session {
    engine: Mutex<ort::session::Session>,
    signature: Signature,
    /// Whether the calling thread must not compute.
    flushes_to_zero: bool,
}

impl Session {
    pub(super) fn load(
        model: &Model,
        options: &Ort,
        library: &Library,
        threads: usize,
    ) -> anyhow::Result<Self> {
        let mut builder = configure(options, library, threads)?;
        let mut proto = model.proto().clone();
        signature::forget_placeholders(proto.main_mut());
        // External weights stay apart, as they may be more than one message can hold. They are read
        // here so that fanin's rule for their place holds, and so that a part reads only its own.
        for (number, weight) in proto.main_mut().weights.iter_mut().enumerate() {
            let Some(stored) = weight.stored.take_if(|stored| stored.is_external) else { continue };
            let location = format!("{number}.data");
            weight.point_to(&location, 0, stored.len);
            builder = builder
                .with_external_initializer_file_in_memory(location, stored.read()?.into())
                .map_err(plain)?;
        }
        proto.weights_mut().into_iter().try_for_each(|weight| weight.inline())?;
        let bytes = proto.encode_to_vec();
        drop(proto);
        let engine = builder.commit_from_memory(&bytes)?.into();
        Ok(Self {
            engine,
            signature: model.signature().clone(),
            flushes_to_zero: options.flushes_to_zero,
        })
    }

    pub(super) fn run(&self, call: &Call, options: &RunOptions) -> anyhow::Result<Reply> {
        let mut engine = self.engine.lock();
        if self.flushes_to_zero {
            let inputs = self.inputs(|index| Ok(values::copy(call.input(index)?)?.into()))?;
            let outputs = futures::executor::block_on(engine.run_async(inputs, options)?)?;
            return self.reply(call, &outputs, &[]);
        }

        let inputs = self.inputs(|index| values::borrow(call.input(index)?))?;
        let mut buffers = self.buffers(call)?;
        // It points into the inputs and the buffers, and runs once, while both are alive.
        let mut binding = engine.create_binding()?;
        inputs.iter().try_for_each(|(name, value)| bind_borrowed(&mut binding, name, value))?;
        for (port, buffer) in self.signature.outputs().iter().zip(&mut buffers) {
            match buffer {
                Some(buffer) => values::bind_output(&mut binding, port.name(), buffer)?,
                None => binding.bind_output_to_device(port.name(), &MemoryInfo::default())?,
            }
        }
        let outputs = engine.run_binding_with_options(&binding, options)?;
        let mut bound = buffers.iter_mut().zip(self.signature.outputs());
        bound.try_for_each(|(buffer, port)| {
            buffer.iter_mut().try_for_each(|own| values::fill(own, &outputs[port.name()]))
        })?;
        let bound: Vec<_> =
            buffers.into_iter().map(|buffer| buffer.map(TensorMut::freeze)).collect();
        self.reply(call, &outputs, &bound)
    }

    fn inputs<'a, 'v>(
        &'a self,
        convert: impl Fn(usize) -> anyhow::Result<SessionInputValue<'v>>,
    ) -> anyhow::Result<Vec<(&'a str, SessionInputValue<'v>)>> {
        let names = self.signature.inputs().iter().map(Port::name).zip(0..);
        names
            .map(|(name, index)| {
                Ok((name, convert(index).map_err(|cause| anyhow!("input {name:?}: {cause}"))?))
            })
            .collect()
    }

    /// Memory for each output whose shape follows from the declared names and the inputs.
    fn buffers(&self, call: &Call) -> anyhow::Result<Vec<Option<TensorMut>>> {
        fn dims(port: &Port) -> Option<&[Dim]> {
            port.ty().spec()?.dims()
        }
        let mut named = HashMap::new();
        for (index, port) in self.signature.inputs().iter().enumerate() {
            for (dim, &extent) in
                dims(port).unwrap_or_default().iter().zip(call.input(index)?.shape())
            {
                if let Dim::Named(name) = dim {
                    named.insert(name, extent);
                }
            }
        }
        let extent = |dim| match dim {
            &Dim::Fixed(extent) => Some(extent),
            Dim::Named(name) => named.get(name).copied(),
            _ => None,
        };
        let buffer = |(index, port): (usize, _)| {
            let shape: Vec<_> = dims(port)?.iter().map(extent).collect::<Option<_>>()?;
            let dtype = port.ty().spec()?.dtype().filter(|&dtype| dtype != DType::Bytes)?;
            Some(call.alloc_output(index, dtype, shape))
        };
        Ok(self
            .signature
            .outputs()
            .iter()
            .enumerate()
            .map(|own| buffer(own).transpose())
            .collect::<Result<_, _>>()?)
    }

    /// Copies the outputs that were not `bound`, which would otherwise keep the session alive.
    fn reply(
        &self,
        call: &Call,
        outputs: &ort::session::SessionOutputs<'_>,
        bound: &[Option<fanin::Tensor>],
    ) -> anyhow::Result<Reply> {
        let output = |(index, port): (usize, &Port)| match bound.get(index).cloned().flatten() {
            Some(tensor) => Ok(tensor),
            None => {
                let dtype = port
                    .ty()
                    .spec()
                    .and_then(|spec| spec.dtype())
                    .context("an output has no type")?;
                values::extract(&outputs[port.name()], dtype, call, index)
            }
        };
        self.signature.outputs().iter().enumerate().map(output).collect()
    }
}

pub(super) fn configure(
    options: &Ort,
    library: &Library,
    threads: usize,
) -> anyhow::Result<SessionBuilder> {
    let mut builder = SessionBuilder::new(&library.environment)?;
    let cannot_share = threads == 1 || library.shared_threads.is_some_and(|own| own != threads);
    if options.flushes_to_zero || cannot_share {
        builder = builder.with_independent_thread_pool().map_err(plain)?;
    }
    if options.flushes_to_zero {
        builder = builder.with_flush_to_zero().map_err(plain)?;
    }
    // The count includes the calling thread, which only waits if it must not compute.
    builder = builder
        .with_intra_threads(threads + usize::from(options.flushes_to_zero))
        .map_err(plain)?;
    // This holds only for a session's own threads, which would spin while another session works.
    builder = builder.with_intra_op_spinning(false).map_err(plain)?;

    let Some(provider) = &options.provider else { return Ok(builder) };
    if !options.allows_cpu_fallback {
        builder = builder.with_disable_cpu_fallback().map_err(plain)?;
    }
    let registered = builder.with_execution_providers([provider.clone()]);
    registered.map_err(|cause| anyhow!("cannot use {}: {cause}", provider.name()))
}

/// A builder's error holds the builder, which cannot leave its thread.
fn plain(cause: ort::Error<SessionBuilder>) -> anyhow::Error {
    anyhow!("{cause}")
}

/// `IoBinding::bind_input` would copy a borrowed tensor.
#[expect(unsafe_code, reason = "ort has no safe way to bind an input without a copy")]
fn bind_borrowed(
    binding: &mut IoBinding,
    name: &str,
    value: &SessionInputValue<'_>,
) -> anyhow::Result<()> {
    let name = CString::new(name)?;
    // SAFETY: all three pointers are live for the call, and the status is new and ours. The binding keeps
    // a pointer to the elements, which `Session::run` uses only while the call that owns them is alive.
    unsafe {
        let status = (ort::api().BindInput)(binding.ptr_mut(), name.as_ptr(), value.ptr());
        Ok(ort::Error::result_from_status(status)?)
    }
}
