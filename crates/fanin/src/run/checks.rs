//! Checks what goes into a kernel and what comes out.

use super::RunState;
use crate::base::{Checker, InputList, NodeId, error};
use crate::compile::{NodeKernel, Verdict};
use crate::{Reply, Result, Signature};

/// Turns what has arrived into the kernel's inputs, unless the node is skipped.
pub(super) fn check_guard(run: &RunState, node: NodeId, arrived: InputList) -> Result<Verdict> {
    let (wiring, ports) = (&run.plan.compiled.wiring[node], &run.plan.compiled.ports);
    let Some(guard) = &wiring.guard else { return Ok(Verdict::Run(arrived)) };
    guard.check(arrived, &wiring.inputs, ports)
}

/// Leaves the inputs' named dimensions in `checker`, for the reply to agree with.
pub(super) fn check_inputs<'k>(
    run: &RunState,
    signature: &'k Signature,
    node: NodeId,
    inputs: &InputList,
    checker: &mut Checker<'k>,
) -> Result<()> {
    for (index, (port, data)) in signature.inputs().iter().zip(inputs.iter()).enumerate() {
        let Some(data) = data else { continue };
        checker.check(port, data).map_err(|wrong| {
            // Only what the caller gave is the caller's mistake.
            let value = run.plan.compiled.wiring[node].by_port().nth(index).flatten();
            match value.and_then(|value| run.schedule().producer(&run.plan.compiled.graph, value)) {
                Some(_) => error!(InvalidReply, "input {wrong}"),
                None => error!(InvalidInput, "input {wrong}"),
            }
        })?;
    }
    Ok(())
}

pub(super) fn check_reply<'k>(
    run: &RunState,
    kernel: &'k NodeKernel,
    node: NodeId,
    reply: &Reply,
    mut checker: Option<&mut Checker<'k>>,
) -> Result<()> {
    let wiring = &run.plan.compiled.wiring[node];
    if wiring.done.is_some() && kernel.signature.is_none() {
        return Ok(());
    }
    let (expected, got) = (wiring.outputs.len(), reply.as_slice().len());
    if expected != got {
        return Err(error!(InvalidReply, "expected {expected} outputs from the kernel, got {got}"));
    }
    for (index, data) in reply.as_slice().iter().enumerate() {
        let checked = match (kernel.signature.as_ref().zip(checker.as_mut()), wiring.outputs[index])
        {
            (Some((signature, checker)), _) => checker.check(&signature.outputs()[index], data),
            (None, Some(value)) => run.plan.compiled.ports[value].check(data),
            (None, None) => Ok(()),
        };
        checked.map_err(|wrong| error!(InvalidReply, "output {wrong}"))?;
    }
    Ok(())
}
