//! Making a session.

use anyhow::anyhow;
use fanin::MemoryBudget;
use ort::session::builder::SessionBuilder;
use prost::Message;

use super::allocator::Metered;
use super::library::Library;
use super::meter::Meter;
use super::{Ort, precise};
use crate::analysis::{Facts, FreshNames, for_each_operator};
use crate::proto::Operator;
use crate::{hints, proto, signature};

pub(super) fn load(
    proto: &proto::Model,
    builder: SessionBuilder,
    library: &Library,
    budget: &MemoryBudget,
) -> anyhow::Result<Metered> {
    match commit(proto.clone(), builder.clone(), library, budget) {
        Err(error) if precise::fails_on_shared_weights(&error) => {
            let mut proto = proto.clone();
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
    fill_empty_loops(&mut proto);
    // What it folds is outside the meter. Left to each call, it is counted.
    if has_large_computed_constants(&proto) {
        builder = builder.with_disabled_optimizers("ConstantFolding").map_err(plain)?;
    }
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

/// ONNX Runtime looks whether it should stop before each operator, so a loop without any never does.
fn fill_empty_loops(model: &mut proto::Model) {
    let mut names = FreshNames::new(model.main());
    for_each_operator(model, &mut |operator| {
        for body in operator.subgraphs_mut().filter(|body| body.operators.is_empty()) {
            let Some(output) = body.outputs.first_mut() else { continue };
            let copy = names.like("copy");
            body.operators.push(Operator::new("Identity", &[&output.name], &copy));
            output.name = copy;
        }
    });
}

/// Whether operators such as `ConstantOfShape` or `Expand` make constants that far outgrow what they read.
fn has_large_computed_constants(model: &proto::Model) -> bool {
    const LARGE: f64 = (16 << 20) as f64;
    let facts = Facts::of(model);
    let growth = |operator: &Operator| {
        let constants = operator.results().filter(|name| facts.get(name).is_constant);
        let made: f64 = constants.map(|name| facts.bytes(name)).sum();
        let read: f64 = operator.reads().iter().map(|name| facts.bytes(name)).sum();
        // Widening a weight makes it up to eight times as large.
        (made - 8.0 * read).max(0.0)
    };
    let computing = model.main().operators.iter().filter(|it| it.standard() != "Constant");
    computing.map(growth).sum::<f64>() > LARGE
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
pub(super) fn plain(cause: ort::Error<SessionBuilder>) -> anyhow::Error {
    anyhow!("{cause}")
}
