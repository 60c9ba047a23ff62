//! What happens around a kernel's call, whether or not the node has to wait.

use std::sync::Arc;

use super::Lease;
use super::load::Placed;
use super::route::{self, Next};
use crate::error::error;
use crate::graph::{NodeId, ValueId};
use crate::input_list::InputList;
use crate::reply::Replied;
use crate::signature::Checker;
use crate::{Data, Error, ErrorKind, Reply, Result};

/// Leaves the inputs' named dimensions in `checker`, for the reply to agree with.
#[inline]
pub(super) fn check_inputs<'k>(
    lease: &Lease,
    placed: &'k Placed,
    node: NodeId,
    inputs: &InputList,
    checker: &mut Checker<'k>,
) -> Result<()> {
    let Some(signature) = &placed.signature else { return Ok(()) };
    for (index, (port, data)) in signature.inputs().iter().zip(inputs.iter()).enumerate() {
        let Some(data) = data else { continue };
        checker.check(port, data).map_err(|wrong| {
            // Only what the caller gave is the caller's mistake.
            let value = lease.plan.wiring[node].value_at(index);
            match value.and_then(|value| lease.schedule.producer(&lease.plan.graph, value)) {
                Some(_) => error!(InvalidReply, "input {wrong}"),
                None => error!(InvalidInput, "input {wrong}"),
            }
        })?;
    }
    Ok(())
}

#[inline]
pub(super) fn check_reply<'k>(
    lease: &Lease,
    placed: &'k Placed,
    node: NodeId,
    reply: &Reply,
    checker: &mut Checker<'k>,
) -> Result<()> {
    let wiring = &lease.plan.wiring[node];
    if wiring.done.is_some() && placed.signature.is_none() {
        return Ok(());
    }
    let (expected, got) = (wiring.outputs.len(), reply.as_slice().len());
    if expected != got {
        return Err(error!(InvalidReply, "expected {expected} outputs from the kernel, got {got}"));
    }
    for (index, data) in reply.as_slice().iter().enumerate() {
        let checked = match (&placed.signature, wiring.outputs[index]) {
            (Some(signature), _) => checker.check(&signature.outputs()[index], data),
            (None, Some(value)) => lease.plan.ports[value].check(data),
            (None, None) => Ok(()),
        };
        checked.map_err(|wrong| error!(InvalidReply, "output {wrong}"))?;
    }
    Ok(())
}

#[inline]
pub(super) fn feed_children(lease: &Arc<Lease>, node: NodeId, reply: Reply, next: &mut Next) {
    if lease.has_failed() {
        return;
    }
    if lease.state().mailbox(node).has_call() {
        lease.watch(Vec::new());
    }
    let wiring = &lease.plan.wiring[node];
    let mut deliver = |value: Option<ValueId>, data| {
        if let Some(value) = value.filter(|&value| !lease.schedule.is_supplied(value)) {
            route::deliver(lease, value, data, Some(next));
        }
    };
    let mut values = wiring.outputs.iter().copied();
    match reply.0 {
        Replied::One(data) => deliver(values.next().flatten(), data),
        Replied::Other(list) => values.zip(list).for_each(|(value, data)| deliver(value, data)),
    }
    if let Some(done) = wiring.done {
        route::deliver(lease, done, Data::new(()), Some(next));
    }
}

/// Sends word to the children that the node's outputs are absent.
pub(super) fn skip(lease: &Arc<Lease>, node: NodeId) -> Next {
    let (wiring, mut next) = (&lease.plan.wiring[node], None);
    let values = wiring.outputs.iter().flatten().chain(&wiring.done);
    for &value in values.filter(|&&value| !lease.schedule.is_supplied(value)) {
        route::deliver(lease, value, Data::absent(), Some(&mut next));
    }
    next
}

pub(super) fn kernel_failed(cause: anyhow::Error) -> Error {
    Error::from_cause(ErrorKind::KernelFailed, cause)
}

#[cold]
pub(crate) fn fail(lease: &Lease, node: NodeId, error: Error) {
    // A kernel that fails because its run has ended must not hide the real cause.
    if !lease.has_ended() {
        lease.fail(error.at_node(&lease.plan.graph.node(node).name));
    }
}
