//! Making a session.

use anyhow::anyhow;
use fanin::MemoryBudget;
use ort::session::builder::SessionBuilder;
use prost::Message;

use super::allocator::Metered;
use super::library::Library;
use super::meter::Meter;
use super::{Ort, precise};
use crate::{Model, hints, proto, signature};

pub(super) fn load(
    model: &Model,
    builder: SessionBuilder,
    library: &Library,
    budget: &MemoryBudget,
) -> anyhow::Result<Metered> {
    match commit(model.proto().clone(), builder.clone(), library, budget) {
        Err(error) if precise::fails_on_shared_weights(&error) => {
            let mut proto = model.proto().clone();
            precise::unshare_weights(proto.main_mut());
            // To fuse a `DequantizeLinear` with each of its readers, it would share the weight again.
            commit(proto, builder.with_quant_qdq(false).map_err(plain)?, library, budget)
        }
        loaded => loaded,
    }
}

fn commit(
    mut proto: proto::Model,
    mut builder: SessionBuilder,
    library: &Library,
    budget: &MemoryBudget,
) -> anyhow::Result<Metered> {
    signature::forget_placeholders(proto.main_mut());
    hints::forget(proto.main_mut());
    hints::forget_names(proto.main_mut());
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
    let meter = Meter::new(budget, library.blocks.clone());
    Metered::load(builder, &bytes, meter, library.own_environment())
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

    builder = builder.with_precise_qmm().map_err(plain)?;

    let Some(provider) = &options.provider else {
        // One block for all of a call's tensors is more than they need at any time, and ONNX Runtime
        // would keep its layout for every shape that it has seen.
        return builder.with_memory_pattern(false).map_err(plain);
    };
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
