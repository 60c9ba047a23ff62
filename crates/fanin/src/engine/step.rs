//! What happens around a kernel's call, whether or not the node has to wait.

use std::sync::Arc;

use super::Lease;
use super::load::Placed;
use super::route::{self, Next};
use crate::call::InputList;
use crate::error::error;
use crate::graph::NodeId;
use crate::signature::Checker;
use crate::{Data, Error, ErrorKind, Reply, Result};

/// Leaves the inputs' named dimensions in `checker`, for the reply to agree with.
#[inline]
pub(super) fn check_inputs<'k>(
    placed: &'k Placed,
    inputs: &InputList,
    checker: &mut Checker<'k>,
) -> Result<()> {
    let Some(signature) = &placed.signature else { return Ok(()) };
    for (port, data) in signature.inputs().iter().zip(inputs.iter().flatten()) {
        checker.check(port, data).map_err(|wrong| error!(InvalidInput, "input {wrong}"))?;
    }
    Ok(())
}

#[inline]
pub(super) fn check_reply<'k>(
    lease: &Lease,
    placed: &'k Placed,
    node: NodeId,
    reply: anyhow::Result<Reply>,
    checker: &mut Checker<'k>,
) -> Result<Reply> {
    let reply = reply.map_err(|cause| Error::from_cause(ErrorKind::KernelFailed, cause))?;
    let wiring = &lease.plan.wiring[node];
    if wiring.done.is_some() && placed.signature.is_none() {
        return Ok(reply);
    }
    let (expected, got) = (wiring.outputs.len(), reply.0.len());
    if expected != got {
        return Err(error!(InvalidReply, "expected {expected} outputs from the kernel, got {got}"));
    }
    for (index, data) in reply.0.iter().enumerate() {
        let checked = match (&placed.signature, wiring.outputs[index]) {
            (Some(signature), _) => checker.check(&signature.outputs()[index], data),
            (None, Some(value)) => lease.plan.ports[value].check(data),
            (None, None) => Ok(()),
        };
        checked.map_err(|wrong| error!(InvalidReply, "output {wrong}"))?;
    }
    Ok(reply)
}

#[inline]
pub(super) fn feed_children(lease: &Arc<Lease>, node: NodeId, reply: Reply, next: &mut Next) {
    if lease.has_failed() {
        return;
    }
    let wiring = &lease.plan.wiring[node];
    for (value, data) in wiring.outputs.iter().zip(reply.0) {
        if let Some(value) = value.filter(|&value| !lease.schedule.is_supplied(value)) {
            route::deliver(lease, value, data, Some(next));
        }
    }
    if let Some(done) = wiring.done {
        route::deliver(lease, done, Data::new(()), Some(next));
    }
}

#[cold]
pub(super) fn fail(lease: &Lease, node: NodeId, error: Error) {
    // A kernel that fails because its run has ended must not hide the real cause.
    if !lease.has_ended() {
        lease.fail(error.at_node(&lease.plan.graph.node(node).name));
    }
}
